"""What a report says, in the words that the text and the page share. Nothing here is escaped."""

from statistics import mean

from lightning_gpustats._outputs import budget
from lightning_gpustats._records.findings import Finding, names_a_finding
from lightning_gpustats._records.modules import OUTSIDE_MODULES, ModuleTime
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import phrases
from lightning_gpustats._util.units import count, duration, energy, memory, millis, number

_DISTORTED = 1.25
"""A mean step this many times the median is not the usual step."""
_MOST_MODULES = 6
_LEAST_MODULE_SHARE = 0.025
_LEAST_GPU_HOURS = 0.01
_LEAST_RESTART_SHARE = 0.01
_LEAST_SHOWN_MIB = 1.5
_LEAST_MEMORY_SHARE = 0.01
_LEAST_WAIT_SHARE = 0.001


def worded_status(status: str, *, is_sure: bool) -> str:
    if is_sure:
        return status
    return "finished or failed" if status == "finished" else f"{status} or suspended"


def headline(run: Summary) -> list[str]:
    queued = run.rank_zero.queued_steps
    status = worded_status(run.status, is_sure=run.is_status_sure)
    parts = [f"{run.stage} {status}", f"{count(run.steps - queued, 'step')} in {duration(run.wall_s)}"]
    if queued:
        parts.append(f"{queued:,} more still queued")
    if run.rank_count > 1:
        parts.append(count(run.rank_count, "rank"))
    if run.status == "running" and run.standstill:
        standing = "suspended" if run.standstill.is_suspended else "no progress"
        parts.append(f"{standing} for {duration(run.standstill.still_s)}")
    elif run.status == "running" and run.remaining_s is not None and not run.hang:
        parts.append(f"about {duration(run.remaining_s)} left")
    if run.rank_zero.suspended_s:
        parts.append(f"suspended for {duration(run.rank_zero.suspended_s)}")
    if run.rank_zero.error:
        parts.append(run.rank_zero.error)
    return parts


def loss(finding: Finding) -> str:
    """Words a finding's cost, as in "41 s lost (0.02 GPU-hours)". Empty for a finding that costs no time."""
    if finding.lost_s is None:
        return ""
    lost = f"{duration(finding.lost_s)} lost"
    spent = _spent(finding.lost_gpu_hours, finding.lost_cost)
    return f"{lost} ({', '.join(spent)})" if spent else lost


def budget_pct(run: Summary) -> dict[str, int]:
    """Returns the budget's shares, largest first, in whole numbers that add up to 100.

    The lines that rounding cost most get the rest.
    """
    total_s = sum(run.budget_s.values())
    if total_s <= 0 or min(run.budget_s.values()) < 0 or run.clock in ("off", "untrusted"):
        return {}
    exact = {line: 100 * seconds / total_s for line, seconds in budget.seconds(run).items()}
    shown = {line: int(pct) for line, pct in exact.items()}
    most_rounded_first = sorted(exact, key=lambda line: shown[line] - exact[line])
    for line in most_rounded_first[: 100 - sum(shown.values())]:
        shown[line] += 1
    largest_first = sorted(shown, key=lambda line: -exact[line])
    return {line: shown[line] for line in largest_first if shown[line]}


def figures(run: Summary) -> dict[str, list[str]]:
    """Returns the figures by the row's title. A row with nothing to say is left out."""
    rows = {
        "Step": _step(run),
        "Model": _model(run),
        "Sections": _sections(run),
        "GPU" if len(run.gpus) == 1 else "GPUs": _gpus(run),
        "Memory": _memory(run),
        "Resources": _resources(run),
        "Speed": _speed(run),
        "Trace": _trace(run),
        "Spent": _spent(run.gpu_hours, run.cost),
        "Lineage": _lineage(run),
        "Unmeasured": list(run.not_measured),
    }
    return {title: parts for title, parts in rows.items() if parts}


def _step(run: Summary) -> list[str]:
    own = run.rank_zero
    if own.step_median_ms and own.step_ms > _DISTORTED * own.step_median_ms:
        times = {"median": own.step_median_ms, "mean": own.step_ms or None}
    else:
        times = {"mean": own.step_ms if own.phases_ms else None, "median": own.step_median_ms}
    times["p99"] = own.step_p99_ms
    times["max"] = own.step_max_ms
    if run.clock != "off":
        times["first"] = own.first_step_ms
    parts = [f"{millis(ms)} {name}" for name, ms in times.items() if ms is not None]
    if own.samples_per_s:
        parts.append(f"{number(own.samples_per_s)} samples/s{_for_each_rank(run)}")
    if own.backward_wait_ms and own.backward_wait_ms >= _LEAST_WAIT_SHARE * own.step_ms:
        parts.append(f"backward waits {millis(own.backward_wait_ms)}")
    if own.restart_s >= _LEAST_RESTART_SHARE * run.wall_s > 0:
        parts.append(f"restarts {duration(own.restart_s)}")
    return parts


def _for_each_rank(run: Summary) -> str:
    return " a rank" if run.rank_count > 1 else ""


def module_name(part: ModuleTime) -> str:
    if part.name != OUTSIDE_MODULES:
        return part.name
    if part.operation_ms >= part.total_ms / 3 > 0:
        return f"outside modules (costliest: {part.operation})"
    return "outside modules"


