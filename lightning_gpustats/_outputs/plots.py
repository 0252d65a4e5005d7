"""The page's plots: the run over time, its memory, and its ranks side by side."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median_high
from typing import NamedTuple

from lightning_gpustats._outputs import budget, drawing, rank_table
from lightning_gpustats._outputs.drawing import Path, Plot, Span
from lightning_gpustats._records.labels import PHASES
from lightning_gpustats._records.memory import Trend
from lightning_gpustats._records.report import Summary
from lightning_gpustats._records.steps import TimelinePoint
from lightning_gpustats._util.units import count, duration, memory, millis, number

EPOCH_START = "epoch start"

_LONGEST_WAIT = 4
"""A reading that comes this many times later than usual leaves a gap before it."""
_FEW_READINGS = 5
_MOST_COLUMNS = 64
"""A narrower column would not show on a phone."""
_MOST_SEAMS = 16

Unit = Callable[[float], str]

_SHORTEST_STEP_MS = 0.001
"""No run stores a shorter one, and dividing by it could overflow."""


class _Axis(NamedTuple):
    spans: list[Span]
    labels: list[str]


def over_time(run: Summary) -> list[Plot]:
    axis = _time_axis(run)
    whose = ", of rank 0 alone" if run.rank_count > 1 else ""
    plots = [
        _steps_over_time(run, axis),
        _series(f"Samples a second{whose}", axis, list(map(_samples_per_s, run.timeline)), number),
        _readings("GPU utilization", axis, [point.util_pct for point in run.timeline], _percent, 100),
        _readings("GPU power", axis, [point.power_w for point in run.timeline], "{:,.0f} W".format),
        _series("Host CPU (100% is one core)", axis, [each.host_cpu_pct for each in run.timeline], _percent),
    ]
    return list(filter(None, plots))


def _percent(value: float) -> str:
    return f"{value:.0f}%"


def _samples_per_s(point: TimelinePoint) -> float | None:
    step_ms = sum(point.phases_ms.values()) + point.stall_ms + point.restart_ms
    return 1000 * point.samples / step_ms if point.samples and step_ms >= _SHORTEST_STEP_MS else None


def _steps_over_time(run: Summary, axis: _Axis) -> Plot | None:
    points = run.timeline
    columns = list(map(_column, points))
    if not any(columns):
        return None
    tallest_ms = max(sum(column.values()) for column in columns)
    without_stalls_ms = max(sum(point.phases_ms.values()) for point in points)
    top = drawing.round_up(min(tallest_ms, 1.25 * without_stalls_ms))
    plot = Plot(f"Step time by phase, up to step {points[-1].step:,}", _scale(top, millis), axis.labels)
    plot.areas = drawing.stacked(axis.spans, _in_order(columns), top)

    placed = list(zip(axis.spans, points, strict=True))
    for event in dict.fromkeys(event for point in points for event, times in point.events.items() if times):
        plot.lanes[event] = drawing.ticks(sum(span) / 2 for span, point in placed if point.events.get(event))
    for finding in run.findings:
        if finding.step is not None:
            began = next(
                (left for (left, _), point in placed if point.step >= finding.step), axis.spans[-1][1]
            )
            plot.paths.append(Path(drawing.ticks([began]), "gs-began"))
            plot.notes.append(f"Dashed line: {finding.code} from step {finding.step:,}. ")
    if tallest_ms > top:
        plot.notes.append(f"The tallest columns are cut off: they reach {millis(tallest_ms)} a step.")
    return plot


def _column(point: TimelinePoint) -> dict[str, float]:
    if not (point.steps and point.phases_ms):
        return {}
    if point.events.get("stall"):
        return {**point.phases_ms, EPOCH_START: point.restart_ms, "stalls": point.stall_ms}
    # A file from before 0.4.0 has its epochs' starts in `stall_ms`.
    return {**point.phases_ms, EPOCH_START: point.restart_ms + point.stall_ms}


def _in_order(columns: list[dict[str, float]]) -> list[dict[str, float]]:
    """Stacks the phases as a step has them, and the pauses on top, whichever the first column has."""
    names = dict.fromkeys([*PHASES, "stalls", *(name for column in columns for name in column)])
    return [{name: column.get(name, 0.0) for name in names} for column in columns]


def memory_use(run: Summary) -> list[Plot]:
    """Plots memory from the timeline, or failing that from the rank's own few readings."""
    own = run.rank_zero
    axis = _time_axis(run)
    gpu = run.gpu_of(own)
    usable_mib = gpu.mem_usable_mib if gpu else None
    title = f"GPU memory (of {memory(usable_mib)})" if usable_mib else "GPU memory"
    on_gpu = _readings(title, axis, [point.mem_used_mib for point in run.timeline], memory, usable_mib)
    on_host = _series("Host memory", axis, [point.host_mib for point in run.timeline], memory)
    plots = [
        on_gpu or _trend("GPU memory held by torch", own.gpu_memory),
        on_host or _trend("Host memory", own.host_memory),
    ]
    return list(filter(None, plots))


