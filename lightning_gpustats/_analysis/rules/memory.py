"""Rules about memory."""

from itertools import pairwise

from lightning_gpustats._base.units import count, memory
from lightning_gpustats._records.summary import Finding, Rank, Summary, Trend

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


def memory_growth(run: Summary) -> Finding | None:
    if run.stage != "fit":  # predict keeps its outputs on purpose.
        return None
    for rank in run.ranks:
        for place, trend in (("gpu", rank.gpu_memory), ("host", rank.host_memory)):
            if points := _climb(trend, GROWTH_MIB[place]):
                evidence = (
                    f"{'Allocated GPU' if place == 'gpu' else 'Host'} memory climbed steadily from "
                    f"{memory(points[0])} to {memory(points[-1])} "
                    f"over {count((len(points) - 1) * trend.every_n_steps, 'step')}."
                )
                advice = "Look for a list, metric or cache that keeps something of every step. Store .item()."
                return Finding("memory_growth", evidence, advice, rank=rank.rank)
    return None


def out_of_memory(run: Summary) -> Finding | None:
    rank = next((rank for rank in run.ranks if rank.out_of_memory), None)
    if rank is None:
        return None
    size = run.settings.get("batch_size")
    smaller = f"batch_size={size}: lower it" if size else "Use smaller batches"
    if rank.out_of_memory == "host":
        evidence = f"The host ran out of memory after {count(run.steps, 'step')}."
        advice = f"{smaller}, or use fewer workers (num_workers={run.settings.get('num_workers')})."
    else:
        evidence, advice = _gpu_out_of_memory(run, rank, smaller)
    return Finding("out_of_memory", evidence, advice, rank=rank.rank)


def _gpu_out_of_memory(run: Summary, rank: Rank, smaller: str) -> tuple[str, str]:
    evidence = f"The GPU ran out of memory after {count(run.steps, 'step')}."
    mixed = f", use bf16-mixed (precision={p})" if (p := run.settings.get("precision")) == "32-true" else ""
    advice = f"{smaller} and accumulate gradients{mixed}, or checkpoint activations."
    allocated, reserved, peak = (
        rank.allocator_mib.get(f"torch_{kind}_mib") for kind in ("allocated", "reserved", "peak")
    )
    if allocated is None or reserved is None or peak is None:
        return evidence, advice
    evidence += (
        f" torch had {memory(allocated)} allocated (peak {memory(peak)}) of {memory(reserved)} reserved."
    )
    # Tensors are freed while the exception unwinds, so only the peak can show that the reserve went unused.
    if reserved - peak >= FRAGMENTED_SHARE * reserved > 0:
        advice = f"Against fragmentation, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. {advice}"
    gpu = next((gpu for gpu in run.gpus if gpu.uuid == rank.gpu), None)
    if gpu and gpu.mem_last_mib is not None and gpu.mem_usable_mib:
        others = max(0.0, gpu.mem_last_mib - reserved)
        evidence += f" CUDA's context and others held {memory(others)} of {memory(gpu.mem_usable_mib)}."
        if others >= OTHERS_SHARE * gpu.mem_usable_mib:
            advice = f"See with nvidia-smi what else holds the card, and free it. Failing that: {advice}"
    return evidence, advice