def _model(run: Summary) -> list[str]:
    """Shares of forward and backward. Empty where that would only say "outside modules"."""
    total_ms = sum(part.total_ms for part in run.modules)
    shown = [
        part for part in run.modules[:_MOST_MODULES] if part.total_ms >= _LEAST_MODULE_SHARE * total_ms > 0
    ]
    if len(shown) == 1 and module_name(shown[0]) == "outside modules":
        return []
    return [
        f"{module_name(part)} {part.total_ms / total_ms:.0%}" + (f" ({part.count})" if part.count > 1 else "")
        for part in shown
    ]


def _sections(run: Summary) -> list[str]:
    longest_first = sorted(run.rank_zero.sections_ms.items(), key=lambda entry: -entry[1])
    return [f"{name} {millis(ms)}" for name, ms in longest_first]


def _gpus(run: Summary) -> list[str]:
    if not run.gpus:
        return []
    has_several = len(run.gpus) > 1
    parts = [count(len(run.gpus), "card") if has_several else f"{run.gpus[0].label} {run.gpus[0].name}"]

    utilizations = [(gpu.util_pct, gpu.label) for gpu in run.gpus if gpu.util_pct is not None]
    if utilizations:
        parts.append(f"utilization {mean(pct for pct, _ in utilizations):.0f}%")
    if utilizations and has_several:
        lowest_pct, label = min(utilizations, key=lambda entry: entry[0])
        parts.append(f"lowest {lowest_pct:.0f}% on {label}")

    if filled := [gpu for gpu in run.gpus if gpu.mem_peak_mib and gpu.mem_usable_mib]:
        fullest = min(filled, key=run.headroom_mib)
        where = f" on {fullest.label}" if has_several else ""
        parts.append(f"peak memory {memory(fullest.mem_peak_mib or 0.0)}{where}")
        is_capped = any(rank.gpu == fullest.uuid and rank.gpu_cap_mib for rank in run.ranks)
        parts.append(f"headroom {memory(run.headroom_mib(fullest))}" + " under torch's cap" * is_capped)
    elif torch_peak_mib := run.rank_zero.allocator_mib.get("torch_peak_mib"):
        parts.append(f"torch's peak {memory(torch_peak_mib)}")

    if run.energy_j is not None:
        remark = " (estimated)" if any(gpu.energy_estimated for gpu in run.gpus) else ""
        parts.append(f"energy {energy(run.energy_j)}{remark}")
    return parts


def _memory(run: Summary) -> list[str]:
    uses = run.rank_zero.memory_by_use_mib.known()
    least_mib = max(_LEAST_SHOWN_MIB, _LEAST_MEMORY_SHARE * sum(uses.values()))
    return [f"{name} {memory(mib)}" for name, mib in uses.items() if mib >= least_mib]


def _resources(run: Summary) -> list[str]:
    """Returns those that grew much or came near their limit, each on the rank where its peak was highest."""
    parts = []
    for name in phrases.RESOURCES:
        notable = [
            (resource, rank.rank)
            for rank in run.ranks
            if (resource := rank.resources.get(name))
            and (resource.is_near_limit or resource.has_grown_much(name))
        ]
        if notable:
            resource, rank = max(notable, key=lambda each: each[0].peak)
            parts.append(
                phrases.resource(name, resource) + (f" on rank {rank}" if run.rank_count > 1 else "")
            )
    return parts


def _speed(run: Summary) -> list[str]:
    own = run.rank_zero.throughput
    each = _for_each_rank(run)
    parts = []
    if own.tokens_per_s is not None:
        padding = f" ({own.padding_pct:.0f}% padding)" if own.padding_pct else ""
        parts.append(f"{number(own.tokens_per_s)} tokens/s{each}{padding}")
    if run.rank_count > 1 and run.job_tokens_per_s is not None:
        parts.append(f"{number(run.job_tokens_per_s)} tokens/s in all")
    if own.tflops is not None:
        parts.append(f"{number(own.tflops)} TFLOP/s{each}")
    if own.mfu_pct is not None:
        decimals = 0 if own.mfu_pct >= 10 else 1
        parts.append(f"MFU {own.mfu_pct:.{decimals}f}% of {own.peak_dtype or 'the given'} peak")
    return parts


def _trace(run: Summary) -> list[str]:
    trace = run.trace
    if trace is None:
        return []
    first = trace.findings[0] if names_a_finding(trace.verdict, trace.findings) else None
    words = [trace.verdict + ".", *((first.evidence, first.advice) if first else (trace.seen,))]
    words += [f"{hint.evidence} {hint.advice}" for hint in trace.hints[:1]]
    return [" ".join(filter(None, (*words, *trace.not_measured)))]


def trace_file(run: Summary) -> str:
    return run.trace.ranks[0].file if run.trace and run.trace.ranks else ""


def _spent(gpu_hours: float | None, cost: float | None) -> list[str]:
    parts = []
    if gpu_hours and gpu_hours >= _LEAST_GPU_HOURS:
        parts.append(f"{number(gpu_hours)} GPU-hours")
    if cost and round(cost, 2):
        parts.append(f"cost {cost:,.2f}")
    return parts


def _lineage(run: Summary) -> list[str]:
    whole = run.lineage
    if whole.steps <= run.steps:
        return []
    parts = [f"{count(whole.steps, 'step')} in {duration(whole.wall_s)} with the runs that it resumed"]
    if whole.energy_j:
        parts.append(energy(whole.energy_j))
    return parts
