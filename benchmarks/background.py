"""What the monitor's other threads cost, and what it adds to a very short call."""

import contextlib
import io
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, Dataset

from benchmarks import rig
from benchmarks.turns import fastest_tenth
from lightning_gpustats import GPUStatsMonitor

STEP_S, SECONDS = 0.02, 120


class _Rows(Dataset[torch.Tensor]):
    def __init__(self, count: int, delay_s: float) -> None:
        self.count = count
        self.delay_s = delay_s

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self.delay_s)
        return torch.ones(1)


def thread_seconds() -> dict[str, float]:
    """On a core so far, for each thread of the monitor's."""
    seconds = defaultdict[str, float](float)
    for thread in threading.enumerate():
        if thread.name.startswith("gpustats-"):
            on_core_ns = Path(f"/proc/self/task/{thread.native_id}/schedstat").read_text().split()[0]
            seconds[thread.name.removeprefix("gpustats-")] += int(on_core_ns) / 1e9
    return seconds


class _ThreadClock(pl.Callback):
    """Reads each thread's CPU time as the loop ends, while they still live."""

    def on_train_start(self, *args: Any) -> None:
        self.began, self.before = time.perf_counter(), thread_seconds()

    def on_train_end(self, *args: Any) -> None:
        wall_s = time.perf_counter() - self.began
        self.pct = {name: 100 * (s - self.before[name]) / wall_s for name, s in thread_seconds().items()}


def _trainer(folder: str, *callbacks: pl.Callback) -> pl.Trainer:
    quiet = {"enable_model_summary": False, **rig.BARE}
    return pl.Trainer(
        "cuda", devices=1, max_epochs=1, logger=TensorBoardLogger(folder), callbacks=list(callbacks), **quiet
    )


def threads_pct(step_s: float, delay_s: float, seconds: float) -> dict[str, float]:
    """Returns each thread's share of a core, over a fit with this step and this wait for data."""
    clock = _ThreadClock()
    model = rig.Empty(1, lambda: None)
    model.kernel_s = step_s
    rows = _Rows(round(seconds / (step_s + delay_s)), delay_s)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        _trainer(folder, GPUStatsMonitor(), clock).fit(model, DataLoader(rows))
    return clock.pct


def threads() -> None:
    print(f"\nThe monitor's other threads over {SECONDS} s of 20 ms steps, in percent of a core")
    for name, delay_s, target in (("healthy", 0.0, 0.5), ("with a slow loader", STEP_S, 2)):
        shares = threads_pct(STEP_S, delay_s, SECONDS)
        parts = ", ".join(f"{thread} {pct:.2f}" for thread, pct in sorted(shares.items()))
        print(f"  {name:<28}{sum(shares.values()):6.2f}   target: at most {target}  ({parts})")


class _Predicting(rig.Empty):
    def predict_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return batch


def short_predict(calls: int = 300) -> None:
    model, data, times = _Predicting(1, lambda: None), DataLoader([torch.ones(1)] * 2), ([], [])
    with tempfile.TemporaryDirectory() as folder:
        trainers = (_trainer(folder), _trainer(folder, GPUStatsMonitor()))
        for _ in range(calls):
            for trainer, taken in zip(trainers, times, strict=True):
                began = time.perf_counter()
                trainer.predict(model, data)
                taken.append(1000 * (time.perf_counter() - began))
    added, mean = (average(times[1]) - average(times[0]) for average in (fastest_tenth, statistics.mean))
    print(f"\nA predict() of two batches takes {fastest_tenth(times[0]):.1f} ms; added to it:")
    print(f"  {'GPUStatsMonitor':<28}{added:6.1f} ms  (mean {mean:.1f})  target: at most 5.6")
