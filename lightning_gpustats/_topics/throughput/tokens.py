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
from lightning_gpustats._core.step import StepBatch
from lightning_gpustats._core.totals import TOKENS
from lightning_gpustats._private_api import tensors
from lightning_gpustats._records.throughput import PaddedRows, ThroughputOfRank
from lightning_gpustats._util import safe_inspect
from lightning_gpustats._util.backoff import Milestones

# Names in a step's counts.
MASKED_POSITIONS = "masked positions"
_MASKS_ON_DEVICE = "masks on the device"

_PATIENCE = 20
"""After this many batches without tokens, and none with, no more are searched."""
_LATER_EACH_TIME = 1.15
_FAR_LARGER = 8
_DEEPEST = 2
_MOST_PARTS = 8
_SIGNS_OF_PACKING = ("position_ids", "cu_seq_lens_q", "cu_seqlens", "seq_idx")


class _Text(NamedTuple):
    tokens: float | Tensor
    """A tensor is still on its way from the GPU."""
    positions: float


class TokenCollector(Collector):
    name = "tokens per second"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._rows: list[tuple[int, int]] = []
        """Each look's width, and its longest sample."""
        self._row_looks = Milestones(_LATER_EACH_TIME)
        self._has_larger_input = False
        self._hidden = tensors.hiding_from_torch_function()
        self._has_seen_tokens = False
        self._is_packed: bool | None = None
        """None until a batch has come without a mask."""
        self._batches = 0
        self._texts: list[_Text] = []
        """Of the latest batch."""
        self._arriving: deque[Tensor] = deque()
        self._arriving_rows: deque[tuple[int, int, Tensor]] = deque()
        """Each with how many steps came before its own."""
        self._steps_read = 0
        # A count from the GPU arrives in pinned memory, which is freed through CUDA.
        context.tape.device_clock.cuda_objects.keep(self._texts, self._arriving, self._arriving_rows)

    def _done_if_given_up(self) -> bool | None:
        return DONE if self._batches >= _PATIENCE and not self._has_seen_tokens else None

    def before_batch(self, batch: object) -> bool | None:
        self._batches += 1
        self._texts.clear()
        if self._hidden:
            with self._hidden():
                for ids, holder in _ids_in(batch):
                    if not self._has_seen_tokens:
                        largest = max(contents.elements_by_field(batch), default=0)
                        self._has_larger_input = largest > _FAR_LARGER * Tensor.numel(ids)
                    self._has_seen_tokens = True
                    self._texts.append(self._read(ids, holder))
        return self._done_if_given_up()

    def after_batch(self, size: BatchSize, step: int | None) -> bool | None:
        """Counts the batch's tokens. Only now is it known that the loop has trained on the batch."""
        tape = self.context.tape
        while self._texts:
            tokens, positions = self._texts.pop()
            if not size.is_all:
                tokens = positions = UNKNOWN
            tape.count(MASKED_POSITIONS, positions)
            if isinstance(tokens, Tensor):
                self._arriving.append(tokens)
                tape.count(_MASKS_ON_DEVICE, 1)
            else:
                tape.count(TOKENS, tokens)
        return self._done_if_given_up()

    def on_steps(self, block: StepBatch) -> bool | None:
        """Reads the counts that were copied.

        The device has passed these steps' last marks, so the copies queued before those have arrived.
        """
        self._steps_read += len(block.steps)
        if self._arriving and self._hidden:
            with self._hidden():
                while self._arriving_rows and self._arriving_rows[0][0] < self._steps_read:
                    _, width, longest = self._arriving_rows.popleft()
                    self._rows.append((width, int(longest)))
                for step in block.steps:
                    masks = int(step.counts.get(_MASKS_ON_DEVICE, 0)) if step.counts else 0
                    tokens = sum(int(self._arriving.popleft()) or UNKNOWN for _ in range(masks))
                    if step.counts and masks:
                        step.counts[TOKENS] += tokens
                    if step.is_steady:
                        self.context.ledger.steady.add_count(TOKENS, tokens, step.total_s)
        return self._done_if_given_up()

    def _read(self, ids: Tensor, holder: object) -> _Text:
        positions = Tensor.numel(ids)
        mask = contents.field_of(holder, "attention_mask")
        if mask is None:
            names = [name for name in contents.field_names(holder) if type(name) is str and "mask" in name]
            other = next((name for name in names if contents.field_of(holder, name) is not None), None)
            is_packed = any(contents.field_of(holder, name) is not None for name in _SIGNS_OF_PACKING)
            self._is_packed = is_packed and self._is_packed is not False
            # Only an attention_mask is sure to mark the real tokens, and not the padding or the labels.
            return self._cannot_read(f"a batch's {other}") if other else _Text(positions, UNKNOWN)
        if not _covers(mask, ids):
            return self._cannot_read("an attention_mask that has not one entry for each token")
        if type(mask) is not Tensor:  # To compute with a subclass would call its code.
            return self._cannot_read(f"an attention_mask of type {type(mask).__name__}")
        if mask.is_cuda:
            if self._is_row_look_due(mask):
                longest = mask.count_nonzero(dim=-1).max().to("cpu", non_blocking=True)
                self._arriving_rows.append((self.context.tape.steps, mask.shape[-1], longest))
            return _Text(_count_on_gpu(mask), positions)
        if not (mask.is_cpu and mask.layout == torch.strided):
            return self._cannot_read(f"an attention_mask on {mask.device}")
        tokens = _count_on_host(mask)
        if tokens and self._is_row_look_due(mask):
            self._rows.append((mask.shape[-1], int(mask.count_nonzero(dim=-1).max())))
        return _Text(tokens, positions) if tokens else self._cannot_read("an additive attention_mask")

    def _is_row_look_due(self, mask: Tensor) -> bool:
        return mask.dim() > 1 and mask.numel() > 0 and self._row_looks.is_due(self.context.tape.batches)

    def evidence(self) -> Iterator[ThroughputOfRank]:
        yield ThroughputOfRank(has_packed_batches=bool(self._is_packed))
        if rows := self._rows.copy():
            widths, longest = zip(*rows, strict=True)
            found = PaddedRows(
                max(widths),
                len(set(widths)) == 1,
                max(longest),
                sum(longest) / len(longest),
                self._has_larger_input,
            )
            yield ThroughputOfRank(padded_rows=found)

    def _cannot_read(self, what: str) -> _Text:
        text = f"{what} cannot be read, so tokens are left out."
        self.context.notices.warn_once("mask", text, not_measured=self.name, every_rank=False)
        return _Text(UNKNOWN, UNKNOWN)


