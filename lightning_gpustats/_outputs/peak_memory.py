"""The most memory that a run was seen to use, in MiB."""

from lightning_gpustats._records.report import Summary
from lightning_gpustats._records.resources import HOST_MEMORY


def on_gpu(run: Summary) -> float | None:
    """Returns the fullest card's peak, or torch's own where no card was read."""
    peaks = [gpu.mem_peak_mib for gpu in run.gpus if gpu.mem_peak_mib]
    return max(peaks, default=None) or run.rank_zero.allocator_mib.get("torch_peak_mib") or None


def on_host(run: Summary) -> float | None:
    """Returns the highest reading of rank zero's process."""
    readings = [*(point.host_mib for point in run.timeline), *run.rank_zero.host_memory.mib]
    if by_the_clock := run.rank_zero.resources.get(HOST_MEMORY):
        readings.append(by_the_clock.peak)
    return max(filter(None, readings), default=None)
