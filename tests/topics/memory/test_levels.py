"""Memory that levels off, memory that climbs fast, and the limit that it climbs to."""

import io
import time
from pathlib import Path

import pytest
import torch

from lightning_gpustats._core import resources
from lightning_gpustats._core.clocks import HostClock
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._outputs import files
from lightning_gpustats._records.memory import MemoryEvidence, Pool, WorkersClimb
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._records.resources import Climb
from lightning_gpustats._topics.memory.growth_rules import growth_of
from lightning_gpustats._util import limits
from tests.helpers import Fit, Model, loader
from tests.judging import judge
from tests.topics.memory.keeping import MIB, Keeping, block


@pytest.mark.parametrize("until_step", [165, 200])
def test_a_climb_that_has_stopped_is_no_leak(gpu, until_step):
    at = {
        step: lambda step=step: setattr(gpu, "allocated_mib", 10 * min(step, until_step))
        for step in range(200)
    }
    assert Fit(Model(forward=100, at=at), loader(200)).codes == ["memory_growth"] * (until_step == 200)


@pytest.mark.parametrize("full_at_step", [120, 1000])
def test_a_workers_cache_that_is_full_after_one_epoch(full_at_step):
    steps = (10, 40, 70, 100, 150, 220, 330)
    levels = tuple(4.0 * min(step, full_at_step) for step in steps)
    climb = WorkersClimb(1, levels, 10, 320, Climb(levels, steps, 9.0).has_levelled_off)
    memory = MemoryEvidence(workers=climb, host=Pool((1.0,) * 3), steps_between_ends=120)
    run = Summary(1, "fit", "finished", 360, 9.0, {}, ranks=(Rank(0, memory=memory),))
    assert (growth_of(run, run.rank_zero) is not None) == (full_at_step == 1000)


def test_a_buffer_of_fixed_size_that_is_being_filled_is_no_leak(clock):
    buffer = torch.empty(100, MIB)
    assert Fit(Keeping(lambda model: buffer[model.global_step].fill_(1)), loader(100)).codes == []


def test_small_views_of_large_tensors_are_to_be_cloned(clock):
    run = Fit(Keeping(lambda model: model.outputs.append(block(4)[:8])), loader(100))
    assert run.finding("memory_growth").advice.startswith("Call .clone() on what goes into module.outputs")


def test_a_growing_bytesio_is_named(clock):
    model = Keeping(lambda model: model.packed.write(b"x" * 4 * MIB))
    model.packed = io.BytesIO()
    assert "module.packed" in Fit(model, loader(100)).finding("memory_growth").evidence


@pytest.mark.slow
def test_a_fast_climb_late_in_a_run_is_told_and_saved_at_once(monkeypatch, said):
    monkeypatch.setattr(resources, "SURGE_MIB", 100.0)
    monkeypatch.setattr(resources, "SURGE_S", 1.0)
    monkeypatch.setattr("lightning_gpustats._core.job.JobInfo.refresh_s", (600.0, 600.0))
    saved = []

    def keep(model):
        if model.global_step >= 1000:
            model.outputs.append(block(4))
            time.sleep(0.08)
            saved[:] = files.read("logs").findings
            model.trainer.should_stop = any("module.outputs" in finding.evidence for finding in saved)

    model = Keeping(keep)
    model.ms["forward"] = 0
    Fit(model, loader(1150), log_every_n_steps=500)
    assert (saved[0].code, "in the last" in saved[0].evidence) == ("memory_growth", True)
    assert "module.outputs" in saved[0].evidence
    assert [line for line in said if "memory_growth" in line]


@pytest.mark.parametrize(
    ("mib_at", "is_surge"),
    [
        (lambda tick: 90 * tick, True),
        (lambda tick: 3000 * (tick > 20), False),
        (lambda tick: 90 * min(tick, 20), False),
        (lambda tick: 3000 if tick < 2 else 90 * (tick % 30), False),
    ],
    ids=["steady", "one jump", "levelled off", "no new height"],
)
def test_what_counts_as_a_fast_climb(clock, mib_at, is_surge):
    track = resources.Track(Tape(HostClock()), surges=True)
    for tick in range(40):
        clock.sleep(0.5)
        track.add(mib_at(tick))
    assert (track.surge is not None) == is_surge


CGROUPS = {
    "SLURM, version 2": (
        "0::/slurm/job_7/step_0/task_0",
        {
            "slurm/job_7/step_0/task_0/memory.max": "max",
            "slurm/job_7/memory.max": 900 * MIB,
            "slurm/job_7/memory.current": 800 * MIB,
            "slurm/job_7/memory.stat": f"anon 1\ninactive_file {200 * MIB}\nactive_file {100 * MIB}",
        },
    ),
    "a container that sees only its own, version 1": (
        "5:cpu:/x\n4:memory:/kubepods/pod1/box",
        {
            "memory/memory.limit_in_bytes": 900 * MIB,
            "memory/memory.usage_in_bytes": 800 * MIB,
            "memory/memory.stat": f"total_inactive_file {300 * MIB}",
        },
    ),
}


@pytest.mark.parametrize("case", CGROUPS)
def test_the_limit_is_that_of_the_tightest_cgroup_without_its_cached_files(monkeypatch, case):
    memberships, contents = CGROUPS[case]
    for name, content in {"memberships": memberships, **contents}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "CGROUPS", Path())
    monkeypatch.setattr(limits, "MEMBERSHIPS", Path("memberships"))
    assert limits.of_memory() == (500, 900)


@pytest.mark.parametrize(("room_mib", "is_told"), [(2000, True), (200_000, False)])
def test_a_fast_climb_in_a_validation_is_not_put_down_to_the_steps_before_it(clock, room_mib, is_told):
    tape = Tape(HostClock())
    tape.start()
    track = resources.Track(tape, surges=True)
    for tick in range(12):
        clock.sleep(0.5)
        tape.step = min(tick, 1) * 50
        tape.relabel("validation" if tick else "forward")
        track.add(500 + 100 * tick)
    memory = MemoryEvidence(surge=track.surge, host=Pool(room_mib=room_mib))
    findings = judge(Summary(1, "fit", "running", 50, 9.0, {}, ranks=(Rank(0, memory=memory),))).findings
    assert [(each.phase, each.advice[:9]) for each in findings] == [("validation", "Keep less")] * is_told
