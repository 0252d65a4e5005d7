"""How many samples a batch holds: the right number, or none."""

import math
from itertools import repeat
from operator import attrgetter, is_
from typing import Any, NamedTuple

from torch import Tensor

from lightning_gpustats._core import batch_contents as contents
from lightning_gpustats._core.job import Loop
from lightning_gpustats._core.loader_info import NO_LOADER, LoaderInfo
from lightning_gpustats._private_api import tensors

UNKNOWN = math.nan
"""A count that could not be taken. It spreads to every sum that holds it."""

_MOST_SIZED_PARTS = 8
_IS_NESTED = attrgetter("is_nested")
_SIZES_THAT_A_BATCH_TELLS = ("num_graphs", "batch_size")

_Place = tuple[int, int]
"""One dimension of one of a batch's arrays or lists."""


class BatchSize(NamedTuple):
    """All that is kept of a batch. The batch itself is the loop's to free."""

    samples: float = UNKNOWN
    elements: tuple[int, ...] = ()
    """How much each of the batch's first few fields holds. These tell that a step had more work."""
    is_all: bool = True
    """False where the step took other batches too, which were not seen."""

    def as_part(self) -> "BatchSize":
        """Returns its form for a batch that is not all that its step took."""
        return BatchSize(UNKNOWN, self.elements, is_all=False)


class BatchMeter:
    """Measures a batch while the loop has it at hand, so that nobody need keep it."""

    def __init__(self) -> None:
        self._hidden = tensors.hiding_from_torch_function()
        self._counters: list[_SampleCounter] = []
        self._glance: object = None
        self._size = BatchSize()

    def follow(self, loop: Loop) -> None:
        """Takes up the loop's present loaders.

        Call it first, and whenever the loaders may have been made anew.
        """
        loaders = loop.loaders() or [NO_LOADER]
        if loaders != [counter.loader for counter in self._counters]:
            self._counters = [_SampleCounter(loader) for loader in loaders]
            self._glance = None

    def measure(self, batch: Any, loader: int | None) -> BatchSize:
        """Returns the batch's size.

        `loader` is an index into `Loop.loaders`. None: the batch holds a part from each.
        """
        if self._hidden is None:
            return self._size
        with self._hidden():
            # Walking a batch is slow, so one that looks like the last at a glance is not walked.
            kind = type(batch)
            parts = batch.values() if kind is dict else batch if kind is list or kind is tuple else (batch,)
            is_combined = loader is None and len(self._counters) > 1
            glance = None
            if not is_combined and 0 < len(parts) <= _MOST_SIZED_PARTS:
                are_plain_tensors = all(map(is_, map(type, parts), repeat(Tensor)))
                if are_plain_tensors and not any(map(_IS_NESTED, parts)):
                    glance = (loader, kind, list(map(Tensor.size, parts)))
            if glance is None or glance != self._glance:
                fields = contents.elements_by_field(batch)
                self._size = BatchSize(self._count(batch, loader), tuple(fields[:_MOST_SIZED_PARTS]))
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
    """Counts the samples in one loader's batches, where the loader or the batch tells.

    A first dimension alone tells nothing: it may be time, channels, or the nodes of several graphs.
    """

    def __init__(self, loader: LoaderInfo) -> None:
        self.loader = loader
        self._places: set[_Place] = set()
        """Those that have equalled the loader's batch_size in every full batch."""

    def count(self, batch: Any) -> float:
        for name in _SIZES_THAT_A_BATCH_TELLS:
            told = contents.field_of(batch, name)
            if type(told) is int:
                return told
        extents = list(contents.extents_in(batch))
        if self.loader.stacks_samples:
            return next((extent.shape[0] for extent in extents if not extent.is_list), UNKNOWN)
        if not self.loader.declared_size:
            return UNKNOWN
        sizes = {(-1, 0): contents.length_of(batch)}  # The outermost list holds fields, or else samples.
        for index, extent in enumerate(extents):
            for dimension, size in enumerate(extent.shape[:2]):
                sizes[index, dimension] = size
        return self._confirm(self.loader.declared_size, sizes)

    def _confirm(self, declared: int, sizes: dict[_Place, int]) -> float:
        """Checks the declared size against the batch.

        The declared size must show in the batch, since an epoch's last batch may be short.
        """
        places = self._places or _places_of(declared, sizes)
        if not sizes.keys() & places:  # It has another form, as when a collate_fn gives None.
            return UNKNOWN
        # A size that is larger than a batch can be was equal only by chance.
        self._places = {place for place in places if sizes.get(place, 0) <= declared}
        # A second dimension may count features, even in a short batch. So it can only dispute a first one.
        if all(dimension == 1 for _, dimension in self._places):
            return UNKNOWN
        shown = {sizes[place] for place in self._places if place in sizes}
        return shown.pop() if len(shown) == 1 else UNKNOWN


def _places_of(declared: int, sizes: dict[_Place, int]) -> set[_Place]:
    """Returns where a batch shows the declared size, but for a second dimension after a shorter first."""
    return {
        (index, dimension)
        for (index, dimension), size in sizes.items()
        if size == declared and (dimension == 0 or sizes[index, 0] >= declared)
    }
