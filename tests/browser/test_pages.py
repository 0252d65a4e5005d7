"""The pages in real Chromium. With SCREENSHOTS set to a folder, pictures of them go there."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from lightning_gpustats._outputs import files, page, sweep, trace_comparison
from tests import sample_reports as samples
from tests.sample_reports import compare

OFFLINE = ["--disable-quic", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


def compared(a, b):
    return page.render_comparison(compare(a, b), a, b)


WITH_MODULES_AND_TRACE = files.read(str(Path(__file__).parents[1] / "stored" / "gpustats-0.3.0.json"))


def swept(*runs):
    return page.render_sweep(sweep.rank([(f"sweep/trial_{place}", run) for place, run in enumerate(runs)]))


def wide_sweep():
    """Returns the page of a tuner's runs, with long names and many settings."""
    runs = []
    for number in range(4):
        settings = {f"hparams.optimizer.a_long_setting_{n}": (number + n) / 7 for n in range(12)}
        path = (
            f"results/a_long_name_for_the_experiment/train_model_4f2a1_0000{number}/lightning_logs/version_0"
        )
        runs.append((path, replace(samples.one_gpu(), wall_s=3600.0 + 300 * number, settings=settings)))
    return page.render_sweep(sweep.rank(runs))


def compared_traces(trace):
    return page.render_trace_comparison(trace_comparison.compare(trace, trace, "a.json", "b.json"))


PAGES = {
    "wide_sweep": wide_sweep,
    "trace_comparison": lambda: compared_traces(WITH_MODULES_AND_TRACE.trace),
    "one_gpu": lambda: page.render(samples.one_gpu()),
    "64_gpus": lambda: page.render(samples.many_gpus()),
    "1024_gpus": lambda: page.render(samples.many_gpus(1024)),
    "hang": lambda: page.render(samples.hung()),
    "three_steps": lambda: page.render(samples.three_steps()),
    "first_release": lambda: page.render(samples.STORED),
    "comparison": lambda: compared(samples.STORED, samples.one_gpu()),
    "modules": lambda: page.render(WITH_MODULES_AND_TRACE),
    "trace": lambda: page.render_trace(WITH_MODULES_AND_TRACE.trace),
    "sweep": lambda: swept(samples.STORED, samples.one_gpu(), samples.many_gpus(), samples.hung()),
    "hostile_sweep": lambda: swept(samples.one_gpu(), samples.hostile(), samples.STORED),
    "hostile": lambda: page.render(samples.hostile()),
    "hostile_comparison": lambda: compared(samples.one_gpu(), samples.hostile()),
    # A notebook has no content policy to fall back on.
    "hostile_notebook": lambda: f'<meta charset="utf-8">{page.for_notebook(samples.hostile())}',
}


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "install chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def tab(browser):
    with browser.new_page() as opened:
        yield opened


@pytest.mark.parametrize("name", PAGES)
def test_a_page_fits_fetches_nothing_and_runs_nothing(tab, tmp_path, name):
    file, requests, inks = tmp_path / "page.html", [], set()
    file.write_text(PAGES[name](), encoding="utf-8")
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(file.as_uri())
    for width in (360, 1100):
        tab.set_viewport_size({"width": width, "height": 700})
        for scheme in ("light", "dark"):
            tab.emulate_media(color_scheme=scheme)
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            inks.add(tab.evaluate("getComputedStyle(document.querySelector('h1')).color"))
            if folder := os.environ.get("SCREENSHOTS"):
                tab.screenshot(path=f"{folder}/{name}-{width}-{scheme}.png", full_page=True)
    assert len(inks) == 2
    assert requests == [file.as_uri()]
    assert tab.evaluate("window.ran") is None
    assert tab.locator("script, img").count() == 0
    assert ("<script>window.ran=1</script>" in tab.inner_text("body")) == name.startswith("hostile")


@pytest.mark.parametrize("width", [360, 1300])
def test_a_sweeps_settings_show_without_scrolling(tab, width):
    tab.set_viewport_size({"width": width, "height": 700})
    tab.set_content(wide_sweep())
    edges = tab.locator(".gs-settings > span").evaluate_all(
        "all => all.map(e => e.getBoundingClientRect().right)"
    )
    assert len(edges) == 4 * 12
    assert max(edges) <= width


def test_a_notebook_keeps_its_own_styles(tab):
    cell = "<section id=own><h1>a</h1><p><code>b</code></p><table><tr><td>c</td></tr></table></section>"
    styles = """[document.body, ...document.querySelectorAll('#own, #own *')].map(element => {
        const style = getComputedStyle(element);
        return [style.color, style.background, style.font, style.margin, style.padding, style.boxSizing];
    })"""
    tab.set_content(cell)
    before = tab.evaluate(styles)
    tab.set_content(cell + page.for_notebook(samples.one_gpu()))
    assert tab.evaluate(styles) == before
