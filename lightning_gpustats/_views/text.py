"""A summary as plain text, 80 columns wide but for long paths, which are never broken."""

import textwrap
from statistics import mean

from lightning_gpustats._base.units import WIDTH, count, duration, energy, memory, millis, number, plain
from lightning_gpustats._records.summary import Finding, Gpu, Summary

END_OF_RUN_LINES = 20
_GLUE = "\0"  # A space that does not break. `plain` lets no real one through.


def render(run: Summary, *, saved_as: str | None = None, max_lines: int | None = None) -> str:
    """With `max_lines`, long rows are cut, and the findings that do not fit are only named."""

    def row(title: str, parts: list[str], most: int = 2) -> list[str]:
        text = ", ".join(plain(part).replace(" ", _GLUE if len(part) < 40 else " ") for part in parts)
        return _wrap(title, text, most if max_lines else None) if parts else []

    head = row("gpustats", [f"{run.stage} {run.status}", *_totals(run)], 1)
    if not run.findings:
        head += row("Verdict", [run.verdict or "no findings"])
    tail = [
        *row("Time", _budget(run)),
        *row("Step", _step(run), 1),
        *row("Sections", _sections(run), 1),
        *row("GPU" if len(run.gpus) == 1 else "GPUs", _gpus(run), 3),
        *row("Lineage", _lineage(run), 1),
        *row("Unmeasured", list(run.not_measured)),
        *([f"Saved as   {plain(saved_as)}"] if saved_as else []),
    ]
    body: list[str] = []
    for position, finding in enumerate(run.findings):
        lines = _finding(finding, "Also" if position else "Verdict")
        if max_lines:
            is_last = position == len(run.findings) - 1
            room = max_lines - len(head) - len(tail) - len(body) - (0 if is_last else 1)
            if len(lines) > room and position:
                body += row("Also", [later.code for later in run.findings[position:]], 1)
                break
            lines = lines[:room]
        body += lines
    return "\n".join(head + body + tail)


def _wrap(title: str, text: str, most: int | None) -> list[str]:
    lines = textwrap.wrap(
        text,
        WIDTH,
        initial_indent=f"{title:<11}",
        subsequent_indent=" " * 11,
        break_on_hyphens=False,
        max_lines=most,
        placeholder=" ...",
    )
    return [line.replace(_GLUE, " ") for line in lines]


def _finding(finding: Finding, title: str) -> list[str]:
    cost = "" if finding.lost_s is None else f", {duration(finding.lost_s)} lost"
    return [
        *_wrap(title, plain(f"{finding.code}{cost}. {finding.evidence}"), None),
        *_wrap("  Try", plain(finding.advice), None),
    ]


def _totals(run: Summary) -> list[str]:
    ranks = len({*(rank.rank for rank in run.ranks), *run.missing_ranks})
    parts = [f"{count(run.steps, 'step')} in {duration(run.wall_s)}"]
    if ranks > 1:
        parts.append(count(ranks, "rank"))
    if run.rank_zero.error:
        parts.append(run.rank_zero.error)
    return parts


def _budget(run: Summary) -> list[str]:
    """Whole percentages that add up to 100: the lines that rounding down cost most get the rest."""
    total = sum(run.budget_s.values())
    if total <= 0 or min(run.budget_s.values()) < 0 or run.clock == "off":
        return []
    exact = {line: 100 * seconds / total for line, seconds in run.budget_s.items()}
    shown = {line: int(share) for line, share in exact.items()}
    for line in sorted(exact, key=lambda line: shown[line] - exact[line])[: 100 - sum(shown.values())]:
        shown[line] += 1
    return [f"{line} {shown[line]}%" for line in sorted(shown, key=lambda line: -exact[line]) if shown[line]]


def _step(run: Summary) -> list[str]:
    own = run.rank_zero
    parts = [f"{millis(own.step_ms)} steady"] if own.phases_ms else []
    if own.first_step_ms is not None and run.clock != "off":
        parts.append(f"{millis(own.first_step_ms)} first")
    if own.samples_per_s:
        parts.append(f"{number(own.samples_per_s)} samples/s")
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