def _ids_in(item: Any, depth: int = 0) -> Iterator[tuple[Tensor, object]]:
    """Yields each `input_ids`, with what holds it. A batch may be (inputs, labels), or of several loaders."""
    if safe_inspect.is_a(item, Tensor):
        return
    ids = contents.field_of(item, "input_ids")
    if safe_inspect.is_a(ids, Tensor):
        yield ids, item
    elif depth < _DEEPEST and (safe_inspect.entries(item) is not None or contents.length_of(item)):
        for part in contents.parts_of(item)[:_MOST_PARTS]:
            yield from _ids_in(part, depth + 1)


def _covers(mask: object, ids: Tensor) -> bool:
    """Tells whether the mask has one entry for each position.

    It may have dimensions of size 1, to broadcast.
    """
    if not safe_inspect.is_a(mask, Tensor) or safe_inspect.stored(ids, "is_nested"):
        return False
    of_mask, of_ids = ([size for size in contents.shape_of(each) or () if size != 1] for each in (mask, ids))
    return of_mask == of_ids


# An additive mask has 0 for a real token, and a negative number for padding. These two count it as 0.
# They take no sum, since a packed batch's mask may number its sequences.


def _count_on_gpu(mask: Tensor) -> Tensor:
    tokens = mask.count_nonzero()
    if mask.dtype != torch.bool and mask.numel():
        tokens = tokens * (mask.min() >= 0)
    return tokens.to("cpu", non_blocking=True)


def _count_on_host(mask: Tensor) -> int:
    if mask.is_floating_point():
        return 0 if mask.lt(0).any() else int(mask.count_nonzero())
    # torch's own count is slower, and wakes its thread pool. `mask.numpy()` would forbid a later `resize_`.
    numbers = numpy.from_dlpack(mask.view(torch.uint8) if mask.dtype == torch.bool else mask)
    tokens = int(numpy.count_nonzero(numbers))
    # Padding lies at one end of a row, so to read the ends spares a second pass over the mask.
    is_additive = tokens and numbers.ndim and min(numbers[..., 0].min(), numbers[..., -1].min()) < 0
    return 0 if is_additive else tokens
