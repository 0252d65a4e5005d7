"""The page's plots: the run over time, its memory, and its ranks side by side."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from lightning_gpustats._base.units import duration, memory, millis
from lightning_gpustats._records.summary import PHASES, Rank, Summary, Trend
from lightning_gpustats._views import markup
from lightning_gpustats._views.markup import Markup, Span, plot, round_up, table, tag

_MOST_COLUMNS = 64  # A narrower column would not show on a phone.
_MOST_ROWS, _MOST_SEAMS = 8, 16


def over_time(run: Summary) -> list[Markup]:
    points, (spans, axis) = run.timeline, _time_axis(run)
    columns = [{**p.phases_ms, "stalls": p.stall_ms} if p.steps and p.phases_ms else {} for p in points]
    plots = []
    if any(columns):
        tallest = max(sum(column.values()) for column in columns)
        top = round_up(min(tallest, 1.25 * max(sum(p.phases_ms.values()) for p in points)))
        marks, notes = markup.stacked(spans, columns, top), []
        for event in dict.fromkeys(event for p in points for event, times in p.events.items() if times):
            places = (sum(span) / 2 for span, p in zip(spans, points, strict=True) if p.events.get(event))
            notes.append(markup.lane(event, places))
        notes.append(markup.legend(columns))
        for finding in (f for f in run.findings if f.step is not None):
            after = (span[0] for span, p in zip(spans, points, strict=True) if p.step >= (finding.step or 0))
            marks.append(markup.ticks([next(after, spans[-1][1])], "gs-began"))
            notes.append(tag("small", f"Dashed line: {finding.code} from step {finding.step:,}. "))
        if tallest > top:
            notes.append(tag("small", f"Stalls are cut off at the top: they reach {millis(tallest)} a step."))
        plots.append(
            plot(f"Step time by phase, up to step {points[-1].step:,}", marks, top, millis, axis, *notes)
        )
    return [
        *plots,
        _series("GPU utilization", spans, [p.util_pct for p in points], "{:.0f}%".format, axis, 100),
        _series("GPU power", spans, [p.power_w for p in points], "{:,.0f} W".format, axis),
    ]


def memory_use(run: Summary) -> list[Markup]:
    """From the timeline, or failing that from the rank's own few readings."""
    own, (spans, axis) = run.rank_zero, _time_axis(run)
    card = next((gpu.mem_usable_mib for gpu in run.gpus if gpu.uuid == own.gpu), None)
    title = f"GPU memory (of {memory(card)})" if card else "GPU memory"
    gpu = _series(title, spans, [p.mem_used_mib for p in run.timeline], memory, axis, card)
    host = _series("Host memory", spans, [p.host_mib for p in run.timeline], memory, axis)
    return [
        gpu or _trend("GPU memory held by torch", own.gpu_memory),
        host or _trend("Host memory", own.host_memory),
    ]


def _trend(title: str, trend: Trend) -> Markup:
    if len(trend.mib) < 2:
        return Markup()
    axis = ["first steady step", f"{(len(trend.mib) - 1) * trend.every_n_steps:,} steps later"]
    return _series(title, _even(len(trend.mib)), trend.mib, memory, axis)


def side_by_side(run: Summary) -> list[Markup]:
    ranks = {n: Rank(n) for n in run.missing_ranks} | {rank.rank: rank for rank in run.ranks}
    if len(ranks) < 2:
        return []
    ordered, size = [ranks[n] for n in sorted(ranks)], math.ceil(len(ranks) / _MOST_COLUMNS)
    shown = [max(ordered[start : start + size], key=_own_ms) for start in range(0, len(ordered), size)]
    columns, parts = [_phases(rank) for rank in shown], []
    if any(columns):
        top = round_up(max(rank.step_ms for rank in shown))
        spans = _even(len(columns))
        marks = markup.stacked(spans, columns, top)
        if len(columns) <= _MOST_SEAMS:
            marks.append(markup.ticks((end for _, end in spans[:-1]), "gs-seam"))
        title = "Each rank's mean step" if size == 1 else f"Mean step of the busiest of every {size} ranks"
        axis = [f"rank {ordered[0].rank}", f"rank {ordered[-1].rank}"]
        parts.append(plot(title, marks, top, millis, axis, markup.legend(columns)))
    if len(ordered) <= _MOST_ROWS:
        return [*parts, _rank_table(run, ordered)]
    busiest = sorted(ordered, key=_own_ms, reverse=True)[:5]
    every = tag("details", tag("summary", f"All {len(ordered):,} ranks"), _rank_table(run, ordered))
    return [*parts, tag("h4", "Most work of their own"), _rank_table(run, busiest), every]


def _rank_table(run: Summary, ranks: list[Rank]) -> Markup:
    cards = {gpu.uuid: gpu for gpu in run.gpus}

    def cells(rank: Rank) -> list[str]:
        card, timed = cards.get(rank.gpu or ""), bool(rank.phases_ms)
        return [
            str(rank.rank),
            millis(_own_ms(rank)) if timed else "-",
            millis(_phases(rank)["rank_wait"]) if timed else "-",
            f"{card.util_pct:.0f}%" if card and card.util_pct is not None else "-",
            memory(card.mem_peak_mib) if card and card.mem_peak_mib else "-",
            "not heard from" if rank.rank in run.missing_ranks else rank.host,
        ]

    return table(("rank", "own work", "waiting", "GPU busy", "peak", "host"), map(cells, ranks), "gs-numbers")


def _phases(rank: Rank) -> dict[str, float]:
    """With all waiting for other ranks on top, so that the rank that they wait for stands out."""
    if not rank.phases_ms:
        return {}
    phases = {phase: rank.phases_ms.get(phase, 0.0) for phase in PHASES}
    phases["backward"] -= rank.backward_wait_ms or 0.0
    phases["rank_wait"] = phases.pop("rank_wait") + (rank.backward_wait_ms or 0.0)
    return phases


def _own_ms(rank: Rank) -> float:
    return rank.step_ms - _phases(rank).get("rank_wait", 0.0)


def _even(columns: int) -> list[Span]:
    return list(pairwise(n / columns for n in range(columns + 1)))


def _time_axis(run: Summary) -> tuple[list[Span], list[str]]:
    times = [0.0, *(point.time_s for point in run.timeline)]
    end = max(*times, run.wall_s, 1e-6)
    return list(pairwise(time / end for time in times)), ["start", duration(end / 2), duration(end)]


def _series(
    title: str,
    spans: list[Span],
    values: Sequence[float | None],
    unit: Callable[[float], str],
    axis: list[str],
    top: float | None = None,
) -> Markup:
    if not (known := [value for value in values if value is not None]):
        return Markup()
    size = 1024 if unit is memory and max(known) >= 1024 else 1  # Round in GiB, where it is shown so.
    top = max(top, *known, 1.0) if top else size * round_up(1.05 * max(known) / size)
    return plot(title, markup.line(spans, values, top), top, unit, axis)
