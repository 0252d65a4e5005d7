"""How many samples a batch holds: the right number, or none."""

import dataclasses
import math
from collections import UserDict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from lightning_gpustats._base.signals import ignoring
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.job import Work

SAMPLES, BATCHES = "samples", "batches"
ELEMENTS = tuple(f"elements {place}" for place in range(6))
"""Of each tensor directly in a batch. Any one of them may be what sets a step's cost."""
UNKNOWN = math.nan  # It spreads to every sum that holds it.
_MAX_DEPTH, _MAX_PARTS, _MAX_FIELDS = 4, 16, 6


def declared_size(loader: Any) -> int | None:
    size = getattr(loader, "batch_size", None)
    size = size or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


class BatchProbe(Probe):
    name = "samples per second"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counters: list[_Counter] = []
        self._glance: object = None
        self._samples = UNKNOWN

    def end_batch(self, work: Work, step: int | None) -> None:
        timer = self.context.timer
        if timer.steady_since is None:  # The loaders may have been reloaded.
            loaders = self.context.job.loop.loaders() or [None]
            if list(map(id, loaders)) != [id(counter.loader) for counter in self._counters]:
                self._counters, self._glance = [_Counter(loader) for loader in loaders], None
        batch = work.batch
        parts = batch if type(batch) is list else [batch]
        if not (type(batch) is list or isinstance(batch, Tensor)):
            may_be_lazy = not isinstance(batch, (dict, UserDict)) and isinstance(batch, Mapping)
            with ignoring(LookupError, TypeError):
                parts = list(islice(_parts(batch), 1 if may_be_lazy else len(ELEMENTS)))
        first = parts[0] if parts else None
        # Walking a batch is slow, so one that looks like the last at a glance is not walked.
        glance = None
        if isinstance(first, Tensor) and not first.is_nested:
            glance = (work.loader, first.shape, len(batch) if isinstance(batch, (list, tuple)) else 0)
        if glance is None or glance != self._glance or (work.loader is None and len(self._counters) > 1):
            self._glance, self._samples = glance, UNKNOWN
            with ignoring(LookupError, RuntimeError, TypeError, ValueError):  # The user's own types.
                self._samples = self._count(work)
        counts = timer.counts
        counts[SAMPLES] += self._samples if work.is_all else UNKNOWN
        for key, part in zip(ELEMENTS, parts, strict=False):
            if isinstance(part, Tensor):
                counts[key] += part.numel()
        counts[BATCHES] += 1

    def _count(self, work: Work) -> float:
        if work.loader is not None or len(self._counters) == 1:
            return self._counters[work.loader or 0].count(work.batch)
        parts = zip(self._counters, _parts(work.batch), strict=True)
        return sum(counter.count(part) for counter, part in parts if part is not None)


class _Counter:
    """Of one loader's batches."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._declared = declared_size(loader)
        self._collates = getattr(loader, "batch_sampler", None) is not None
        self._stacks_samples = self._collates and getattr(loader, "collate_fn", None) is default_collate
        self._shown_at: int | None = None

    def count(self, batch: Any) -> float:
        if isinstance(graphs := getattr(batch, "num_graphs", None), int):  # torch_geometric's rows are nodes.
            return graphs
        shapes = list(shapes_in(batch, 0))
        if self._stacks_samples:
            return next((shape[0] for shape, is_list in shapes if not is_list), UNKNOWN)
        # The outermost list holds fields, or else samples.
        outer = len(batch) if isinstance(batch, list | tuple) else 0
        sizes = [*(shape[0] for shape, _ in shapes), outer]
        if self._declared in sizes:
            self._shown_at = -1 if self._declared not in sizes[:-1] else sizes.index(self._declared)
            return self._declared or UNKNOWN
        if self._declared and self._shown_at is not None:  # An epoch's short last batch.
            return size if 0 < (size := sizes[self._shown_at]) < self._declared else UNKNOWN
        if len(set(sizes[:-1])) != 1 or sizes[0] >= (self._declared or math.inf):
            return UNKNOWN
        if outer and isinstance(batch[0], str):
            return sizes[0]
        if outer > _MAX_FIELDS or sizes[0] == 1:  # A list of samples, or samples packed into one row.
            return UNKNOWN
        # Labels beside inputs bear the size out. Alike tensors may be samples, or have time first.
        ranks = {len(shape) for shape, _ in shapes}
        is_borne_out = 1 in ranks and len(ranks) > 1
        return sizes[0] if is_borne_out or not (self._collates or self._declared) else UNKNOWN


def shapes_in(item: Any, depth: int) -> Iterator[tuple[tuple[int, ...], bool]]:
    """Of each array, and of each list that may hold an entry for every sample, with whether it is a list."""
    if isinstance(shape := getattr(item, "shape", None), tuple):
        yield from [(shape, False)] if shape else ()
    elif isinstance(item, list | tuple) and item and isinstance(item[0], str):
        yield (len(item),), False
    elif depth < _MAX_DEPTH:
        if isinstance(item, list | tuple) and item and depth:
            yield (len(item),), True
        for part in islice(_parts(item), _MAX_PARTS):
            yield from shapes_in(part, depth + 1)


def _parts(item: Any) -> Iterator[Any]:
    if isinstance(item, (list, tuple)):
        return iter(item)
    if isinstance(item, Mapping):
        return iter(item.values())
    fields = dataclasses.fields(item) if dataclasses.is_dataclass(item) else ()
    return (getattr(item, field.name, None) for field in fields)
