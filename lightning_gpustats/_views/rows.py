"""What a report says, in the words that the text and the page share. Nothing here is escaped."""

from statistics import mean

from lightning_gpustats._base.units import count, duration, energy, memory, millis, number
from lightning_gpustats._records.summary import Finding, Gpu, Place, StuckRanks, Summary

_DISTORTED = 1.25  # A mean step this far above the median is not the usual step.
_LEAST_GPU_HOURS = 0.01


def figures(run: Summary) -> dict[str, list[str]]:
    """By the row's title. A row with nothing to say is empty."""
    return {
        "Step": _step(run),
        "Sections": _sections(run),
        "GPU" if len(run.gpus) == 1 else "GPUs": _gpus(run),
        "Speed": _speed(run),
        "Spent": _spent(run.gpu_hours, run.cost),
        "Lineage": _lineage(run),
        "Unmeasured": list(run.not_measured),
    }


def loss(finding: Finding) -> str:
    if finding.lost_s is None:
        return ""
    spent = ", ".join(_spent(finding.lost_gpu_hours, finding.lost_cost))
    return f"{duration(finding.lost_s)} lost{f' ({spent})' if spent else ''}"


def place(at: Place, *, with_rank: bool = False) -> str:
    notes = [f"rank {at.rank}"] if with_rank and at.rank is not None else []
    notes += [f"in {count(at.workers, 'worker')}"] if at.workers else []
    return f"{at.file}:{at.line} in {at.function}" + (f" ({', '.join(notes)})" if notes else "")


def stuck(group: StuckRanks) -> tuple[str, str, str]:
    """Who, in which phase, and doing what."""
    who = f"rank{'' if group.count == 1 else 's'} {group.ranks}"
    if len(who) > 26:
        who = f"{group.count:,} ranks: {group.ranks[:12].rpartition(',')[0]} ..."
    doing = ", at ".join(filter(None, (group.doing, place(group.place) if group.place else "")))
    return who, group.phase or "", doing


def _spent(gpu_hours: float | None, cost: float | None) -> list[str]:
    parts = [f"{number(gpu_hours)} GPU-hours"] if gpu_hours and gpu_hours >= _LEAST_GPU_HOURS else []
    return parts + ([f"cost {cost:,.2f}"] if cost and round(cost, 2) else [])


def _speed(run: Summary) -> list[str]:
    own, several, parts = run.rank_zero.throughput, run.rank_count > 1, []
    each = " a rank" if several else ""
    if own.tokens_per_s is not None:
        padding = f" ({own.padding_pct:.0f}% padding)" if own.padding_pct else ""
        parts.append(f"{number(own.tokens_per_s)} tokens/s{each}{padding}")
    if several and run.job_tokens_per_s is not None:
        parts.append(f"{number(run.job_tokens_per_s)} tokens/s in all")
    if own.tflops is not None:
        parts.append(f"{number(own.tflops)} TFLOP/s{each}")
    if own.mfu_pct is not None:
        parts.append(
            f"MFU {own.mfu_pct:.{0 if own.mfu_pct >= 10 else 1}f}% of {own.peak_dtype or 'the given'} peak"
        )
    return parts


def totals(run: Summary) -> list[str]:
    parts = [f"{run.stage} {run.status}", f"{count(run.steps, 'step')} in {duration(run.wall_s)}"]
    if (ranks := run.rank_count) > 1:
        parts.append(count(ranks, "rank"))
    if run.status == "running" and run.remaining_s is not None and not run.hang:
        parts.append(f"about {duration(run.remaining_s)} left")
    if run.rank_zero.error:
        parts.append(run.rank_zero.error)
    return parts


def budget(run: Summary) -> dict[str, int]:
    """Whole percentages that add up to 100: the lines that rounding down cost most get the rest."""
    total = sum(run.budget_s.values())
    if total <= 0 or min(run.budget_s.values()) < 0 or run.clock == "off":
        return {}
    exact = {line: 100 * seconds / total for line, seconds in run.budget_s.items()}
    shown = {line: int(share) for line, share in exact.items()}
    for line in sorted(exact, key=lambda line: shown[line] - exact[line])[: 100 - sum(shown.values())]:
        shown[line] += 1
    return {line: shown[line] for line in sorted(shown, key=lambda line: -exact[line]) if shown[line]}


def _step(run: Summary) -> list[str]:
    own = run.rank_zero
    times = {"steady": own.step_ms if own.phases_ms else None, "median": own.step_median_ms}
    if own.step_median_ms and own.step_ms > _DISTORTED * own.step_median_ms:
        times = {"median": own.step_median_ms, "mean": own.step_ms}
    times |= {"p99": own.step_p99_ms, "max": own.step_max_ms}
    parts = [f"{millis(ms)} {name}" for name, ms in times.items() if ms is not None]
    if own.first_step_ms is not None and run.clock != "off":
        parts.append(f"{millis(own.first_step_ms)} first")
    if own.samples_per_s:
        parts.append(f"{number(own.samples_per_s)} samples/s")
    if own.backward_wait_ms is not None:
        parts.append(f"backward waits {millis(own.backward_wait_ms)}")
    if own.restart_s >= 0.01 * run.wall_s > 0:
        parts.append(f"restarts {duration(own.restart_s)}")
    return parts


def _sections(run: Summary) -> list[str]:
    longest_first = sorted(run.rank_zero.sections_ms.items(), key=lambda item: -item[1])
    return [f"{name} {millis(ms)}" for name, ms in longest_first]


def _gpus(run: Summary) -> list[str]:
    if not run.gpus:
        return []
    several = len(run.gpus) > 1

    def of(gpu: Gpu) -> str:
        return f" on {gpu.label}" if several else ""

    parts = [count(len(run.gpus), "card") if several else f"{run.gpus[0].label} {run.gpus[0].name}"]
    if busy := [(gpu.util_pct, gpu) for gpu in run.gpus if gpu.util_pct is not None]:
        lowest, idlest = min(busy, key=lambda entry: entry[0])
        parts.append(f"utilization {mean(pct for pct, _ in busy):.0f}%")
        if several:
            parts.append(f"lowest {lowest:.0f}%{of(idlest)}")
    if filled := [
        (g.mem_peak_mib, g.mem_usable_mib, g) for g in run.gpus if g.mem_peak_mib and g.mem_usable_mib
    ]:
        peak, usable, fullest = min(filled, key=lambda entry: entry[1] - entry[0])
        parts += [f"peak memory {memory(peak)}{of(fullest)}", f"headroom {memory(max(0.0, usable - peak))}"]
    elif torch_peak := run.rank_zero.allocator_mib.get("torch_peak_mib"):
        parts.append(f"torch's peak {memory(torch_peak)}")
    if run.energy_j is not None:
        estimated = any(gpu.energy_estimated for gpu in run.gpus)
        parts.append(f"energy {energy(run.energy_j)}{' (estimated)' if estimated else ''}")
    return parts


def _lineage(run: Summary) -> list[str]:
    whole = run.lineage
    if whole.steps <= run.steps:
        return []
    parts = [f"{count(whole.steps, 'step')} in {duration(whole.wall_s)} with the runs that it resumed"]
    return parts + ([energy(whole.energy_j)] if whole.energy_j else [])
