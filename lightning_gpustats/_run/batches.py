"""How many samples a batch holds."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor

from lightning_gpustats._lightning import trainer as lightning

UNKNOWN = math.nan
_MAX_DEPTH, _MAX_PARTS = 4, 16


def declared_size(loader: Any) -> int | None:
    size = getattr(loader, "batch_size", None) or getattr(
        getattr(loader, "batch_sampler", None), "batch_size", None
    )
    return size if isinstance(size, int) else None


class SampleCounter:
    def __init__(self, trainer: lightning.Trainer) -> None:
        self._trainer = trainer
        self._fetched = 0
        self._glance: tuple[int, tuple[int, ...]] = (0, ())
        self._last_size = UNKNOWN
        self.look_at_loaders()

    def look_at_loaders(self) -> None:
        """Call it again when they may have been reloaded."""
        self._declared = [declared_size(loader) for loader in lightning.loaders(self._trainer)] or [None]
        self._combined = len(self._declared) > 1 and self._trainer.state.fn == "fit"
        self._fetches_itself = lightning.step_fetches_itself(self._trainer)

    def count(self, batch: object, loader_index: int) -> float:
        """NaN where the batch does not tell."""
        try:
            # Walking a batch is slow, so one whose first tensor is shaped like the last one's is not walked.
            glance = loader_index, _first_shape(batch)
            if glance != self._glance or not glance[1] or self._combined or self._fetches_itself:
                self._last_size, self._glance = self._walk(batch, loader_index), glance
            return self._last_size
        except (LookupError, RuntimeError, TypeError, ValueError):  # Nested tensors, or the user's own types.
            return UNKNOWN

    def _walk(self, batch: object, loader_index: int) -> float:
        if self._fetches_itself:  # We see only the last batch that the step took.
            before, self._fetched = self._fetched, lightning.batches_fetched(self._trainer)
            if self._fetched not in (1, before + 1):
                return UNKNOWN
        if not self._combined:
            declared = self._declared[loader_index]
            return _size(batch, declared, follows_full_batch=self._last_size == declared)
        parts = list(_parts(batch))
        if len(parts) != len(self._declared):
            return UNKNOWN
        return sum(
            _size(part, size) for part, size in zip(parts, self._declared, strict=True) if part is not None
        )


def _first_shape(batch: Any) -> tuple[int, ...]:
    first = batch if isinstance(batch, Tensor) else next(_parts(batch), None)
    return first.shape if isinstance(first, Tensor) else ()


def _size(batch: object, declared: int | None, *, follows_full_batch: bool = True) -> float:
    """The loader's batch_size if the batch shows it anywhere; else the one size that all its parts share."""
    sizes = set(_sizes(batch, 0))
    if declared and declared in sizes:
        return declared
    if _first_shape(batch)[1:2] == (declared,) and not follows_full_batch:  # Perhaps time comes first.
        return UNKNOWN
    if len(sizes) == 1 and (declared is None or min(sizes) < declared):
        return sizes.pop()
    return UNKNOWN


def _sizes(item: Any, depth: int) -> Iterator[int]:
    if isinstance(graphs := getattr(item, "num_graphs", None), int):  # torch_geometric's rows are nodes.
        yield graphs
    elif isinstance(shape := getattr(item, "shape", None), tuple):
        yield from shape[:1]
    elif depth < _MAX_DEPTH:
        # The outermost list holds fields. One inside it may hold an entry for each sample, as in detection.
        if isinstance(item, list | tuple) and item and (depth or isinstance(item[0], str)):
            yield len(item)
        for part in islice(_parts(item), _MAX_PARTS):
            yield from _sizes(part, depth + 1)


def _parts(item: Any) -> Iterator[Any]:
    if isinstance(item, (list, tuple)):
        return iter(item)
    if isinstance(item, Mapping):
        return iter(item.values())
    fields = dataclasses.fields(item) if dataclasses.is_dataclass(item) else ()
    return (getattr(item, field.name, None) for field in fields)
