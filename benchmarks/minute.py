"""What a whole run of one minute pays: on the wall clock, and in CPU time on the monitor's threads.

The runs take no turns: a GPU that stood still between turns would read as idle, which the monitor looks into.

A busy machine can add more to a run than the monitor does, so each part counts where it was quickest. That
leaves out the intervals in which our threads held the GIL for long. Their CPU time stands for that.
"""

import contextlib
import io
import multiprocessing
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch as pl

from benchmarks import background, rig
from benchmarks.overhead import DEFAULTS, INTERVAL_STEPS
from benchmarks.turns import fastest_tenth
from lightning_gpustats import GPUStatsMonitor

STEP_S = 0.01
STEPS = 6000
_OPENING_INTERVALS = 3
"""They count with the start. They hold the first steps, which are all fully marked."""
_TURNS_FOR_EACH_PAIR = 50
_MOST_PAIRS = 5


class _Paid(NamedTuple):
    wall_s: float
    threads_s: float
    steady_intervals_s: list[float]


class _ThreadClock(pl.Callback):
    """Reads the threads' CPU time while they still live. The run's end waits for what they do later."""

    def on_train_end(self, *args: Any) -> None:
        self.seconds = sum(background.thread_seconds().values())


def _fit(steps: int, *, is_monitored: bool) -> _Paid:
    ticks: list[float] = []
    model = rig.Empty(INTERVAL_STEPS, lambda: ticks.append(time.perf_counter()))
    model.kernel_s = STEP_S
    threads = _ThreadClock()
    began = time.perf_counter()
    callbacks = [GPUStatsMonitor(), threads] if is_monitored else [threads]
    with contextlib.redirect_stdout(io.StringIO()):
        rig.fit(model, steps, callbacks=callbacks, **DEFAULTS)
    wall_s = time.perf_counter() - began
    intervals_s = [later - earlier for earlier, later in pairwise(ticks[_OPENING_INTERVALS:])]
    return _Paid(wall_s, threads.seconds, intervals_s)


def _fit_after_warming_up(is_monitored: bool) -> _Paid:
    rig.be_quiet()
    with tempfile.TemporaryDirectory() as folder:
        rig.use_gpu(Path(folder))
        _fit(10, is_monitored=False)  # CUDA's start and torch's imports vary by more than the monitor costs.
        return _fit(STEPS, is_monitored=is_monitored)


def _in_new_process(*, is_monitored: bool) -> _Paid:
    # A forked process would copy each page of its parent's that it first writes to, which no user's run does.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_fit_after_warming_up, (is_monitored,))


def run(turns: int) -> None:
    print(f"\nAdded to a fit of {STEPS} steps of 10 ms, with the progress bar and checkpoints:")
    bare = []
    ours = []
    for _ in range(min(max(1, turns // _TURNS_FOR_EACH_PAIR), _MOST_PAIRS)):
        bare.append(_in_new_process(is_monitored=False))
        ours.append(_in_new_process(is_monitored=True))
        whole = f"bare {bare[-1].wall_s:.2f} s, ours {ours[-1].wall_s:.2f} s"
        print(f"  {whole} and {ours[-1].threads_s:.2f} s on other threads")
    parts_s = {
        "the start and the end": _edges_s(ours) - _edges_s(bare),
        "the steps": _steady_s(ours) - _steady_s(bare),
        "other threads' CPU": statistics.mean(paid.threads_s for paid in ours),
    }
    parts = ", ".join(f"{name} {1000 * seconds:.0f} ms" for name, seconds in parts_s.items())
    added_s = sum(max(0.0, seconds) for seconds in parts_s.values())
    print(f"  {added_s / (STEPS * STEP_S):.2%}  target: 1%  ({parts})")


def _edges_s(runs: list[_Paid]) -> float:
    return min(paid.wall_s - sum(paid.steady_intervals_s) for paid in runs)


def _steady_s(runs: list[_Paid]) -> float:
    """Returns the steady steps' time at the pace of the fastest tenth of their log intervals."""
    intervals_s = [seconds for paid in runs for seconds in paid.steady_intervals_s]
    return fastest_tenth(intervals_s) * len(intervals_s) / len(runs)
