"""Folds what is read from the tape into steps, and keeps the run's totals."""

import math
from itertools import pairwise

from lightning_gpustats._core.batch_size import BatchSize
from lightning_gpustats._core.marks import Batch, FinishedMarks
from lightning_gpustats._core.step import Step
from lightning_gpustats._core.step_stalls import StepStalls
from lightning_gpustats._core.suspensions import SHORTEST_SUSPENSION_S, Suspensions
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._core.totals import (
    INTRA_STEP,
    Sums,
    Totals,
    add_to,
    add_up,
    new_sums,
)
from lightning_gpustats._records.labels import MEASURING, OTHER, OUTSIDE_STEPS, SUSPENDED, UNSPLIT, WARMUP
from lightning_gpustats._util import clock

_LONG_WAIT_S = 0.1
_MOST_SLOWED = 20
"""Looking closely at a step of tiny operations can make it several times as long."""
_MOST_BATCHES_TOLD_APART = 1024
"""In one step. A loop that never steps must not grow for ever."""


class Ledger:
    """Folds the marks into steps and totals.

    The training thread adds to it. Any thread may call `seconds`, or copy the totals.
    """

    def __init__(self, tape: Tape) -> None:
        self.steady = Totals()
        self.warmup = Totals()
        self.outside = new_sums()
        """By label, the time that belongs to no step."""
        self.first_step_s: float | None = None
        self.has_lost_steps = False
        """Whether a steady step was left out for want of its marks."""
        self.queued_steps = 0
        """How many the device had not finished when the run ended. They are in no total."""
        self.stalls = StepStalls(tape.started_at)
        self.suspensions = Suspensions()
        self.open_step = Step()
        """The one whose last batch has not been read."""
        self.open_step.seconds = new_sums()
        self._tape = tape
        self._open_brackets: set[str] = set()
        self._is_closed = False
        self._last_mark_at = tape.started_at

    def begin_loop(self) -> None:
        """Begins the loop. All the time before it is warm-up, but for a suspension."""
        started_at = self._tape.started_at
        now = clock.now()
        suspended_s = self.suspensions.seconds_between(started_at, now)
        self.outside[WARMUP] += now - started_at - suspended_s
        if suspended_s:
            self.outside[SUSPENDED] += suspended_s

    def fold(self, marks: FinishedMarks) -> list[Step]:
        """Turns the marks into steps, and adds those to the totals. It calls nothing for a usual step."""
        labels = marks.labels
        times = marks.times
        spans = marks.spans
        if spans and min(spans) < 0:
            _drop_unreadable_batches(marks)
        if times:
            if times[-1] - self._last_mark_at >= SHORTEST_SUSPENSION_S:
                self._take_out_suspensions(marks)
            self._last_mark_at = times[-1]
        labels_outside = [label for label in set(labels) if label.startswith(OUTSIDE_STEPS)]
        steps = []
        step = self.open_step
        end = 0
        for batch in marks.batches:
            start = end
            end += batch.marks
            seconds = step.seconds
            for mark in range(start, end):
                seconds[labels[mark]] += spans[mark]
            for label in labels_outside:
                if label in seconds:
                    self._move_outside(step, label)
            if batch.brackets or self._open_brackets:
                self._time_brackets(step, batch, marks, start)
            step.doubt_s += batch.doubt_s
            step.measuring_at_most_s += batch.measuring_at_most_s
            if batch.counts or batch.unsplit_s or batch.was_suspended or not batch.has_all_marks:
                _add_extras(step, batch)
            if batch.size and (step.batches or batch.step is None):
                _accumulate(step, batch.size, is_last=batch.step is not None)
            elif batch.size:
                step.batches = 1
                step.samples, step.elements, _ = batch.size
            if batch.step is not None:
                step.number = batch.step
                step.is_steady = batch.is_steady
                step.is_measuring = batch.is_measuring
                step.ended_at = times[end - 1] if end else self._tape.since
                step.marks_before_end = end
                step.total_s = sum(seconds.values())
                steps.append(step)
                step = Step()
                step.seconds = new_sums()
        self.open_step = step
        self._add_to_totals(steps)
        return steps

    def _take_out_suspensions(self, finished: FinishedMarks) -> None:
        """Moves the time of suspensions to a label of its own.

        When one began is known only to within a tick. So a step that held one stays out of the figures.
        """
        batch_of_mark = [batch for batch in finished.batches for _ in range(batch.marks)]
        for mark, (began, ended) in enumerate(pairwise((self._last_mark_at, *finished.times))):
            if ended - began < SHORTEST_SUSPENSION_S:
                continue
            if span := min(self.suspensions.seconds_between(began, ended), finished.spans[mark]):
                finished.spans[mark] -= span
                self.outside[SUSPENDED] += span
                batch_of_mark[mark].was_suspended = not finished.labels[mark].startswith(OUTSIDE_STEPS)

    def _move_outside(self, step: Step, label: str) -> None:
        if span := step.seconds.pop(label, 0.0):
            if step.outside is None:
                step.outside = new_sums()
            step.outside[label] += span
            self.outside[label] += span

    def _time_brackets(self, step: Step, batch: Batch, finished: FinishedMarks, start: int) -> None:
        """Sums the time in each bracket.

        A bracket may stay open from one batch to the next. Time outside the steps is no part of it.
        """
        if step.counts is None:
            step.counts = new_sums()
        marks_done = 0
        for marks, name, opens in (*batch.brackets, (batch.marks, INTRA_STEP, False)):
            between = range(start + marks_done, start + marks)
            span = sum(
                finished.spans[mark]
                for mark in between
                if not finished.labels[mark].startswith(OUTSIDE_STEPS)
            )
            for open_name in self._open_brackets:
                step.counts[open_name] += span
            marks_done = marks
            if opens:
                self._open_brackets.add(name)
            else:
                self._open_brackets.discard(name)

    def _add_to_totals(self, steps: list[Step]) -> None:
        if steps and self.first_step_s is None:
            self.first_step_s = steps[0].total_s
        steady = []
        for step in steps:
            if step.is_measuring and self._holds_a_long_wait(step):
                step.is_measuring = False
                step.is_steady = True
            if step.is_measuring:
                step.is_steady = False
                self.outside[MEASURING] += step.total_s
            elif not step.is_steady:
                self.warmup.add_steps([step])
            elif step.was_suspended or not step.has_all_marks:
                step.is_steady = False
                self.outside[OTHER] += step.total_s  # Its time cannot be put to phases.
                self.has_lost_steps |= not step.has_all_marks
            else:
                steady.append(step)
        self.steady.add_steps(steady)
        self.stalls.check(steady)

    def _holds_a_long_wait(self, step: Step) -> bool:
        """Tells whether it holds one that is not our doing, which must not be lost with a timed step."""
        mean_s = self.steady.mean_step_s or math.inf
        if step.total_s > step.measuring_at_most_s + _MOST_SLOWED * mean_s:
            return True
        waited_s = sum(span for label, span in step.seconds.items() if label.startswith(("data", OTHER)))
        return waited_s > _LONG_WAIT_S + 2 * mean_s

    def seconds(self) -> Sums:
        """Returns by label the time that the device has got through, and the present label's.

        Safe on any thread.
        """
        seconds = self._seconds_read()
        if not self._is_closed:
            tape = self._tape
            unread_s = clock.now() - tape.started_at - sum(seconds.values())
            label = tape.label if tape.steps else WARMUP
            seconds[label] += max(0.0, min(unread_s, clock.now() - tape.since))
        return seconds

    def _seconds_read(self) -> Sums:
        seconds = self.steady.seconds.copy()
        seconds[WARMUP] += self.warmup.copy().total_s
        for label, span in [*self.outside.copy().items(), *self.open_step.seconds.copy().items()]:
            is_in_first_step = self.first_step_s is None and not label.startswith(OUTSIDE_STEPS)
            seconds[WARMUP if is_in_first_step else label] += span
        return seconds

    def close(self, deadline: clock.Deadline) -> None:
        """Marks the end, and gives the device until `deadline` to get there. The budget then adds up."""
        tape = self._tape
        if tape.is_running:
            tape.end_batch()
        while not (is_all_read := tape.read()) and deadline.left_s:
            deadline.pause()
        self._is_closed = True
        if not is_all_read and tape.device_clock.is_readable():
            self.queued_steps = tape.unread_steps
        # If every mark was read, the time still missing is GPU work queued before the first mark.
        is_from_the_start = (is_all_read and tape.has_last_mark) or not tape.steps
        missing_s = clock.now() - tape.started_at - sum(self._seconds_read().values())
        self.outside[WARMUP if is_from_the_start else OTHER] += max(0.0, missing_s)


def _add_extras(step: Step, batch: Batch) -> None:
    """Adds what few batches have to the step."""
    step.has_all_marks &= batch.has_all_marks
    step.was_suspended |= batch.was_suspended
    if batch.unsplit_s:
        step.seconds[UNSPLIT] += batch.unsplit_s
    if batch.counts:
        if step.counts is None:
            step.counts = new_sums()
        add_to(step.counts, batch.counts)


def _accumulate(step: Step, size: BatchSize, *, is_last: bool) -> None:
    """Adds one of its several batches to a step."""
    step.samples += size.samples
    step.elements = add_up(step.elements, size.elements) if step.batches else size.elements
    step.batches += 1
    if not is_last and step.batches < _MOST_BATCHES_TOLD_APART:
        step.data_so_far_s += (step.seconds.get("data", 0.0),)


def _drop_unreadable_batches(finished: FinishedMarks) -> None:
    """Leaves out each batch with a span that cannot be read.

    One span that is wrong casts doubt on its neighbours.
    """
    end = 0
    for batch in finished.batches:
        start = end
        end += batch.marks
        if min(finished.spans[start:end], default=0.0) < 0:
            finished.spans[start:end] = [0.0] * batch.marks
            batch.has_all_marks = False
