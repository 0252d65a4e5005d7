"""Where the monitor's time in a step goes, by stopwatches around its entry points and each thread's CPU."""

import contextlib
import functools
import io
import statistics
import time
from collections import Counter
from typing import Any
from unittest import mock

from benchmarks import background, rig
from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._adapters.lightning.spans import Span
from lightning_gpustats._core.log_points import LogPoints
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._outputs.loggers import LoggerOutput

INTERVALS, STEPS, WARMUP_INTERVALS = 300, 50, 20
_PARTS = {
    "placing marks": [(Span, "__enter__"), (Span, "__exit__"), (Tape, "_catch_up")],
    "ending a batch": [(GPUStatsMonitor, "on_train_batch_end")],
    "reading marks": [(Tape, "read")],
    "the log point": [(LogPoints, "open"), (LogPoints, "_take_times"), (LoggerOutput, "write")],
}


def _timed(function: Any, part: str, seconds: Counter[str], running: list[str]) -> Any:
    """A part's time leaves out that of the parts which it calls."""

    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        running.append(part)
        began = time.perf_counter()
        result = function(*args, **kwargs)
        took_s = time.perf_counter() - began
        seconds[running.pop()] += took_s
        seconds[running[-1]] -= took_s
        return result

    return timed


def run() -> None:
    seconds, running, readings = Counter[str](), ["the rest"], []

    def read() -> None:
        threads = {f"the {name} thread": s for name, s in background.thread_seconds().items()}
        readings.append({"wall": time.perf_counter(), **{part: seconds[part] for part in _PARTS}, **threads})

    with contextlib.ExitStack() as stack, contextlib.redirect_stdout(io.StringIO()):
        for part, methods in _PARTS.items():
            for owner, name in methods:
                timed = _timed(getattr(owner, name), part, seconds, running)
                stack.enter_context(mock.patch.object(owner, name, timed))
        model = rig.Empty(STEPS, read)
        model.offset = STEPS // 2
        rig.fit(model, (WARMUP_INTERVALS + INTERVALS) * STEPS, callbacks=[GPUStatsMonitor()])
    pairs = zip(readings[WARMUP_INTERVALS - 1 :], readings[WARMUP_INTERVALS:], strict=False)
    intervals = sorted(({k: b[k] - a[k] for k in b} for a, b in pairs), key=lambda spent: spent["wall"])
    print("\nThe monitor's parts, in us a step: in the fastest tenth of the log intervals, and in all")
    for part in [key for key in intervals[0] if key != "wall"]:
        fastest, mean = (
            1e6 * statistics.mean(spent[part] for spent in some) / STEPS
            for some in (intervals[: INTERVALS // 10], intervals)
        )
        print(f"  {part:<28}{fastest:6.1f}{mean:8.1f}")
