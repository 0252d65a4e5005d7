"""A batch's real tokens and its positions, without waiting for the GPU."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy
from torch import Tensor

from lightning_gpustats._probes.batches import UNKNOWN
from lightning_gpustats._probes.probe import DONE, Context, Probe
from lightning_gpustats._records.job import Work
from lightning_gpustats._timing.timer import WARMUP_STEPS, TimedBatch

TOKENS, MASKED_POSITIONS, _ON_DEVICE = "tokens", "masked positions", "masks on the device"
_PATIENCE = 20  # After this many batches without tokens, and none with, no more are searched.
_MAX_DEPTH, _MAX_PARTS = 2, 8
_LARGE_BYTES = 2**18

_Tokens = float | Tensor
"""A tensor is still on its way from the GPU."""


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
        self._fetched: list[tuple[_Tokens | Callable[[], _Tokens], float]] = []
        """The latest batch's tokens and positions."""
        self._copies: deque[Tensor] = deque()
        self._reads_late = context.job.device.type == "cuda"
        self._agreed = 0
        """How many masks gave the same count before their step and after it."""

    def begin_batch(self, batch: object) -> bool | None:
        self._patience -= 1
        self._fetched = []
        for ids, mask in _texts(batch):
            self._patience = float("inf")
            if not isinstance(mask, Tensor) or ids.is_nested or mask.shape != ids.shape:
                self._fetched.append((ids.numel(), UNKNOWN))
            elif self._reads_late and mask.is_cpu and mask.nbytes >= _LARGE_BYTES and not mask.is_inference():
                early = self._real_tokens(mask) if self._agreed < WARMUP_STEPS else None
                self._fetched.append((partial(self._read_late, mask, mask._version, early), ids.numel()))
            else:
                self._fetched.append((self._real_tokens(mask), ids.numel()))
        return None if self._patience else DONE

    def end_batch(self, work: Work, step: int | None) -> bool | None:
        """Only now is it known that the loop has trained on the batch."""
        counts = self.context.timer.counts
        while self._fetched:
            tokens, positions = self._fetched.pop()
            counts[MASKED_POSITIONS] += positions
            if not work.is_all:
                counts[TOKENS] += UNKNOWN
            elif isinstance(tokens := tokens() if callable(tokens) else tokens, Tensor):
                self._copies.append(tokens)
                counts[_ON_DEVICE] += 1
            else:
                counts[TOKENS] += tokens
        return None if self._patience else DONE

    def _read_late(self, mask: Tensor, version: int, early: _Tokens | None) -> _Tokens:
        """A large mask is slow to read, so that waits until the GPU has the step's work to do meanwhile.

        The step or the loader may have overwritten it. torch does not see numpy's writes, so the first masks
        are read at both times.
        """
        tokens = self._real_tokens(mask)
        if mask._version == version and early in (None, tokens):
            self._agreed += 1
            return tokens
        self._reads_late = False
        if early is None:
            self.context.timer.skip_step()  # Or the run's tokens would be unknown for good.
        return UNKNOWN if early is None else early

    def _real_tokens(self, mask: Tensor) -> _Tokens:
        """Not a sum, since a packed batch's mask may number its sequences."""
        if mask.is_cpu and mask.is_floating_point():
            return int(mask.gt(0).sum()) or UNKNOWN  # An additive mask has nothing above 0.
        if mask.is_cpu:
            return int(numpy.count_nonzero(mask.numpy()))  # torch's is slower, and wakes its thread pool.
        if mask.is_cuda and not mask.is_floating_point():
            return mask.count_nonzero().to("cpu", non_blocking=True)
        text = f"a {mask.dtype} attention_mask on {mask.device} cannot be read, so tokens are left out."
        self.context.notices.warn_once("mask", text, gap=self.name, every_rank=False)
        return UNKNOWN

    def batch_timed(self, batch: TimedBatch) -> bool | None:
        """The device has passed the step's last mark, so the copies queued before it have arrived."""
        if self._copies and batch.step is not None:
            tokens = sum(int(self._copies.popleft()) for _ in range(int(batch.totals.counts[_ON_DEVICE])))
            if batch.steady:
                self.context.timer.totals.steady.counts[TOKENS] += tokens
        return None if self._patience else DONE
