"""Measures how the beginning of a trace differs from the rest."""

import statistics
from bisect import bisect_right
from math import inf
from typing import NamedTuple

from lightning_gpustats._records.trace import LAUNCH, OTHER_HOST, SETUP
from lightning_gpustats._traces.costs import as_ms
from lightning_gpustats._traces.gaps import Gap
from lightning_gpustats._traces.marks import TraceMarks
from lightning_gpustats._traces.spans import Cover
from lightning_gpustats._traces.work import Work

_BULK_OF_SETUP = 0.8
_FEWEST_STEPS_TO_COMPARE = 3


class Start(NamedTuple):
    lead_in_ms: float
    """From the start of the first step to the first launch, while no earlier work ran."""
    only_loader_wait_ms: float
    """The loader's time before the first GPU work, where it is never called after that."""
    work_before_setup_share: float
    """The part of the GPU's activities that ran before the bulk of the setup was over."""
    first_step_idle_ms: float
    usual_step_idle_ms: float
    """The median of the later steps. Both are 0 where there are too few."""


def measure(work: Work, marks: TraceMarks, gaps: list[Gap]) -> Start:
    first_idle, usual_idle = _idle_of_steps(marks, gaps)
    return Start(
        lead_in_ms=as_ms(_lead_in(work, marks)),
        only_loader_wait_ms=as_ms(_only_loader_wait(work, marks)),
        work_before_setup_share=_work_before_setup(work, gaps),
        first_step_idle_ms=first_idle,
        usual_step_idle_ms=usual_idle,
    )


def _end_of_earlier_work(work: Work) -> float:
    return min(work.start, max((each.end for each in work.earlier), default=-inf))


def _lead_in(work: Work, marks: TraceMarks) -> float:
    if not marks.steps or not work.activities:
        return 0.0
    # Work that waited in the queue waited for something, even if the trace does not show what.
    first_launch = min((each.launch.start for each in work.activities if each.launch), default=work.start)
    return max(0.0, min(first_launch, work.start) - max(marks.steps.starts[0], _end_of_earlier_work(work)))


def _only_loader_wait(work: Work, marks: TraceMarks) -> float:
    if marks.loader_time.within(work.start, work.start + work.total) > 0:
        return 0.0
    return marks.loader_time.within(_end_of_earlier_work(work), work.start)


def _work_before_setup(work: Work, gaps: list[Gap]) -> float:
    setup = [gap for gap in gaps if gap.cause == SETUP]
    left = _BULK_OF_SETUP * sum(gap.length for gap in setup)
    for gap in setup:
        left -= gap.length
        if left <= 0:
            done = bisect_right(work.activities, gap.start, key=lambda each: each.start)
            return done / len(work.activities)
    return 0.0


def _idle_of_steps(marks: TraceMarks, gaps: list[Gap]) -> tuple[float, float]:
    """Returns the idle time due to the host's own work in the first step, and its median in the others."""
    if len(marks.steps) < _FEWEST_STEPS_TO_COMPARE:
        return 0.0, 0.0
    idle = Cover((gap.start, gap.end) for gap in gaps if gap.cause in (SETUP, LAUNCH, OTHER_HOST))
    first, *later = (idle.within(start, end) for start, end, _ in marks.steps)
    return as_ms(first), as_ms(statistics.median(later))
