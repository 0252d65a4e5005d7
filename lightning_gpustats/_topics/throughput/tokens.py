"""A batch's real tokens and its positions, without waiting for the GPU."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from lightning_gpustats._core import batch_contents as contents
from lightning_gpustats._core.batch_size import UNKNOWN, BatchSize
from lightning_gpustats._core.collector import DONE, Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.step import Block
from lightning_gpustats._private_api import tensors
from lightning_gpustats._util import passive

# Names in a step's counts.
TOKENS = "tokens"
MASKED_POSITIONS = "masked positions"
_MASKS_ON_DEVICE = "masks on the device"

_PATIENCE = 20
"""After this many batches without tokens, and none with, no more are searched."""
_DEEPEST = 2
_MOST_PARTS = 8


class _Text(NamedTuple):
    tokens: float | Tensor
    """A tensor is still on its way from the GPU."""
    positions: float


class TokenCollector(Collector):
    name = "tokens per second"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._hidden = tensors.hiding_from_torch_function()
        self._has_seen_tokens = False
        self._batches = 0
        self._texts: list[_Text] = []
        """Of the latest batch."""
        self._arriving: deque[Tensor] = deque()
        # A count from the GPU arrives in pinned memory, which is freed through CUDA.
        context.tape.device_clock.custody.keep(self._texts, self._arriving)

    def _done_if_given_up(self) -> bool | None:
        return DONE if self._batches >= _PATIENCE and not self._has_seen_tokens else None

    def before_batch(self, batch: object) -> bool | None:
        self._batches += 1
        self._texts.clear()
        if self._hidden:
            with self._hidden():
                for ids, mask in _ids_and_masks(batch):
                    self._has_seen_tokens = True
                    if _covers(mask, ids):
                        self._texts.append(_Text(self._real_tokens(mask), Tensor.numel(ids)))
                    else:
                        self._texts.append(_Text(Tensor.numel(ids), UNKNOWN))
        return self._done_if_given_up()

    def after_batch(self, size: BatchSize, step: int | None) -> bool | None:
        """Only now is it known that the loop has trained on the batch."""
        tape = self.context.tape
        while self._texts:
            tokens, positions = self._texts.pop()
            tape.count(MASKED_POSITIONS, positions)
            if not size.is_all:
                tape.count(TOKENS, UNKNOWN)
            elif isinstance(tokens, Tensor):
                self._arriving.append(tokens)
                tape.count(_MASKS_ON_DEVICE, 1)
            else:
                tape.count(TOKENS, tokens)
        return self._done_if_given_up()

    def on_steps(self, block: Block) -> bool | None:
        """The device has passed these steps' last marks, so the copies queued before those have arrived."""
        if self._arriving and self._hidden:
            with self._hidden():
                for step in block.steps:
                    masks = int(step.counts.get(_MASKS_ON_DEVICE, 0)) if step.counts else 0
                    tokens = sum(int(self._arriving.popleft()) for _ in range(masks))
                    if step.is_steady:
                        self.context.ledger.steady.counts[TOKENS] += tokens
        return self._done_if_given_up()

    def _real_tokens(self, mask: Tensor) -> float | Tensor:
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


def _ids_and_masks(item: Any, depth: int = 0) -> Iterator[tuple[Tensor, Any]]:
    """Each `input_ids` with its `attention_mask`. A batch may be (inputs, labels), or of several loaders."""
    if passive.is_a(item, Tensor):
        return
    entries = passive.entries(item)
    if entries is None:
        ids = passive.stored(item, "input_ids")
        mask = passive.stored(item, "attention_mask")
    else:
        ids = dict.get(entries, "input_ids")
        mask = dict.get(entries, "attention_mask")
    if passive.is_a(ids, Tensor):
        yield ids, mask
    elif depth < _DEEPEST and (entries is not None or contents.length_of(item)):
        for part in contents.parts_of(item)[:_MOST_PARTS]:
            yield from _ids_and_masks(part, depth + 1)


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
