"""Memory over a run of any length, in a few evenly spaced points, and whether it ran out."""

from collections.abc import Mapping

import torch

from lightning_gpustats._base.clock import Deadline
from lightning_gpustats._probes import cuda, host
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.job import Work
from lightning_gpustats._records.summary import Trend
from lightning_gpustats._timing.timer import WARMUP_STEPS

_MAX_POINTS = 48


def _exhausted(error: BaseException | None) -> str | None:
    """Whose memory ran out, "gpu" or "host", where the error is for want of it."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in text:
        return "host"
    signs = ("CUDA out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return "gpu" if isinstance(error, torch.cuda.OutOfMemoryError) or any(s in text for s in signs) else None


class MemoryProbe(Probe):
    """When it is full it drops every other point, and from then on takes one half as often."""

    name = "the growth of memory"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._every, self._due_at = 1, WARMUP_STEPS
        self._points: list[tuple[float | None, float]] = []
        self._at_end: dict[str, object] = {}

    def end_batch(self, work: Work, step: int | None) -> None:
        if step is None or self.context.timer.steps < self._due_at or not self.context.options.report:
            return
        resident, mapped = host.resident_mib()  # A memory-mapped data set grows the latter, and is no leak.
        self._points.append((cuda.allocator_mib(self.context).get("torch_allocated_mib"), resident - mapped))
        if len(self._points) > _MAX_POINTS:
            self._points, self._every = self._points[::2], 2 * self._every
        self._due_at += self._every

    def report(self) -> Mapping[str, object]:
        points = self._points[:]
        return {
            "gpu_memory": Trend(self._every, tuple(round(gpu, 1) for gpu, _ in points if gpu is not None)),
            "host_memory": Trend(self._every, tuple(round(mib, 1) for _, mib in points)),
            **self._at_end,
        }

    def close(self, deadline: Deadline, error: BaseException | None) -> None:
        self._at_end = {"out_of_memory": _exhausted(error), "allocator_mib": cuda.allocator_mib(self.context)}
