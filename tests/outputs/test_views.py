"""What the text, the page and `compare` say of a summary. tests/browser looks at the html in Chromium."""

import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from lightning_gpustats._cli.main import main
from lightning_gpustats._outputs import comparison_text, files, page, text
from lightning_gpustats._outputs.report_file import ReportFile
from lightning_gpustats._outputs.summary import Summary
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.hangs import Hang, StuckRanks
from lightning_gpustats._records.report_json import MAX_BYTES, from_json, to_json
from lightning_gpustats._records.steps import TimelinePoint
from lightning_gpustats._topics.hangs import table
from tests import sample_reports as samples
from tests.helpers import python
from tests.sample_reports import compare


def with_rank(run, **changes):
    return replace(run, ranks=(replace(run.rank_zero, **changes),))


def words(run):
    return " ".join(text.render(run).split())


def test_the_rows_of_one_gpu():
    report = text.render(samples.one_gpu(), max_lines=text.END_OF_RUN_LINES)
    for lines in (
        "Verdict    input_bound, 38.5 min lost (0.64 GPU-hours, cost 1.92). The GPU",
        "  Where    73% data/images.py:14 in __getitem__ (in 4 workers)\n"
        "           19% data/images.py:11 in __getitem__\n  Try ",
        "Step       112 ms mean, 110 ms median, 131 ms p99, 25.0 s max",
        "Speed      41,200 tokens/s (29% padding), 212 TFLOP/s, MFU 21% of bf16 peak\n"
        "Spent      1.0 GPU-hours, cost 3.00\n"
        "Hint       29% of positions are padding. Group by length, or pack.",
    ):
        assert lines in report


def test_the_rows_of_many_gpus():
    report = words(samples.many_gpus())
    assert "90% model.py:52 in forward (rank 5)" in report
    assert "41,200 tokens/s a rank (29% padding), 2,636,800 tokens/s in all" in report
    assert "backward waits 42.0 ms" in report


def test_what_is_not_known_has_no_row():
    assert not re.search("Where|Speed|Spent|Hint|median|waits|left", text.render(samples.STORED))


def test_a_mean_that_stalls_distort_is_not_called_steady():
    assert "Step 20.0 ms median, 112 ms mean," in words(with_rank(samples.one_gpu(), step_median_ms=20.0))


@pytest.mark.parametrize("verdict", ["no bottleneck found", "not enough to tell: 3 steady steps"])
def test_what_was_seen_follows_the_verdict(verdict):
    place = Place("a long/folder" * 9, 3, "forward", 0.8)
    run = replace(
        samples.STORED, findings=(), verdict=verdict, seen="One line took most.", seen_where=(place,)
    )
    assert f"Verdict {verdict}. One line took most. Where" in words(run)
    assert f"\n  Where    80% {place.file}:3 in forward\n" in text.render(
        run, max_lines=text.END_OF_RUN_LINES
    )
    assert "One line took most." in page.render(run)


def test_only_a_run_that_moves_has_time_left():
    assert "about 2.0 h left" in words(replace(samples.one_gpu(), status="running", remaining_s=7200.0))
    assert "left" not in words(replace(samples.one_gpu(), remaining_s=7200.0))
    assert "left" not in words(replace(samples.hung(), remaining_s=7200.0))


def test_the_groups_of_a_hang():
    lines = [
        "  rank 5            forward    train.py:88 in training_step",
        "  ranks 0-4, 6-63   backward   waiting for other ranks",
    ]
    assert table.as_lines(samples.hung().hang) == lines
    assert "\n".join(lines) in text.render(samples.hung())


def test_a_hang_of_many_groups_takes_five_lines():
    alone = (StuckRanks(str(n), 1, "data", place=Place("a.py", n, "f")) for n in range(1, 1024, 2))
    waiting = StuckRanks(", ".join(map(str, range(0, 1024, 2))), 512, None, "waiting for other ranks")
    lines = table.as_lines(Hang(60.0, 1, (*alone, waiting)))
    assert len(lines) == 5
    assert max(map(len, lines)) <= 80
    assert lines[3].startswith("  512 ranks: 0, 2, 4, 6 ...")
    assert lines[4] == "  and 509 more ranks at 509 other places"


