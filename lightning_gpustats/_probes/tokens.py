"""A batch's real tokens and its positions, without waiting for the GPU."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy
from torch import Tensor

from lightning_gpustats._probes.batches import UNKNOWN
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.job import Work
from lightning_gpustats._timing.timer import TimedBatch

TOKENS, MASKED_POSITIONS, _ON_DEVICE = "tokens", "masked positions", "masks on the device"
_PATIENCE = 20  # After this many batches without tokens, and none with, no more are searched.
_MAX_DEPTH, _MAX_PARTS = 2, 8


def _texts(item: Any, depth: int = 0) -> Iterator[tuple[Tensor, object]]:
    """Each `input_ids` with its `attention_mask`. A batch may be (inputs, labels), or of several loaders."""
    if isinstance(item, Mapping):
        ids, mask = (item[key] if key in item else None for key in ("input_ids", "attention_mask"))  # noqa: SIM401
    else:
        ids, mask = getattr(item, "input_ids", None), getattr(item, "attention_mask", None)
    if isinstance(ids, Tensor):
        yield ids, mask
    elif depth < _MAX_DEPTH and isinstance(item, Mapping | list | tuple):
        for part in islice(item.values() if isinstance(item, Mapping) else item, _MAX_PARTS):
            yield from _texts(part, depth + 1)


class TokenProbe(Probe):
    name = "tokens per second"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._patience: float = _PATIENCE
        self._fetched: list[tuple[float | Tensor, float]] = []
        """The latest batch's tokens and positions. They count only if the loop trains on it."""
        self._copies: deque[Tensor] = deque()

    def begin_batch(self, batch: object) -> None:
        if not self._patience:
            return
        self._patience -= 1
        self._fetched = []
        for ids, mask in _texts(batch):
            self._patience = float("inf")
            if isinstance(mask, Tensor) and not ids.is_nested and mask.shape == ids.shape:
                self._fetched.append((self._real_tokens(mask), ids.numel()))
            else:
                self._fetched.append((ids.numel(), UNKNOWN))

    def end_batch(self, work: Work, step: int | None) -> None:
        count = self.context.timer.count
        while self._fetched:
            tokens, positions = self._fetched.pop()
            count(MASKED_POSITIONS, positions)
            if not work.is_all:
                count(TOKENS, UNKNOWN)
            elif isinstance(tokens, Tensor):
                self._copies.append(tokens)
                count(_ON_DEVICE, 1)
            else:
                count(TOKENS, tokens)

    def _real_tokens(self, mask: Tensor) -> float | Tensor:
        """A tensor is still on its way from the GPU.

        Not a sum, since a packed batch's mask may number its sequences.
        """
        if mask.is_cpu and mask.is_floating_point():
            return int(mask.gt(0).sum()) or UNKNOWN  # An additive mask has nothing above 0.
        if mask.is_cpu:
            return int(numpy.count_nonzero(mask.numpy()))  # torch's is slower, and wakes its thread pool.
        if mask.is_cuda and not mask.is_floating_point():
            return mask.count_nonzero().to("cpu", non_blocking=True)
        text = f"a {mask.dtype} attention_mask on {mask.device} cannot be read, so tokens are left out."
        self.context.notices.warn_once("mask", text, gap=self.name, every_rank=False)
        return UNKNOWN

    def batch_timed(self, batch: TimedBatch) -> None:
        """The device has passed the batch's last mark, so the copies queued before it have arrived."""
        if self._copies:
            tokens = sum(int(self._copies.popleft()) for _ in range(int(batch.counts.get(_ON_DEVICE, 0))))
            totals = self.context.timer.totals
            if batch.steady or batch.step is None:
                (totals.steady if batch.steady else totals.step).counts[TOKENS] += tokens
