"""How many samples a batch holds: the right number, or none."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from lightning_gpustats._core import batch_contents as contents
from lightning_gpustats._core.job import Loop
from lightning_gpustats._core.loader_info import NO_LOADER, LoaderInfo
from lightning_gpustats._private_api import tensors
from lightning_gpustats._util import passive

UNKNOWN = math.nan
"""A count that could not be taken. It spreads to every sum that holds it."""

_MOST_SIZED_PARTS = 6
_MOST_FIELDS = 6


class BatchSize(NamedTuple):
    """All that is kept of a batch. The batch itself is the loop's to free."""

    samples: float = UNKNOWN
    elements: tuple[int, ...] = ()
    """The element counts of the batch's first few parts, with 0 for a part that is not a tensor."""
    is_all: bool = True
    """False where the step took other batches too, which were not seen."""

    def as_part(self) -> "BatchSize":
        """For a batch that is not all that its step took."""
        return BatchSize(UNKNOWN, self.elements, is_all=False)


class BatchMeter:
    """Measures a batch while the loop has it at hand, so that nobody need keep it."""

    def __init__(self) -> None:
        self._hidden = tensors.hiding_from_torch_function()
        self._counters: list[_SampleCounter] = []
        self._glance: object = None
        self._size = BatchSize()

    def follow(self, loop: Loop) -> None:
        """Call it first, and whenever the loaders may have been made anew."""
        loaders = loop.loaders() or [NO_LOADER]
        if loaders != [counter.loader for counter in self._counters]:
            self._counters = [_SampleCounter(loader) for loader in loaders]
            self._glance = None

    def measure(self, batch: Any, loader: int | None) -> BatchSize:
        """`loader` is an index into `Loop.loaders`. None: the batch holds a part from each."""
        if self._hidden is None:
            return self._size
        with self._hidden():
            is_tensor = issubclass(type(batch), Tensor)
            parts = [batch] if is_tensor else contents.parts_of(batch)
            elements = [Tensor.numel(part) if issubclass(type(part), Tensor) else 0 for part in parts]
            # Walking a batch is slow, so one that looks like the last at a glance is not walked.
            glance = None
            is_combined = loader is None and len(self._counters) > 1
            if parts and type(parts[0]) is Tensor and not (is_combined or parts[0].is_nested):
                glance = (loader, parts[0].shape, elements, is_tensor or contents.length_of(batch))
            if glance is None or glance != self._glance:
                self._size = BatchSize(self._count(batch, loader), tuple(elements[:_MOST_SIZED_PARTS]))
                self._glance = glance
        return self._size

    def _count(self, batch: object, loader: int | None) -> float:
        counters = self._counters
        if loader is not None or len(counters) == 1:
            index = loader or 0
            return counters[index].count(batch) if index < len(counters) else UNKNOWN
        parts = contents.parts_of(batch)
        if len(parts) != len(counters):  # The loaders are nested.
            return UNKNOWN
        pairs = zip(counters, parts, strict=True)
        return sum(counter.count(part) for counter, part in pairs if part is not None)


class _SampleCounter:
    """Counts the samples in one loader's batches."""

    def __init__(self, loader: LoaderInfo) -> None:
        self.loader = loader
        self._shown_at: int | None = None
        """The index, among a batch's sizes, of the one that last equalled the loader's batch_size."""

    def count(self, batch: Any) -> float:
        graphs = passive.stored(batch, "num_graphs")
        if type(graphs) is int:  # torch_geometric's rows are nodes.
            return graphs
        extents = list(contents.extents_in(batch))
        if self.loader.stacks_samples:
            return next((extent.shape[0] for extent in extents if not extent.is_list), UNKNOWN)
        declared = self.loader.declared_size
        inner_sizes = [extent.shape[0] for extent in extents]
        # The outermost list holds fields, or else samples.
        sizes = [*inner_sizes, contents.length_of(batch)]
        if declared in sizes:
            self._shown_at = inner_sizes.index(declared) if declared in inner_sizes else -1
            return declared or UNKNOWN
        if declared and self._shown_at is not None:  # An epoch's short last batch.
            size = sizes[self._shown_at] if self._shown_at < len(sizes) else 0
            return size if 0 < size < declared else UNKNOWN
        if len(set(inner_sizes)) != 1 or inner_sizes[0] >= (declared or math.inf):
            return UNKNOWN
        return inner_sizes[0] if self._is_borne_out(batch, extents) else UNKNOWN

    def _is_borne_out(self, batch: Any, extents: list[contents.Extent]) -> bool:
        """Whether the first dimension, which all of the batch's arrays share, counts its samples."""
        if contents.is_strings(batch):
            return True
        if contents.length_of(batch) > _MOST_FIELDS or extents[0].shape[0] == 1:
            return False  # A list of samples, or samples packed into one row.
        # A 1-D tensor of labels confirms the size. Without one, the first dimension may be time.
        dimensions = {len(extent.shape) for extent in extents}
        has_labels = 1 in dimensions and len(dimensions) > 1
        return has_labels or not (self.loader.collates or self.loader.declared_size)
