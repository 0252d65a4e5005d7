"""Which rank a stall is blamed on. tests/real_gpu plants these over NCCL."""

import pytest

from lightning_gpustats._adapters.lightning.framework import TRAINER
from lightning_gpustats._records.hangs import moment
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._records.stacks import SYNC_DIST, Hotspot
from lightning_gpustats._records.steps import Stall
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._topics.steps.stall_rules import stalls


def stalled(label, step=30, activity="", gpu_was_busy=None):
    return {
        "stalls": (Stall(step, 1.0, 8.0, label),),
        "stalled_s": {label: 8.0},
        "stall_counts": {label: 1},
        "stall_hotspots": (Hotspot(label, activity, "train.py", 7, "step", 8.0, 50),),
        "gpu_was_busy": {} if gpu_was_busy is None else {moment(step, label): gpu_was_busy},
    }


@pytest.mark.parametrize(
    ("zero", "one", "blamed"),
    [
        (stalled("backward/wait"), stalled("forward"), 1),
        (stalled("forward"), stalled("rank_wait"), 0),
        (stalled("forward", 31), stalled("other/Plotter"), 1),
        (stalled("forward", activity=SYNC_DIST), stalled("forward"), 1),
        (stalled("forward", gpu_was_busy=True), stalled("forward", gpu_was_busy=False), 1),
        (stalled("forward"), stalled("forward"), None),
        (stalled("forward", gpu_was_busy=True), stalled("forward", gpu_was_busy=True), None),
    ],
)
def test_never_on_one_that_may_only_wait(zero, one, blamed):
    found = judged(zero, one)
    assert (found.rank, found.lost_s) == (blamed, 8.0)
    assert [at.rank for at in found.where] == ([] if blamed is None else [blamed])


def test_ranks_that_stall_together_have_a_line_and_no_culprit():
    found = judged(stalled("data"), stalled("data"))
    assert (found.rank, len(found.where)) == (None, 1)


def test_a_small_stall_of_one_rank_does_not_hide_a_large_one_of_all():
    one = stalled("forward")
    one["stalled_s"]["data"] = 0.15
    assert judged(stalled("forward"), one).lost_s == 8.0


def judged(zero, one):
    usual = {"steady_steps": 100, "phases_ms": {"forward": 100.0}, "backward_wait_ms": 0.0}
    ranks = (Rank(0, **usual, **zero), Rank(1, **usual, **one))
    run = Summary(1, "fit", "finished", 100, 10.0, {"forward": 10.0}, ranks=ranks, clock="device")
    return stalls(run, RuleContext(TRAINER))
