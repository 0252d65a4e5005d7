"""What counting tokens adds to a step."""

import contextlib
import io
import statistics
import tempfile
import time
from collections import defaultdict
from itertools import cycle, islice, pairwise
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from benchmarks import rig
from lightning_gpustats import GPUStatsMonitor

ROWS, LENGTH, STEP_S, TARGET_PCT = 64, 4096, 0.02, 0.5
STEPS_EACH, OUT_OF_CACHE = 1000, 200  # That many int64 masks are 400 MiB.
BASE = "no mask"  # Its tokens are its shape, so nothing is read.


class _Stepping(rig.Empty):
    """A step queues `gpu_s` of imagined work and then waits for it, as a progress bar does for the loss."""

    def __init__(self, gpu_s: float) -> None:
        super().__init__(1, lambda: None)
        self.gpu_s, self.busy_until, self.ends = gpu_s, 0.0, list[tuple[str, float]]()

    def transfer_batch_to_device(self, batch: Any, *args: Any) -> Any:
        return batch

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        self.busy_until = time.perf_counter() + self.gpu_s
        return self.weight.sum()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        while time.perf_counter() < self.busy_until:  # CUDA spins too.
            pass
        self.ends.append((batch["kind"], time.perf_counter()))


def _batches() -> list[dict[str, Any]]:
    """The kinds take turns, so that the machine's noise meets all alike."""
    batches, ids = [], torch.ones(ROWS, LENGTH, dtype=torch.int64)
    for _ in range(OUT_OF_CACHE):
        mask = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH, (ROWS, 1))
        batches += [
            {"kind": BASE, "input_ids": ids},
            {"kind": "bool mask", "input_ids": ids, "attention_mask": mask},
            {"kind": "int64 mask", "input_ids": ids, "attention_mask": mask.long()},
        ]
    return batches


def _median_steps_us(batches: list[dict[str, Any]], gpu_s: float) -> dict[str, float]:
    model, steps = _Stepping(gpu_s), defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        options = {"max_epochs": 1, "enable_model_summary": False, **rig.BARE}
        trainer = pl.Trainer(
            "cuda", devices=1, logger=TensorBoardLogger(folder), callbacks=[GPUStatsMonitor()], **options
        )
        trainer.fit(model, DataLoader(list(islice(cycle(batches), 3 * STEPS_EACH)), batch_size=None))
    for (_, began), (kind, ended) in pairwise(model.ends):
        steps[kind].append(1e6 * (ended - began))
    return {kind: statistics.median(times) for kind, times in steps.items()}


def run() -> None:
    """Call `rig.use_gpu` first."""
    batches = _batches()
    for title, gpu_s in (("20 ms of imagined GPU work", STEP_S), ("no GPU work", 0.0)):
        print(
            f"\nCounting tokens at {ROWS} by {LENGTH:,}, in steps with {title}. Target: under {TARGET_PCT}%"
        )
        steps_us = _median_steps_us(batches, gpu_s)
        for kind, us in steps_us.items():
            if kind != BASE:
                added = us - steps_us[BASE]
                print(f"  {kind:<28}{added:6.0f} us {added / 1e4 / STEP_S:6.2f}% of 20 ms")
