"""What counting tokens adds to a step."""

import statistics
import time
from itertools import cycle, islice
from types import SimpleNamespace

import torch

from lightning_gpustats._probes.tokens import TokenProbe
from lightning_gpustats._timing.marks import MarkSource
from lightning_gpustats._timing.timer import PhaseTimer

ROWS, LENGTH, STEP_US, TARGET_PCT = 64, 4096, 20_000, 0.5
CALLS, OUT_OF_CACHE = 1000, 200  # That many int64 masks are 400 MiB.


def _batch(dtype: torch.dtype) -> dict[str, torch.Tensor]:
    mask = (torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH, (ROWS, 1))).to(dtype)
    return {"input_ids": mask, "attention_mask": mask}


def _median_us(batches: list[object]) -> float:
    probe, seconds = TokenProbe(SimpleNamespace(timer=PhaseTimer(MarkSource()))), []
    for batch in islice(cycle(batches), CALLS):
        began = time.perf_counter()
        probe.begin_batch(batch)
        seconds.append(time.perf_counter() - began)
    return 1e6 * statistics.median(seconds)


def run() -> None:
    print(
        f"\nCounting tokens at {ROWS} by {LENGTH:,}: the median of {CALLS:,}, and its share of a 20 ms step"
    )
    for name, batches in (
        ("no tokens", [[torch.ones(1), torch.ones(1)]]),
        ("no mask", [{"input_ids": torch.ones(ROWS, LENGTH)}]),
        ("int64 mask, in the CPU's cache", [_batch(torch.int64)]),
        ("int64 mask, out of it", [_batch(torch.int64) for _ in range(OUT_OF_CACHE)]),
        ("bool mask", [_batch(torch.bool) for _ in range(OUT_OF_CACHE)]),
    ):
        us = _median_us(batches)
        print(f"  {name:<32}{us:7.1f} us {100 * us / STEP_US:6.2f}%   target: under {TARGET_PCT}%")


if __name__ == "__main__":
    run()
