"""Each cause of a slow loader, from records, beside the nearest run that does not have it."""

from dataclasses import replace

import pytest

from lightning_gpustats._records.labels import RESTART
from lightning_gpustats._records.loading import Loader
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._records.steps import TimelinePoint
from tests.judging import judge

STEPS = 100
HEALTHY = "no bottleneck found"


def judged(wait_ms, work_ms, *, workers=1, starved_ms=0.0, stall_s=0.0, clock="host", **of_loader):
    """A run on 2 cores whose every step waits so long for its batch, and then works so long."""
    phases_ms = {"data": wait_ms, "forward": work_ms}
    seconds = {phase: ms * STEPS / 1000 for phase, ms in phases_ms.items()}
    settings = {"num_workers": workers, "prefetch_factor": 2, "pin_memory": False}
    loader = Loader("Rows", "data", settings, **{"busiest_share": 1 / workers, **of_loader})
    rank = Rank(0, steady_steps=STEPS, steady_batches=STEPS, phases_ms=phases_ms, seconds=seconds)
    rank = replace(rank, leads_ms={"forward": work_ms}, covered_phases_ms={"forward": work_ms})
    wall_s = sum(seconds.values())
    run = Summary(
        *(1, "fit", "finished", STEPS, wall_s, seconds),
        ranks=(replace(rank, loaders=(loader,), stall_s=stall_s),),
        settings={"cpu_cores": 2.0},
        timeline=(TimelinePoint(wall_s, STEPS - 1, STEPS, phases_ms, starved_ms=starved_ms),),
        clock=clock,
    )
    return judge(run)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"fetch_ms": 1.0}, "Set num_workers=0 (now 1)"),
        ({"fetch_ms": 30.0, "workers": 2}, "Put fewer and larger tensors in a batch"),
        ({"fetch_ms": 30.0, "workers": 2, "clock": "device"}, "Set pin_memory=True"),
    ],
    ids=["cheap samples", "costly samples", "on a GPU"],
)
def test_workers_that_keep_up_and_are_slow_to_hand_over(options, advice):
    (finding,) = judged(12.0, 25.0, **options).findings
    assert "handing batches over" in finding.evidence
    assert finding.advice.startswith(advice)
    assert judged(1.0, 25.0, **options).verdict == HEALTHY


def test_workers_that_supply_several_batches_to_each_step_do_not_keep_up():
    (finding,) = judged(35.0, 5.0, fetch_ms=10.0, taken_per_trained=4.0, worker_cores=0.1).findings
    assert "keep up" not in finding.evidence
    assert finding.advice.startswith("Set num_workers=8 (now 1)")


@pytest.mark.parametrize("is_stream", [True, False])
def test_a_stream_that_starts_slowly_may_fill_a_shuffle_buffer(is_stream):
    run = judged(12.0, 25.0, is_stream=is_stream)
    loader = replace(run.rank_zero.loaders[0], settings={"num_workers": 1, "persistent_workers": True})
    rank = replace(run.rank_zero, seconds={f"data{RESTART}": 1.2, "forward": 2.5}, loaders=(loader,))
    (finding,) = judge(replace(run, ranks=(rank,))).findings
    assert finding.advice.startswith("Make the first batch cheaper")
    assert ("shuffle buffer" in finding.advice) == is_stream


def test_a_handover_that_the_machine_may_have_slowed_is_no_finding():
    verdict = judged(10.0, 20.0, fetch_ms=1.0, starved_ms=8.0).verdict
    assert verdict.startswith("not enough to tell: waiting for batches took 33%")
    assert "the machine had no core free for up to 800 ms" in verdict
    assert judged(1.0, 20.0, fetch_ms=1.0, starved_ms=8.0).verdict == HEALTHY


def test_workers_that_fall_behind_are_not_excused_by_the_machine():
    (finding,) = judged(12.0, 20.0, fetch_ms=32.0, starved_ms=12.0).findings
    assert finding.advice.startswith("Set num_workers=2 (now 1)")


@pytest.mark.parametrize("starved_ms", [0.0, 20.0])
def test_slow_batches_are_taken_neither_for_a_handover_nor_for_the_machine(starved_ms):
    (finding,) = judged(18.0, 36.0, fetch_ms=27.0, burst_s=2.4, stall_s=1.6, starved_ms=starved_ms).findings
    assert finding.advice == "Raise prefetch_factor (now 2)."


@pytest.mark.parametrize(("share", "advice"), [(1.0, "more shards"), (0.25, "Make each sample cheaper")])
def test_one_worker_that_loads_everything(share, advice):
    (finding,) = judged(20.0, 20.0, workers=4, fetch_ms=40 / share, busiest_share=share).findings
    assert advice in finding.advice


@pytest.mark.parametrize(("cores", "advice"), [(0.05, "Set num_workers=8 (now 2)"), (1.0, "get more cores")])
def test_workers_that_mostly_wait_may_outnumber_the_cores(cores, advice):
    (finding,) = judged(20.0, 5.0, workers=2, fetch_ms=50.0, worker_cores=cores).findings
    assert advice in finding.advice
