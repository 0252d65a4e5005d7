"""The tables of costliest operators, kernels, modules, lines and phases."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from lightning_gpustats._records.labels import PHASES
from lightning_gpustats._records.trace import QUEUED, CpuCost, GpuCost, TracePhase
from lightning_gpustats._traces.gaps import Gap
from lightning_gpustats._traces.marks import TraceMarks
from lightning_gpustats._traces.recording import Activity, ApiCall, Recording, Thread
from lightning_gpustats._traces.spans import NO_SPAN, Spans
from lightning_gpustats._traces.work import Work

T = TypeVar("T", bound=Hashable)


class Operator(NamedTuple):
    """One call of an operator."""

    name: str
    start: float
    end: float


def as_ms(microseconds: float) -> float:
    """Converts to milliseconds, to the nanosecond, which is all that a trace knows."""
    return round(microseconds / 1000, 6)


def operator_of_each(recording: Recording, work: Work) -> list[Operator | None]:
    """Returns for each activity the innermost operator that launched it."""
    by_id = _operators_by_id(recording, {each.operator_id for each in work.activities})
    operators = []
    for activity in work.activities:
        operator = by_id.get(activity.operator_id)
        launch = activity.launch
        # Traces of 2022 and 2023 have the launch's id in that field, which may match any operator or none.
        if launch and not (operator and operator.start <= launch.start <= operator.end):
            operator = _operator_around(launch, recording)
        operators.append(operator)
    return operators


def _operators_by_id(recording: Recording, wanted: set[float | None]) -> dict[float | None, Operator]:
    by_id: dict[float | None, Operator] = {}
    for thread in recording.threads.values():
        for index, operator_id in enumerate(thread.operator_ids):
            if operator_id in wanted:
                by_id[operator_id] = _operator(thread, index)
    return by_id


def _operator_around(call: ApiCall, recording: Recording) -> Operator | None:
    thread = recording.threads.get(call.thread)
    if thread is None:
        return None
    index = thread.operators.index_at(call.middle)
    return None if index == NO_SPAN else _operator(thread, index)


def _operator(thread: Thread, index: int) -> Operator:
    spans = thread.operators
    return Operator(spans.labels[index], spans.starts[index], spans.ends[index])


def operators(work: Work, launchers: list[Operator | None]) -> tuple[GpuCost, ...]:
    """Returns the GPU time by operator. Only the calls that launched something are counted."""
    pairs = zip(work.activities, launchers, strict=True)
    return _table((operator.name, operator, activity) for activity, operator in pairs if operator)


def without_operator(work: Work, launchers: list[Operator | None]) -> float:
    pairs = zip(work.activities, launchers, strict=True)
    return sum(activity.duration for activity, operator in pairs if operator is None)


def kernels(work: Work) -> tuple[GpuCost, ...]:
    return _table((kernel.name, number, kernel) for number, kernel in enumerate(work.kernels))


def modules(recording: Recording, work: Work) -> tuple[GpuCost, ...]:
    """Returns the GPU time by module.

    Each has the work that it launched itself. Backward runs outside of all modules.
    """
    return _by_innermost(recording, work, lambda thread: thread.modules, str)


def lines(recording: Recording, work: Work) -> tuple[GpuCost, ...]:
    return _by_innermost(recording, work, lambda thread: thread.lines, lambda at: "{}:{} in {}".format(*at))


def _by_innermost(
    recording: Recording, work: Work, spans_of: Callable[[Thread], Spans[T]], name_of: Callable[[T], str]
) -> tuple[GpuCost, ...]:
    by_thread = {key: spans_of(thread) for key, thread in recording.threads.items() if spans_of(thread)}

    def entries() -> Iterable[tuple[str, Hashable, Activity]]:
        for activity in work.activities:
            launch = activity.launch
            if launch is None or launch.thread not in by_thread:
                continue
            spans = by_thread[launch.thread]
            index = spans.index_at(launch.middle)
            if index != NO_SPAN:
                yield name_of(spans.labels[index]), (launch.thread, index), activity

    return _table(entries())


def _table(entries: Iterable[tuple[str, Hashable, Activity]]) -> tuple[GpuCost, ...]:
    """Sums GPU work into rows.

    Each entry has a row's name, something that tells its calls apart, and the work.
    """
    times = defaultdict[str, float](float)
    calls = defaultdict[str, set[Hashable]](set)
    for name, call, activity in entries:
        times[name] += activity.duration
        calls[name].add(call)
    return tuple(GpuCost(name, as_ms(times[name]), len(calls[name])) for name in _costliest(times))


def cpu_operators(recording: Recording) -> tuple[CpuCost, ...]:
    times = defaultdict[str, float](float)
    calls = Counter[str]()
    for thread in recording.threads.values():
        calls.update(thread.operators.labels)
        for name, time in thread.operators.own_times().items():
            times[name] += time
    return tuple(CpuCost(name, as_ms(times[name]), calls[name]) for name in _costliest(times))


def _costliest(times: dict[str, float]) -> list[str]:
    return sorted(times, key=times.__getitem__, reverse=True)


def phases(marks: TraceMarks, work: Work, gaps: list[Gap]) -> tuple[TracePhase, ...]:
    """Returns the time by phase.

    Phases are looked up by time alone, since backward launches its work from another thread.
    """
    host = marks.phases.own_times()
    present = [phase for phase in PHASES if phase in host]
    if not present or not work.launching_threads:
        return tuple(TracePhase(phase, as_ms(host[phase])) for phase in present)

    launched = defaultdict[str | None, float](float)
    for activity in work.activities:
        if activity.launch:
            launched[marks.phases.label_at(activity.launch.middle)] += activity.duration
    idle = defaultdict[str | None, float](float)
    for gap in gaps:
        if gap.cause != QUEUED:
            for start, end, phase in marks.phases.split(gap.start, gap.end):
                idle[phase] += end - start
    return tuple(
        TracePhase(phase, as_ms(host[phase]), as_ms(launched[phase]), as_ms(idle[phase])) for phase in present
    )
