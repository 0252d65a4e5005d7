"""Replays real GPUs' training traces through the stand-in, to check the thresholds of `gpu_underused`.

    python -m benchmarks.replay FOLDER

Each trace's middle step is repeated under a real Trainer on the tests' virtual clock: the host's time between
launches, each kernel's time, and each sync. It runs once with utilization readings, and once without. A trace
that is 80% busy or more must get no finding. One that is 60% busy or less must get one, with readings.
"""

import contextlib
import io
import logging
import os
import sys
from bisect import bisect_right
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from lightning_gpustats._traces import blocks, pieces
from lightning_gpustats._traces.marks import TraceMarks
from lightning_gpustats._traces.recording import Recording
from lightning_gpustats._traces.work import Work
from tests.helpers import Fit, Model, Rig, device_work, host_work, loader

BUSY_SHARE, HOST_BOUND_SHARE = 0.8, 0.6
LEAST_RUN_MS = 6000
SLICES = 200
"""Launches are merged into this many in a step."""
PHASES = ("forward", "backward", "optimizer")


class Step(NamedTuple):
    loading_ms: float
    actions: dict[str, list[tuple[float, float, bool]]]
    """By phase: the host's ms, the ms of work that it launches, and whether it waits for the GPU first."""
    busy_share: float
    ms: float


def middle_step(path: Path) -> Step | None:
    """None for a trace without a backward on the GPU."""
    recording = Recording(pieces.decode(blocks.read(path, None)))
    marks = TraceMarks(recording, Work(recording))
    launched = sorted((each for each in recording.activities if each.launch), key=lambda each: each.start)
    if not launched:
        return None
    whole = (min(each.launch.start for each in launched), launched[-1].end, "")
    steps = list(marks.steps) or [whole]
    start, end, _ = steps[len(steps) // 2]
    operators = [span for thread in recording.threads.values() for span in thread.operators]
    backward = [span for span in operators if start <= span[0] < end and "Backward" in span[2]]
    if not backward:
        return None
    edges = (min(span[0] for span in backward), max(span[1] for span in backward))
    width = (end - start) / SLICES

    work = defaultdict(float)
    busy_until = 0.0
    for each in launched:  # Streams overlap, and the stand-in has one.
        if start <= each.launch.start < end:
            work[int((each.launch.start - start) / width)] += max(0.0, each.end - max(each.start, busy_until))
        busy_until = max(busy_until, each.end)
    # A sync that returned while the GPU had earlier work left was another stream's.
    syncs = [
        call
        for call in recording.calls
        if "Synchronize" in call.name and start <= call.start < end
        if not any(each.launch.end <= call.start and each.end > call.end for each in launched)
    ]

    actions = {phase: [] for phase in PHASES}
    for index in range(SLICES):
        left, right = start + index * width, start + (index + 1) * width
        waited = sum(max(0.0, min(right, call.end) - max(left, call.start)) for call in syncs)
        host = max(0.0, width - waited - marks.loader_time.within(left, right))
        waits = any(left <= call.end < right for call in syncs)
        actions[PHASES[bisect_right(edges, left)]].append((host / 1000, work[index] / 1000, waits))
    busy = sum(work.values())
    loading_ms = marks.loader_time.within(start, end) / 1000
    return Step(loading_ms, actions, min(1.0, busy / (end - start)), (end - start) / 1000)


def play(actions: list[tuple[float, float, bool]]) -> None:
    for host_ms, work_ms, waits in actions:
        if waits:
            Rig.gpu.wait()
        if work_ms:
            device_work(work_ms)
        host_work(host_ms)


class Replaying(Model):
    def __init__(self, step: Step) -> None:
        super().__init__(pinned=True)
        self.step = step

    def loss(self, batch):
        play(self.step.actions["forward"])
        loss = super().loss(batch)
        loss.register_hook(lambda gradient: play(self.step.actions["backward"]))
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.0)
        optimizer.register_step_post_hook(lambda *call: play(self.step.actions["optimizer"]))
        return optimizer


def pytest_generate_tests(metafunc):
    paths = sorted(Path(os.environ["REPLAY_FOLDER"]).rglob("*.json*"))
    steps = {path.name: middle_step(path) for path in paths}
    metafunc.parametrize(
        ("name", "step"), [pytest.param(name, step, id=name) for name, step in steps.items() if step]
    )


@pytest.mark.parametrize("has_readings", [True, False])
def test_replay(request, name, step, has_readings):
    if has_readings:
        request.getfixturevalue("driver").set_card(0, busy_util=100)
    request.getfixturevalue("gpu" if has_readings else "cuda")
    steps = max(80, int(LEAST_RUN_MS / step.ms))
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(io.StringIO()):
        run = Fit(Replaying(step), loader(steps, step.loading_ms), log_every_n_steps=steps // 16)
    readings = f"read {run.summary.gpus[0].util_pct:.0f}%" if has_readings else "no readings"
    recorded = f"{step.busy_share:4.0%} busy, {step.ms:4.0f} ms"
    replayed = f"{run.summary.rank_zero.step_ms:4.0f} ms, {readings:12}{run.summary.verdict[:40]}"
    print(f"\n{name:30}{recorded}; replayed {replayed} ", end="")
    assert step.busy_share < BUSY_SHARE or run.codes == []
    assert step.busy_share > HOST_BOUND_SHARE or run.codes or not has_readings
    assert step.busy_share > HOST_BOUND_SHARE or run.summary.verdict != "no bottleneck found"


if __name__ == "__main__":
    if len(sys.argv) != 2 or not os.path.isdir(sys.argv[1]):
        sys.exit(__doc__)
    os.environ["REPLAY_FOLDER"] = os.path.abspath(sys.argv[1])
    sys.exit(
        pytest.main([__file__, "-q", "--tb=no", "-p", "tests.conftest", "--capture=no", "--disable-warnings"])
    )
