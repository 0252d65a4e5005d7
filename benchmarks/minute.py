"""What a whole run of one minute pays: on the wall clock, and in CPU time on the monitor's threads.

The runs come one after another, and take no turns. The GPU sets their pace, so the machine's speed matters
little. And a GPU that stood still between turns would read as idle, which the monitor looks into.

Time in which a thread keeps the training thread from the GIL counts in both figures.
"""

import contextlib
import io
import multiprocessing
import statistics
import time
from typing import Any, NamedTuple

import lightning.pytorch as pl

from benchmarks import background, rig
from benchmarks.overhead import DEFAULTS
from lightning_gpustats import GPUStatsMonitor

STEP_S = 0.01
STEPS = 6000
_TURNS_FOR_EACH_PAIR = 50
_MOST_PAIRS = 5


class _Paid(NamedTuple):
    wall_s: float
    threads_s: float


class _ThreadClock(pl.Callback):
    """Reads the threads' CPU time while they still live. The run's end waits for what they do later."""

    def on_train_end(self, *args: Any) -> None:
        self.seconds = sum(background.thread_seconds().values())


def _fit(steps: int, *, is_monitored: bool) -> _Paid:
    model = rig.Empty(steps, lambda: None)
    model.kernel_s = STEP_S
    threads = _ThreadClock()
    began = time.perf_counter()
    callbacks = [GPUStatsMonitor(), threads] if is_monitored else [threads]
    with contextlib.redirect_stdout(io.StringIO()):
        rig.fit(model, steps, callbacks=callbacks, **DEFAULTS)
    return _Paid(time.perf_counter() - began, threads.seconds)


def _fit_after_warming_up(is_monitored: bool) -> _Paid:
    _fit(10, is_monitored=False)  # CUDA's start and torch's imports vary by more than the monitor costs.
    return _fit(STEPS, is_monitored=is_monitored)


def _in_new_process(*, is_monitored: bool) -> _Paid:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_fit_after_warming_up, (is_monitored,))


def run(turns: int) -> None:
    print(f"\nAdded to a fit of {STEPS} steps of 10 ms, with the progress bar and checkpoints:")
    bare = []
    ours = []
    for _ in range(min(max(1, turns // _TURNS_FOR_EACH_PAIR), _MOST_PAIRS)):
        bare.append(_in_new_process(is_monitored=False).wall_s)
        ours.append(_in_new_process(is_monitored=True))
        print(f"  bare {bare[-1]:.2f} s, ours {ours[-1].wall_s:.2f} s and {ours[-1].threads_s:.2f} s of CPU")
    # A busy machine only ever adds time, to either kind, and may add more than the monitor does.
    added_s = max(0.0, min(paid.wall_s for paid in ours) - min(bare))
    threads_s = statistics.mean(paid.threads_s for paid in ours)
    parts = f"{added_s:.2f} s between the fastest runs, and {threads_s:.2f} s on other threads"
    print(f"  {(added_s + threads_s) / min(bare):.2%}  target: 1%  ({parts})")
