"""A batch's real tokens and its positions, without waiting for the GPU."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from lightning_gpustats._base import passive
from lightning_gpustats._probes import batch_contents as contents
from lightning_gpustats._probes.batches import UNKNOWN
from lightning_gpustats._probes.probe import DONE, Context, Probe
from lightning_gpustats._records.job import Work
from lightning_gpustats._timing.timer import TimedBatch

TOKENS, MASKED_POSITIONS, _ON_DEVICE = "tokens", "masked positions", "masks on the device"
_PATIENCE = 20  # After this many batches without tokens, and none with, no more are searched.
_MAX_DEPTH, _MAX_PARTS = 2, 8

_Tokens = float | Tensor
"""A tensor is still on its way from the GPU."""


def _texts(item: Any, depth: int = 0) -> Iterator[tuple[Tensor, Any]]:
    """Each `input_ids` with its `attention_mask`. A batch may be (inputs, labels), or of several loaders."""
    entries = passive.entries(item)
    if entries is None:
        ids = passive.stored(item, "input_ids")
        mask = passive.stored(item, "attention_mask")
    else:
        ids = dict.get(entries, "input_ids")
        mask = dict.get(entries, "attention_mask")
    if passive.is_a(ids, Tensor):
        yield ids, mask
    elif depth < _MAX_DEPTH and (entries is not None or contents.length_of(item)):
        for part in contents.parts_of(item)[:_MAX_PARTS]:
            yield from _texts(part, depth + 1)


def _covers(mask: object, ids: Tensor) -> bool:
    """Whether the mask has one entry for each position."""
    if not passive.is_a(mask, Tensor) or passive.stored(ids, "is_nested"):
        return False
    return contents.shape_of(mask) == contents.shape_of(ids)


def _count_on_host(mask: Tensor) -> float:
    """Not a sum, since a packed batch's mask may number its sequences."""
    if mask.is_floating_point():
        return int(mask.gt(0).sum()) or UNKNOWN  # An additive mask has nothing above 0.
    # torch's own count is slower, and wakes its thread pool. `mask.numpy()` would forbid a later `resize_`.
    numbers = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
    return int(numpy.count_nonzero(numpy.from_dlpack(numbers)))


class TokenProbe(Probe):
    name = "tokens per second"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._patience: float = _PATIENCE
        self._fetched: list[tuple[_Tokens, float]] = []
        """The latest batch's tokens and positions."""
        self._copies: deque[Tensor] = deque()
        # A count from the GPU arrives in pinned memory, which is freed through CUDA.
        context.timer.marks.custody.keep(self._fetched, self._copies)

    def begin_batch(self, batch: object) -> bool | None:
        self._patience -= 1
        self._fetched.clear()
        with contents.hidden_from_torch_function():
            for ids, mask in _texts(batch):
                self._patience = math.inf
                if _covers(mask, ids):
                    self._fetched.append((self._real_tokens(mask), Tensor.numel(ids)))
                else:
                    self._fetched.append((Tensor.numel(ids), UNKNOWN))
        return None if self._patience else DONE

    def end_batch(self, work: Work, step: int | None) -> bool | None:
        """Only now is it known that the loop has trained on the batch."""
        counts = self.context.timer.counts
        while self._fetched:
            tokens, positions = self._fetched.pop()
            counts[MASKED_POSITIONS] += positions
            if not work.is_all:
                counts[TOKENS] += UNKNOWN
            elif isinstance(tokens, Tensor):
                self._copies.append(tokens)
                counts[_ON_DEVICE] += 1
            else:
                counts[TOKENS] += tokens
        return None if self._patience else DONE

    def _real_tokens(self, mask: Tensor) -> _Tokens:
        if type(mask) is not Tensor:  # To compute with a subclass would call its code.
            return self._cannot_read(f"an attention_mask of type {type(mask).__name__}")
        if mask.is_cpu and mask.layout == torch.strided:
            return _count_on_host(mask)
        if mask.is_cuda and not mask.is_floating_point():
            return mask.count_nonzero().to("cpu", non_blocking=True)
        return self._cannot_read(f"a {mask.dtype} attention_mask on {mask.device}")

    def _cannot_read(self, what: str) -> float:
        text = f"{what} cannot be read, so tokens are left out."
        self.context.notices.warn_once("mask", text, gap=self.name, every_rank=False)
        return UNKNOWN

    def batch_timed(self, batch: TimedBatch) -> bool | None:
        """The device has passed the step's last mark, so the copies queued before it have arrived."""
        if self._copies and batch.step is not None:
            with contents.hidden_from_torch_function():
                tokens = sum(int(self._copies.popleft()) for _ in range(int(batch.totals.counts[_ON_DEVICE])))
            if batch.steady:
                self.context.timer.totals.steady.counts[TOKENS] += tokens
        return None if self._patience else DONE
