"""How large a batch would fit on the GPU."""

import math

from lightning_gpustats._records.labels import VALIDATION
from lightning_gpustats._records.report import Rank, Summary

USABLE_SHARE = 0.75
"""Of the card, or of torch's cap. The rest is the margin for fragmentation, workspaces and longer samples."""
_MOST_TIMES = 16
"""One batch size says little about one that is far larger."""

SMALLER_BATCH_FACTOR = 4


def batch_that_fits(run: Summary) -> int | None:
    """Returns the present size times a power of two.

    None where that is unknown, or twice the size would not fit.
    """
    size = run.settings.get("batch_size")
    factors = [_room_for_batches(run, rank) for rank in run.ranks]
    times = min(*factors, _MOST_TIMES) if factors else 0.0
    return size * 2 ** int(math.log2(times)) if type(size) is int and times >= 2 else None


def _room_for_batches(run: Summary, rank: Rank) -> float:
    """Returns how much larger a batch could be.

    All that torch held at its peak is taken to grow with the batch, but for what is known not to.
    """
    gpu = run.gpu_of(rank)
    uses = rank.memory_by_use_mib
    peak_mib = rank.allocator_mib.get("torch_peak_mib")
    if not (gpu and gpu.mem_peak_mib and gpu.mem_usable_mib and peak_mib and uses.activations):
        return 0.0
    lasting_mib = (uses.weights or 0.0) + (uses.optimizer or 0.0)
    gradients_mib = uses.gradients or 0.0
    batch_mib = max(uses.activations, peak_mib - lasting_mib - gradients_mib)
    others_mib = max(0.0, gpu.mem_peak_mib - (rank.reserved_peak_mib or 0.0))
    room_mib = USABLE_SHARE * gpu.mem_usable_mib - others_mib
    if rank.gpu_cap_mib:
        room_mib = min(room_mib, USABLE_SHARE * rank.gpu_cap_mib)
    return (room_mib - lasting_mib - gradients_mib) / batch_mib


def small_validation_batch(run: Summary) -> int | None:
    """Returns its size, where training's batches are several times as large as those of every validation."""
    size = run.settings.get("batch_size")
    loaders = [loader for loader in run.rank_zero.loaders if loader.line == VALIDATION]
    sizes = [loader.settings.get("batch_size") for loader in loaders]
    largest = max((each for each in sizes if type(each) is int), default=None)
    if type(size) is int and largest and SMALLER_BATCH_FACTOR * largest <= size:
        return largest
    return None
