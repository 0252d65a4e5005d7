"""What the page draws, and how it names things."""

from dataclasses import replace

import pytest

from lightning_gpustats._outputs import budget, page, plots, rows, short_names
from lightning_gpustats._records.hangs import Hang, StuckRanks
from lightning_gpustats._records.memory import MemoryByUse
from lightning_gpustats._records.steps import Stall, TimelinePoint
from tests import sample_reports as samples
from tests.helpers import Fit, Model, loader


def lines_of(run, title):
    (plot,) = (plot for plot in plots.over_time(run) if plot.title == title)
    return [path.outline for path in plot.paths if path.css == "gs-line"]


@pytest.mark.parametrize(("steps", "every"), [(60, 50), (100, 10)])
def test_a_short_runs_readings_are_one_line(gpu, steps, every):
    run = Fit(Model(forward=100), loader(steps), log_every_n_steps=every).summary
    assert sum(point.util_pct is None for point in run.timeline) > len(run.timeline) / 2
    (line,) = lines_of(run, "GPU utilization")
    left, *_, right = (float(corner.partition(",")[0]) for corner in line[1:].split())
    assert (left, right > 980) == (0, True)


def test_a_driver_that_fell_silent_leaves_a_gap():
    readings = [50 if n % 5 == 4 and not 30 < n < 70 else None for n in range(100)]
    timeline = tuple(TimelinePoint(n + 1.0, n, 0, util_pct=pct) for n, pct in enumerate(readings))
    run = replace(samples.three_steps(), wall_s=100.0, timeline=timeline)
    before, after = lines_of(run, "GPU utilization")
    assert (before.endswith(" 300.0,50.0"), after.startswith("M700.0,50.0")) == (True, True)
    assert "GPU power" not in page.render(run)


def test_an_epochs_start_is_no_stall(clock):
    run = Fit(Model(forward=100), loader(20, lambda batch: 900 * (batch == 0)), max_epochs=3).summary
    assert list(plots.over_time(run)[0].areas) == ["forward", "epoch start"]
    as_before = [replace(point, stall_ms=point.restart_ms, restart_ms=0.0) for point in run.timeline]
    assert list(plots.over_time(replace(run, timeline=as_before))[0].areas) == ["forward", "epoch start"]


@pytest.mark.parametrize("is_over", [False, True])
def test_a_hang_is_no_part_of_its_phase(is_over):
    hang = Hang(600.0, 5, (StuckRanks("0", 1, "forward"),))
    hangs = {"past_hangs": (hang,)} if is_over else {"hang": hang}
    run = replace(samples.STORED, budget_s={"forward": 700.0, "backward": 300.0}, **hangs)
    assert budget.seconds(run) == {"forward": 100, "backward": 300, "hang": 600}
    assert "hang 60%, backward 30%, forward 10%" in str(run)


def test_a_hang_lasts_as_long_as_the_ledger_says():
    seen = Hang(200.0, 5, (StuckRanks("0", 1, "forward"),))
    stalls = (Stall(5, 1.0, 300.0, "forward"),)
    rank = replace(samples.STORED.rank_zero, seconds={"forward": 400.0, "other": 10.0}, stalls=stalls)
    run = replace(samples.STORED, budget_s={"forward": 400.0, "other": 260.0}, ranks=(rank,))
    lines = budget.seconds(replace(run, hang=seen, past_hangs=(seen,)))
    assert lines == {"forward": 100, "other": 10, "hang": 550}


def test_the_last_column_does_not_span_a_hang():
    timeline = tuple(TimelinePoint(time_s, 1, 1, {"forward": 9.0}) for time_s in (1.0, 2.0, 603.0))
    run = replace(samples.hung(), wall_s=603.0, timeline=timeline)
    assert plots.over_time(run)[0].axis[-1] == "3.0 s"


def test_rows_that_say_nothing_are_left_out():
    def figures(**uses):
        rank = replace(samples.STORED.rank_zero, memory_by_use_mib=MemoryByUse(**uses), backward_wait_ms=0.0)
        return rows.figures(replace(samples.STORED, ranks=(rank,)))

    assert "Memory" not in figures(optimizer=1.0)
    assert figures(weights=900.0, optimizer=3.0)["Memory"] == ["weights 900 MiB"]
    assert "waits" not in str(figures()["Step"])


@pytest.mark.parametrize("width", [24, 42, 80])
def test_short_names_keep_what_tells_them_apart(width):
    filler = "TensorIteratorBase, " * 6
    names = [
        f"kernel<{filler}{act}, {filler}{kind}>" for act in ("Relu", "Gelu") for kind in ("float", "half")
    ]
    short = short_names.shorten([*names, "gemm"], width)
    assert (len(set(short)), max(map(len, short)) <= width, short[-1]) == (5, True, "gemm")
    if width >= 42:
        assert all(word in short[3] for word in ("kernel", "Gelu", "half"))


def test_a_sweeps_paths_lose_only_the_folders_that_all_share():
    paths = [f"results/a_long_name_for_an_experiment/{trial}/logs/version_0" for trial in ("lr=1", "lr=2")]
    assert short_names.without_shared_folders(paths, 30) == [".../lr=1/...", ".../lr=2/..."]
    assert short_names.without_shared_folders(["runs/a", "runs/b"], 30) == ["runs/a", "runs/b"]
