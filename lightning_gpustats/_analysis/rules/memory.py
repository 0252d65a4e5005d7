"""Rules about memory."""

from itertools import pairwise

from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._records.summary import Summary, Trend

MIN_TREND_STEPS = 48
GROWTH_MIB = {"gpu": 64.0, "host": 256.0}
# Steady: the lowest value of each quarter of the span lies above the last by this share of the whole rise.
RISE_PER_QUARTER = 0.15
FRAGMENTED_SHARE, OTHERS_SHARE = 0.2, 0.2


def _climb(trend: Trend, least_mib: float) -> tuple[float, ...] | None:
    """The points of a steady climb: over the whole run, or for a leak that began late, its end."""
    for share in (1, 2, 3):
        size = len(trend.mib) // share // 4
        if size < 2 or 4 * size * trend.every_n_steps < MIN_TREND_STEPS:
            break
        points = trend.mib[-4 * size :]
        # Lows are compared, so that neither batches of varying size nor one jump look like a leak.
        lows = [min(points[start : start + size]) for start in range(0, 4 * size, size)]
        rise = lows[-1] - lows[0]
        if rise >= 0.75 * least_mib and all(b - a >= RISE_PER_QUARTER * rise for a, b in pairwise(lows)):
            return points
    return None


def memory_growth(run: Summary) -> Diagnosis | None:
    if run.stage != "fit":  # predict keeps its outputs on purpose.
        return None
    for rank in run.ranks:
        for place, trend in (("gpu", rank.gpu_memory), ("host", rank.host_memory)):
            if points := _climb(trend, GROWTH_MIB[place]):
                steps = (len(points) - 1) * trend.every_n_steps
                facts = {"place": place, "first_mib": points[0], "last_mib": points[-1], "steps": steps}
                return Diagnosis("memory_growth", facts, rank=rank.rank)
    return None


def out_of_memory(run: Summary) -> Diagnosis | None:
    rank = next((rank for rank in run.ranks if rank.out_of_memory), None)
    if rank is None:
        return None
    facts: dict[str, object] = {"place": rank.out_of_memory}
    allocated, peak, reserved = (
        rank.allocator_mib.get(f"torch_{k}_mib") for k in ("allocated", "peak", "reserved")
    )
    if rank.out_of_memory == "gpu" and allocated is not None and peak is not None and reserved is not None:
        # Tensors are freed while the exception unwinds, so only the peak shows that the reserve went unused.
        is_fragmented = reserved - peak >= FRAGMENTED_SHARE * reserved > 0
        facts.update(torch_mib=(allocated, peak, reserved), is_fragmented=is_fragmented)
        gpu = next((gpu for gpu in run.gpus if gpu.uuid == rank.gpu), None)
        if gpu and gpu.mem_last_mib is not None and gpu.mem_usable_mib:
            others = max(0.0, gpu.mem_last_mib - reserved)
            facts.update(
                card_mib=(others, gpu.mem_usable_mib), is_crowded=others >= OTHERS_SHARE * gpu.mem_usable_mib
            )
    return Diagnosis("out_of_memory", facts, rank=rank.rank)
