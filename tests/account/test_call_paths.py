"""Call paths: in the report, on the page, and in speedscope's format."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_gpustats._cli.main import main
from lightning_gpustats._core.sampling.call_tree import CallTree
from lightning_gpustats._outputs import page
from lightning_gpustats._records.report_json import to_json
from lightning_gpustats._records.stacks import Call
from tests import sample_reports
from tests.helpers import Fit, Model, host_work, loader


def draw():
    host_work(30)


class Drawing(Model):
    def loss(self, batch):
        draw()
        return super().loss(batch)


def names_to(calls, place):
    return [] if place is None else [*names_to(calls, calls[place].parent), calls[place].function]


def test_they_reach_the_page_and_speedscope(sampled, capsys):
    run = Fit(Drawing(forward=10), loader(60))
    calls = run.summary.call_paths
    (place,) = (place for place, call in enumerate(calls) if call.function == "draw")
    assert names_to(calls, place) == ["", "forward", "loss", "draw"]
    assert calls[place].seconds == pytest.approx(1.8, rel=0.03)

    assert main(["report", "logs", "--speedscope", "paths.json", "--html", "run.html"]) == 0
    html = Path("run.html").read_text(encoding="utf-8")
    assert re.search(r'title="[^"]*test_call_paths.py:\d+ in draw, 1.8 s \(75%\)"', html)
    assert "<script" not in html
    document = json.loads(Path("paths.json").read_text())
    (profile,) = document["profiles"]
    names = [frame["name"] for frame in document["shared"]["frames"]]
    pairs = zip(profile["samples"], profile["weights"], strict=True)
    drawing_s = sum(weight for stack, weight in pairs if "draw" in map(names.__getitem__, stack))
    assert (drawing_s, profile["endValue"]) == pytest.approx((1.8, 2.4), rel=0.03)

    saved = next(Path("logs").rglob("gpustats.json"))
    before = saved.read_bytes()
    assert main(["report", "logs", "--speedscope", str(saved)]) == 2
    assert (saved.read_bytes(), "is a report" in capsys.readouterr().err) == (before, True)


def test_a_report_without_them_says_so(capsys):
    Path("old.json").write_text(to_json(sample_reports.STORED))
    assert main(["report", "old.json", "--speedscope", "paths.json"]) == 2
    assert ("no call paths" in capsys.readouterr().err, Path("paths.json").exists()) == (True, False)


def test_endless_variety_keeps_its_total_and_its_large_path_in_a_small_file():
    choose = random.Random(0)
    tree = CallTree()
    root = ("", 0, "training thread")
    for _ in range(6000):
        lines = [
            ("/a/long/path" * 40, choose.randrange(4), "f" * 500) for _ in range(choose.randrange(1, 12))
        ]
        tree.add((root, *lines), 1.0)
        tree.add((root, ("train.py", 1, "steady")), 1.0)
    calls = tree.records()
    assert len(tree._seconds) <= 2000
    assert (calls[0].seconds, next(call.seconds for call in calls if call.function == "steady")) == (
        12000,
        6000,
    )
    assert len(to_json(replace(sample_reports.one_gpu(), call_paths=calls * 2))) < 2**20


def test_damaged_ones_cost_only_themselves():
    calls = (
        Call(None, 1.0, thread="t"),
        Call(1, 1.0, "itself"),
        Call(9, 1.0, "nobody's"),
        Call(0, 0.5, "<b>"),
    )
    html = page.render(replace(sample_reports.one_gpu(), call_paths=calls))
    assert ("&lt;b&gt;" in html, "itself" in html, "nobody" in html) == (True, False, False)
