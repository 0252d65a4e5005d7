"""Folds what is read from the tape into steps, and keeps the run's totals."""

import math
from itertools import pairwise

from lightning_gpustats._core.step import Block, Step
from lightning_gpustats._core.step_stalls import StepStalls
from lightning_gpustats._core.suspensions import SHORTEST_SUSPENSION_S, Suspensions
from lightning_gpustats._core.tape import Batch, Reel, Tape
from lightning_gpustats._core.totals import (
    BATCHES,
    INTRA_STEP,
    SAMPLES,
    Sums,
    Totals,
    add_to,
    add_up,
    new_sums,
)
from lightning_gpustats._records.labels import MEASURING, OTHER, OUTSIDE_STEPS, SUSPENDED, WARMUP
from lightning_gpustats._util import clock

_LONG_WAIT_S = 0.1
_MOST_BATCHES_TOLD_APART = 1024
"""In one step. A loop that never steps must not grow for ever."""


def _new_step() -> Step:
    step = Step()
    step.seconds = new_sums()
    return step


class Ledger:
    """The training thread adds to it. Any thread may call `seconds`, or copy the totals."""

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
        self.open_step = _new_step()
        """The one whose last batch has not been read."""
        self._tape = tape
        self._open_brackets: set[str] = set()
        self._is_closed = False
        self._last_mark_at = tape.started_at

    def begin_loop(self) -> None:
        """All the time before it is warm-up."""
        self.outside[WARMUP] += clock.now() - self._tape.started_at

    def fold(self, reel: Reel) -> Block:
        labels, times, spans, batches = reel
        if spans and min(spans) < 0:
            _drop_unreadable_batches(reel)
        if times:
            if times[-1] - self._last_mark_at >= SHORTEST_SUSPENSION_S:
                self._take_out_suspensions(reel)
            self._last_mark_at = times[-1]
        labels_outside = [label for label in set(labels) if label.startswith(OUTSIDE_STEPS)]
        steps = []
        end = 0
        for batch in batches:
            start = end
            end += batch.marks
            step = self.open_step
            seconds = step.seconds
            for mark in range(start, end):
                seconds[labels[mark]] += spans[mark]
            for label in labels_outside:
                self._move_outside(step, label)
            if batch.brackets or self._open_brackets:
                self._time_brackets(step, batch, reel, start)
            _add_batch(step, batch)
            if batch.step is not None:
                step.number = batch.step
                if batch.is_measuring:
                    step.is_measuring = True
                step.ended_at = times[end - 1] if end else self._tape.since
                self._end_step(step, is_after_warmup=batch.is_steady)
                steps.append(step)
        return Block(steps, labels, times, spans)

    def _take_out_suspensions(self, reel: Reel) -> None:
        """When one began is known only to within a tick. So a step that held one stays out of the figures."""
        batch_of_mark = [batch for batch in reel.batches for _ in range(batch.marks)]
        for mark, (began, ended) in enumerate(pairwise((self._last_mark_at, *reel.times))):
            if ended - began < SHORTEST_SUSPENSION_S:
                continue
            if span := min(self.suspensions.seconds_between(began, ended), reel.spans[mark]):
                reel.spans[mark] -= span
                self.outside[SUSPENDED] += span
                batch_of_mark[mark].was_suspended = not reel.labels[mark].startswith(OUTSIDE_STEPS)

    def _move_outside(self, step: Step, label: str) -> None:
        if span := step.seconds.pop(label, 0.0):
            if step.outside is None:
                step.outside = new_sums()
            step.outside[label] += span
            self.outside[label] += span

    def _time_brackets(self, step: Step, batch: Batch, reel: Reel, start: int) -> None:
        """A bracket may stay open from one batch to the next. Time outside the steps is no part of it."""
        if step.counts is None:
            step.counts = new_sums()
        marks_done = 0
        for marks, name, opens in (*batch.brackets, (batch.marks, INTRA_STEP, False)):
            between = range(start + marks_done, start + marks)
            span = sum(
                reel.spans[mark] for mark in between if not reel.labels[mark].startswith(OUTSIDE_STEPS)
            )
            for open_name in self._open_brackets:
                step.counts[open_name] += span
            marks_done = marks
            if opens:
                self._open_brackets.add(name)
            else:
                self._open_brackets.discard(name)

    def _end_step(self, step: Step, *, is_after_warmup: bool) -> None:
        self.open_step = _new_step()
        step.total_s = sum(step.seconds.values())
        if self.first_step_s is None:
            self.first_step_s = step.total_s
        if step.is_measuring and self._holds_a_long_wait(step):
            step.is_measuring = False
            is_after_warmup = True
        if step.is_measuring:
            self.outside[MEASURING] += step.total_s
            return
        if is_after_warmup and (step.was_suspended or not step.has_all_marks):
            self.outside[OTHER] += step.total_s  # Its time cannot be put to phases.
            self.has_lost_steps |= not step.has_all_marks
            return
        step.is_steady = is_after_warmup
        totals = self.steady if is_after_warmup else self.warmup
        add_to(totals.seconds, step.seconds)
        totals.add_count(SAMPLES, step.samples, step.total_s)
        totals.counts[BATCHES] += step.batches
        if step.counts:
            for name, amount in step.counts.items():
                totals.add_count(name, amount, step.total_s)
        totals.steps += 1
        if is_after_warmup and step.total_s > 0:
            self.stalls.check(step)

    def _holds_a_long_wait(self, step: Step) -> bool:
        """In a loader or a hook, where it is not our doing. It must not be lost with a timed step."""
        waited_s = sum(span for label, span in step.seconds.items() if label.startswith(("data", OTHER)))
        usual_s = self.steady.total_s / self.steady.steps if self.steady.steps else math.inf
        return waited_s > _LONG_WAIT_S + 2 * usual_s

    def seconds(self) -> Sums:
        """By label: the time that the device has got through, and the present label's. Safe on any thread."""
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


def _add_batch(step: Step, batch: Batch) -> None:
    """Adds the batch's counts and size to the step. `fold` adds its time."""
    if not batch.has_all_marks:
        step.has_all_marks = False
    if batch.was_suspended:
        step.was_suspended = True
    if batch.counts:
        if step.counts is None:
            step.counts = new_sums()
        add_to(step.counts, batch.counts)
    if batch.size is None:
        return
    step.samples += batch.size.samples
    step.elements = add_up(step.elements, batch.size.elements) if step.batches else batch.size.elements
    step.batches += 1
    if batch.step is None and step.batches < _MOST_BATCHES_TOLD_APART:
        step.data_so_far_s += (step.seconds.get("data", 0.0),)


def _drop_unreadable_batches(reel: Reel) -> None:
    """One span that is wrong casts doubt on its neighbours."""
    end = 0
    for batch in reel.batches:
        start = end
        end += batch.marks
        if min(reel.spans[start:end], default=0.0) < 0:
            reel.spans[start:end] = [0.0] * batch.marks
            batch.has_all_marks = False
