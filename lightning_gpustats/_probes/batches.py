"""How many samples a batch holds: the right number, or none."""

import math
from typing import Any

from torch import Tensor

from lightning_gpustats._base import passive
from lightning_gpustats._probes import batch_contents as contents
from lightning_gpustats._probes.loader_info import NO_LOADER
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.job import BatchSize, LoaderInfo, Work

SAMPLES, BATCHES = "samples", "batches"
ELEMENTS = tuple(f"elements {place}" for place in range(6))
"""Of each tensor directly in a batch. Any one of them may be what sets a step's cost."""
UNKNOWN = math.nan  # It spreads to every sum that holds it.
_MAX_FIELDS = 6


class BatchProbe(Probe):
    """Adds the batches that the loop has trained on to their step."""

    name = "samples per second"

    def end_batch(self, work: Work, step: int | None) -> None:
        counts = self.context.timer.counts
        counts[SAMPLES] += work.size.samples if work.is_all else UNKNOWN
        counts[BATCHES] += 1
        for key, elements in zip(ELEMENTS, work.size.elements, strict=False):
            if elements is not None:
                counts[key] += elements


class BatchMeter:
    """Measures a batch while the loop has it at hand, so that nobody need keep it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._counters: list[_Counter] = []
        self._glance: object = None
        self._samples = UNKNOWN

    def measure(self, batch: Any, loader: int | None) -> BatchSize:
        """`loader` is an index into `Loop.loaders`. None: the batch holds a part from each."""
        if self._context.timer.steady_since is None or not self._counters:
            self._follow_loaders()
        with contents.hidden_from_torch_function():
            parts = [batch] if passive.is_a(batch, Tensor) else contents.parts_of(batch)
            # Walking a batch is slow, so one that looks like the last at a glance is not walked.
            glance = None
            is_combined = loader is None and len(self._counters) > 1
            if parts and type(parts[0]) is Tensor and not (parts[0].is_nested or is_combined):
                glance = (loader, parts[0].shape, contents.length_of(batch))
            if glance is None or glance != self._glance:
                self._samples = self._count(batch, loader)
                self._glance = glance
            elements = [Tensor.numel(part) if issubclass(type(part), Tensor) else None for part in parts]
        return BatchSize(self._samples, elements)

    def _follow_loaders(self) -> None:
        """They may have been made anew."""
        loaders = self._context.job.loop.loaders() or [NO_LOADER]
        if loaders != [counter.loader for counter in self._counters]:
            self._counters = [_Counter(loader) for loader in loaders]
            self._glance = None

    def _count(self, batch: object, loader: int | None) -> float:
        if loader is not None or len(self._counters) == 1:
            is_known = (loader or 0) < len(self._counters)
            return self._counters[loader or 0].count(batch) if is_known else UNKNOWN
        parts = contents.parts_of(batch)
        if len(parts) != len(self._counters):  # The loaders are nested.
            return UNKNOWN
        pairs = zip(self._counters, parts, strict=True)
        return sum(counter.count(part) for counter, part in pairs if part is not None)


class _Counter:
    """Counts the samples in one loader's batches."""

    def __init__(self, loader: LoaderInfo) -> None:
        self.loader = loader
        self._shown_at: int | None = None
        """Which of a batch's sizes was last seen to be the declared one."""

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
        if contents.length_of(batch) > _MAX_FIELDS or extents[0].shape[0] == 1:
            return False  # A list of samples, or samples packed into one row.
        # Labels beside inputs bear the size out. Alike tensors may be samples, or have time first.
        ranks = {len(extent.shape) for extent in extents}
        has_labels = 1 in ranks and len(ranks) > 1
        return has_labels or not (self.loader.collates or self.loader.declared_size)
