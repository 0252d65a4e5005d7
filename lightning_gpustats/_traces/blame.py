"""Sums the idle gaps by their cause, and names the code behind each cause."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TypeVar

from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.trace import OTHER_HOST, PAGEABLE_COPY, SETUP, SYNC
from lightning_gpustats._traces import names
from lightning_gpustats._traces.costs import as_ms
from lightning_gpustats._traces.gaps import Gap
from lightning_gpustats._traces.recording import Recording, Thread
from lightning_gpustats._util.frames import Line

T = TypeVar("T")

_MOST_PLACES = 5
_SMALLEST_PLACE_SHARE = 0.05
_SMALLEST_CULPRIT_SHARE = 0.25
_CAUSED_BY_A_CALL = (SYNC, PAGEABLE_COPY)


@dataclass(frozen=True)
class Blame:
    """The idle time of one cause."""

    ms: float = 0.0
    culprit: str = ""
    """The call, operator or annotation with the largest part of it, if that part is worth naming."""
    where: tuple[Place, ...] = ()


def by_cause(gaps: list[Gap], recording: Recording) -> dict[str, Blame]:
    """Returns the idle time by cause, the largest first."""
    groups = defaultdict[str, list[Gap]](list)
    for gap in gaps:
        groups[gap.cause].append(gap)
    blames = {cause: _blame(group, recording) for cause, group in groups.items()}
    return dict(sorted(blames.items(), key=lambda entry: -entry[1].ms))


def _blame(gaps: list[Gap], recording: Recording) -> Blame:
    total = sum(gap.length for gap in gaps)
    culprits = defaultdict[str, float](float)
    lines = defaultdict[Line, float](float)
    nobody = Thread()
    for gap in gaps:
        if gap.call is None:
            continue
        thread = recording.threads.get(gap.call.thread, nobody)
        if gap.cause in _CAUSED_BY_A_CALL:
            culprits[thread.operators.label_at(gap.call.middle) or gap.call.name] += gap.length
            if line := thread.lines.label_at(gap.call.middle):
                lines[line] += gap.length
            continue
        if gap.cause == SETUP:
            culprits[gap.name] += gap.length
        elif gap.cause == OTHER_HOST:
            _add(culprits, _host_work(thread, gap))
        if thread.lines:
            _add(lines, thread.lines.own_times(gap.start, gap.end))

    culprit = max(culprits, key=culprits.__getitem__, default="")
    if culprits[culprit] < _SMALLEST_CULPRIT_SHARE * total:
        culprit = ""
    return Blame(as_ms(total), culprit, _places(lines, total))


def _host_work(thread: Thread, gap: Gap) -> dict[str, float]:
    """Returns the innermost operator at each instant, or else the innermost annotation."""
    times = defaultdict[str, float](float)
    for start, end, operator in thread.operators.split(gap.start, gap.end):
        if operator:
            times[operator] += end - start
        else:
            _add(times, thread.annotations.own_times(start, end))
    return {name: time for name, time in times.items() if not name.startswith(names.STEP)}


def _add(totals: defaultdict[T, float], times: dict[T, float]) -> None:
    for key, time in times.items():
        totals[key] += time


def _places(lines: dict[Line, float], total: float) -> tuple[Place, ...]:
    largest = sorted(lines, key=lines.__getitem__, reverse=True)[:_MOST_PLACES]
    return tuple(
        Place(*line, share=round(lines[line] / total, 3))
        for line in largest
        if lines[line] > _SMALLEST_PLACE_SHARE * total
    )