@pytest.mark.parametrize("findings", range(6))
def test_a_crowded_end_of_run_keeps_the_verdict_its_line_and_its_advice(findings):
    run = samples.many_gpus()
    first = replace(run.findings[0], evidence="Long. " * 40, where=run.findings[0].where * 5)
    run = replace(run, findings=(first,) * findings, hints=run.hints * 3, not_measured=("much",) * 40)
    report = text.render(run, saved_as="here", max_lines=text.END_OF_RUN_LINES)
    assert len(report.splitlines()) <= text.END_OF_RUN_LINES
    assert report.endswith("Saved as   here")
    assert ("model.py:52" in report and "Check its node." in report) == bool(findings)
    assert "padding" in report.replace("29% padding", "")


def test_a_doubled_batch_is_not_twice_as_slow():
    a = samples.one_gpu()
    doubled = {phase: 2 * ms for phase, ms in a.rank_zero.phases_ms.items()}
    result = compare(a, replace(with_rank(a, phases_ms=doubled), wall_s=2 * a.wall_s - 30))
    assert (result.change_pct, result.whole_run.change_pct) == (100, pytest.approx(0))
    assert comparison_text.headlines(result)[3:5] == [
        "Step: 112 ms in A, 224 ms in B (+100%, for 2.0 times the work)",
        "Samples/s: 571 in A, 571 in B (+0%)",
    ]


@pytest.mark.parametrize(("world", "limit"), [(8, 2**20), (1024, MAX_BYTES)])
def test_the_file_of_a_long_run_stays_small_and_whole(world, limit):
    run = samples.many_gpus(world + 1)
    sections = {f"a/long/name/for/section/{n}": n / 7 for n in range(64)}
    run = replace(run, ranks=tuple(replace(rank, sections_ms=sections) for rank in run.ranks))
    written = to_json(run).encode()
    assert len(written) < limit
    assert from_json(Summary, written) == run


def test_the_order_of_the_page():
    assert re.findall("<h2>(.*?)</h2>", page.render(samples.many_gpus())) == [
        "Verdict",
        "Worth trying",
        "Where the time went",
        "Over time",
        "Memory",
        "Ranks",
        "Settings",
    ]


def test_a_step_too_short_to_divide_by_has_no_rate():
    timeline = (TimelinePoint(time_s=1.0, step=1, steps=1, phases_ms={"data": 5e-324}, samples=8.0),)
    assert "Samples a second" not in page.render(replace(samples.three_steps(), timeline=timeline))


def test_the_straggler_leads_the_table_of_a_thousand_ranks():
    html = page.render(samples.many_gpus(1024))
    assert re.search("Most work of their own.*?<td>(.*?)</td>", html)[1] == "5"
    assert html.count("not heard from") == 1


def test_users_text_makes_no_tag_or_attribute():
    def names(html):
        found, parser = set(), HTMLParser()
        parser.handle_starttag = lambda name, attributes: found.update([name, *dict(attributes)])
        parser.feed(html)
        return found

    run = samples.hostile()
    for html in (page.render(run), page.render_comparison(compare(samples.STORED, run), samples.STORED, run)):
        assert names(html).isdisjoint({"script", "img", "src", "onerror", "href"})
        assert "&lt;script&gt;" in html
        assert "\u202e" not in html


def test_the_commands_write_pages_without_torch():
    path = ReportFile("logs").write(samples.STORED)
    code = f"""if True:
        import sys
        from lightning_gpustats._cli.main import main
        assert main(["report", {path!r}, "--html", "one.html"]) == 0
        assert main(["compare", {path!r}, {path!r}, "--html", "two.html", "--fail-above=-10"]) == 1
        assert "torch" not in sys.modules
    """
    python("-c", code)
    assert Path("one.html").read_text("utf-8") == page.render(samples.STORED, files.find(path)[0].name)
    assert "252 ms in A" in Path("two.html").read_text("utf-8")


def test_a_page_that_cannot_be_written_gets_one_line_and_spares_the_report(capsys):
    path = ReportFile("logs").write(samples.STORED)
    assert main(["report", path, "--html", "none/page.html"]) == 2
    assert (
        capsys.readouterr().err
        == "lightning-gpustats: cannot write none/page.html: No such file or directory\n"
    )
    with pytest.raises(SystemExit, match="2"):
        main(["report", "--html", path, "logs"])
    assert files.read(path) == samples.STORED