def _trend(title: str, trend: Trend) -> Plot | None:
    if len(trend.mib) < 2:
        return None
    labels = ["first steady step", f"{(len(trend.mib) - 1) * trend.every_n_steps:,} steps later"]
    return _series(title, _Axis(drawing.even_spans(len(trend.mib)), labels), trend.mib, memory)


def side_by_side(run: Summary) -> list[Plot]:
    ranks = rank_table.every_rank(run)
    if not ranks:
        return []
    group = math.ceil(len(ranks) / _MOST_COLUMNS)
    shown = [
        max(ranks[start : start + group], key=rank_table.own_work_ms) for start in range(0, len(ranks), group)
    ]
    columns = list(map(rank_table.phases_ms, shown))
    if not any(columns):
        return []
    top = drawing.round_up(max(rank.step_ms for rank in shown))
    title = "Each rank's mean step" if group == 1 else f"Mean step of the busiest of every {group} ranks"
    plot = Plot(title, _scale(top, millis), [f"rank {ranks[0].rank}", f"rank {ranks[-1].rank}"])
    spans = drawing.even_spans(len(columns))
    plot.areas = drawing.stacked(spans, columns, top)
    if len(columns) <= _MOST_SEAMS:
        plot.paths.append(Path(drawing.ticks(right for _, right in spans[:-1]), "gs-seam"))
    return [plot]


def _time_axis(run: Summary) -> _Axis:
    times_s = [0.0, *(point.time_s for point in run.timeline)]
    hung_s = budget.open_hang_s(run)  # It would squeeze the training into a sliver.
    if hung_s and run.timeline:  # The last point of a run that ended in its hang reaches to that end.
        times_s[-1] = max(times_s[-2], min(times_s[-1], run.wall_s - hung_s))
    end_s = max(*times_s, run.wall_s - hung_s, 1e-6)
    spans = list(pairwise(time_s / end_s for time_s in times_s))
    return _Axis(spans, ["start", duration(end_s / 2), duration(end_s)])


def _scale(top: float, unit: Unit) -> list[str]:
    return [unit(top), unit(top / 2), "0"]


def _readings(
    title: str, axis: _Axis, values: Sequence[float | None], unit: Unit, least_top: float | None = None
) -> Plot | None:
    """Plots what the driver gave at each log point. Most points of the timeline lie between those."""
    plot = _series(title, axis, _over_their_intervals(values), unit, least_top)
    readings = sum(value is not None for value in values)
    if plot and readings < _FEW_READINGS:
        plot.notes.append(f"From only {count(readings, 'reading')}. A lower log_every_n_steps gives more.")
    return plot


def _over_their_intervals(values: Sequence[float | None]) -> list[float | None]:
    """Lets each reading stand for the points since the one before it, unless the driver had fallen silent."""
    filled = list(values)
    places = [place for place, value in enumerate(values) if value is not None]
    if not places:
        return filled
    intervals = list(pairwise([-1, *places]))
    usual = median_high(place - before for before, place in intervals)
    for before, place in intervals:
        start = max(before + 1, place + 1 - usual)
        filled[start:place] = [values[place]] * (place - start)
        if place - before <= _LONGEST_WAIT * usual:  # A log point or two without an answer are no silence.
            filled[before + 1 : start] = [values[before if before >= 0 else place]] * (start - before - 1)
    # The last steps come after the last log point.
    if len(values) - 1 - places[-1] <= usual:
        filled[places[-1] :] = [values[places[-1]]] * (len(values) - places[-1])
    return filled


def _series(
    title: str, axis: _Axis, values: Sequence[float | None], unit: Unit, least_top: float | None = None
) -> Plot | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    if least_top:
        top = max(least_top, *known, 1.0)
    else:
        size = 1024 if unit is memory and max(known) >= 1024 else 1  # Round in GiB, where it is shown so.
        top = size * drawing.round_up(1.05 * max(known) / size)
    return Plot(title, _scale(top, unit), axis.labels, paths=drawing.line(axis.spans, values, top))
