"""The phase timer: a mark is placed wherever the label changes.

The time between two marks is read later, once the device has passed both. So a label is charged only for
the time after the device's earlier work was done.
"""

from collections import deque
from collections.abc import Callable, Sequence

from lightning_gpustats._base import clock
from lightning_gpustats._records.evidence import Stall
from lightning_gpustats._records.phases import (
    OTHER,
    OUTSIDE_STEPS,
    PHASES,
    RESTART,
    VALIDATION,
    WARMUP,
    nested,
)
from lightning_gpustats._timing.marks import MAX_EVENTS, Mark, MarkSource
from lightning_gpustats._timing.totals import RunTotals, StepTotals, Sums

# The first step picks kernels and fills the allocator; the next two rebuild DDP's buckets and record graphs.
WARMUP_STEPS = 3
INTRA_STEP = "intra_step_s"
# Marks are read in bulk, since that is cheaper: at a log point, or when this many wait, or this long.
_READ_EVERY_MARKS, _READ_EVERY_S = MAX_EVENTS // 6, 0.25
_MAX_PENDING = 1024
# A mark this recent also serves as a batch's end. The little that lies between counts in the next step.
_RECENT_S = 0.0005
_PAUSES = frozenset((RESTART, *OUTSIDE_STEPS))
_PLAIN = frozenset(PHASES)  # In these, a label needs no translation.


Entry = tuple[str, float, Mark]
"""A mark, with the label that it ended and the time at which the host placed it."""


class TimedBatch:
    """From one batch's end to the next's. Between marks n and n + 1, the label was `labels[n]`."""

    step: int | None = None
    """The step that it ends, if any."""
    steady = False
    has_all_marks = True
    started_at: int | None = None
    """The index of the mark at the batch-start hooks."""
    sections: tuple[tuple[str, Mark, Mark], ...] = ()
    # These are there once the marks are read.
    labels: Sequence[str] = ()
    times: Sequence[float] = ()
    """When the host placed each mark."""
    spans: Sequence[float] = ()
    """Each label's seconds on the device."""
    stall: Stall | None = None

    def __init__(self, entries: list[Entry], totals: StepTotals) -> None:
        self.entries = entries
        self.totals = totals
        """Those of its step, which are whole once the step's last batch is read."""


class PhaseTimer:
    """For the training thread, and nothing but `close` blocks. Any thread may read the attributes."""

    def __init__(self, marks: MarkSource) -> None:
        self.marks = marks
        self.totals = RunTotals()
        self.label = WARMUP
        self.started_at = self.since = clock.now()
        """When the run began, and when the label last changed."""
        self.moves = 0
        """Grows with the signs of progress that place no mark."""
        self.steps = self.batches = self.batches_before_epoch = 0
        """A validation's batches in the middle of a fit are not counted."""
        self.step: int | None = None
        """The last that ended, on the loggers' axis."""
        self.steady = self.is_running = self.lost_marks = False
        self.marks_all_users_code = False
        """Set where nothing of the user's can run between a step's last mark and its end."""
        self.steady_since: float | None = None
        """Since when there have been only steady steps, with no validation, checkpoint or new epoch."""
        self.on_timed: Callable[[TimedBatch], object] = lambda batch: None
        self.on_validation: Callable[[], object] = lambda: None
        """Called when the label becomes "validation"."""
        self.on_mark: Callable[[str], object] | None = None
        """Is given the label that has just ended. A step has a dozen marks, so set it only for a while."""
        self._entered: list[tuple[str | None, str]] = []
        self._batch = TimedBatch([], StepTotals())
        self._pending: deque[TimedBatch] = deque()
        self._read_at = self.since
        self._step_has_all_marks = True
        self._is_step_skipped = self._is_closed = self._is_reading = False

    def start(self) -> None:
        """The loop begins. All before it is warm-up."""
        self.totals.outside[WARMUP] += clock.now() - self.started_at
        self.is_running = True
        self.marks.follow_stream()
        self._mark(OTHER)

    def enter(self, label: str | None, key: str | None = None) -> None:
        """Give the time until ``leave(key or label)`` this label. None keeps the present one."""
        present = self.label
        self._entered.append((key or label, present))
        if label and present not in _PLAIN:
            label = nested(present, label)
        if label and label != present:
            self._mark(label)
            if label in _PAUSES:
                self.steady_since = None
                if label == VALIDATION:
                    self.on_validation()
        else:
            self.moves += 1

    def leave(self, key: str) -> None:
        """Also ends what was entered since and never left. Does nothing without its `enter`."""
        entered = self._entered
        if not (entered and entered[-1][0] == key):
            if not self.is_inside(key):
                return
            while entered[-1][0] != key:
                entered.pop()
        label = entered.pop()[1]
        if label != self.label:
            self._mark(label)
        else:
            self.moves += 1

    def switch(self, label: str, *, was: str | None = None) -> None:
        """Change the label, with nothing to leave. `was` corrects that of the time since the last mark."""
        self.label = was or self.label
        self.enter(label)
        self._entered.pop()

    def disown_batch(self) -> None:
        """The batch under way turns out to be no step's, so its phases become "other"."""
        entries, kept = self._batch.entries, (*OUTSIDE_STEPS, OTHER)
        entries[:] = [(label if label.startswith(kept) else OTHER, at, mark) for label, at, mark in entries]

    def is_inside(self, key: str) -> bool:
        return any(entered == key for entered, _ in self._entered)

    def _mark(self, label: str) -> bool:
        ended, entries = self.label, self._batch.entries
        self.label = label
        self.since = now = clock.now()
        if self.on_mark:
            self.on_mark(ended)
        if len(entries) < MAX_EVENTS and (mark := self.marks.place()) is not None:
            entries.append((ended, now, mark))
            return True
        self._batch.has_all_marks = False
        return False

    @property
    def batches_in_epoch(self) -> int:
        return self.batches - self.batches_before_epoch

    @property
    def is_in_step(self) -> bool:
        return not self.label.startswith(OUTSIDE_STEPS)

    def start_batch(self) -> None:
        if self.is_in_step and self._mark(self.label):
            self._batch.started_at = len(self._batch.entries) - 1

    @property
    def counts(self) -> Sums:
        """The present step's `StepTotals.counts`, to add to."""
        return self._batch.totals.counts

    def count_span(self, name: str, start: Mark | None, stop: Mark | None) -> None:
        """Count the seconds between two marks, once they can be read."""
        batch = self._batch
        if start is not None and stop is not None:
            batch.sections += ((name, start, stop),)
            return
        batch.has_all_marks = False
        for mark in (start, stop):
            if mark is not None:
                self.marks.release(mark)

    def skip_step(self) -> None:
        """Count the present step as warm-up."""
        self._is_step_skipped = True

    def end_batch(self, step: int | None = None) -> None:
        """`step` is None while gradients accumulate, and for a batch of a validation in mid-fit."""
        batch = self._batch
        is_steady = step is not None and self.steps >= WARMUP_STEPS and not self._is_step_skipped
        has_end = (is_steady and self._can_end_at_last_mark()) or self._mark(self.label)
        self._batch = TimedBatch(batch.entries[-1:], batch.totals if step is None else StepTotals())
        self._batch.has_all_marks = has_end
        if step is not None:
            self.steps += 1
            self.steady = batch.steady = is_steady
            self.step = batch.step = step
            self._is_step_skipped = False
            if not self.steady or self.steady_since is None:
                self.steady_since = self.since if self.steady else None
                self.marks.follow_stream()
        if len(batch.entries) > 1 or len(self._pending) < _MAX_PENDING:
            self._pending.append(batch)
        # Sections may take any number of events, which must come back soon.
        many_wait = len(self._pending) * len(batch.entries) >= _READ_EVERY_MARKS
        if many_wait or batch.sections or self.since - self._read_at > _READ_EVERY_S:
            self.read_marks()

    def _can_end_at_last_mark(self) -> bool:
        """That saves a mark in each step."""
        batch = self._batch
        return (
            self.marks_all_users_code
            and clock.now() - self.since < _RECENT_S
            and self.label == OTHER
            and batch.has_all_marks
            and len(batch.entries) > 1
            and batch.started_at is None
            and not (batch.sections or self.on_mark)
        )

    def read_marks(self) -> bool:
        """Add up all that the device has finished, and tell whether that was everything."""
        if self._is_reading:  # A signal handler has asked for the summary in the middle of a read.
            return False
        try:
            self._is_reading = True
            return self._read_finished_batches()
        finally:
            self._is_reading = False

    def _read_finished_batches(self) -> bool:
        pending = self._pending
        self._read_at = self.since
        is_all = bool(pending and pending[-1].entries) and self.marks.reached(pending[-1].entries[-1][2])
        while pending:
            if not (is_all or len(pending[0].entries) < 2 or self.marks.reached(pending[0].entries[-1][2])):
                return False
            self._add(pending.popleft())
        return True

    def _add(self, batch: TimedBatch) -> None:
        ended, batch.times, marks = zip(*batch.entries, strict=True) if batch.entries else ((), (), ())
        labels, spans = ended[1:], self.marks.spans(marks)
        if len(spans) != len(labels) or (spans and min(spans) < 0):
            spans, batch.has_all_marks = [], False
        batch.labels, batch.spans, self.totals.step = labels, spans, batch.totals
        seconds, counts = batch.totals.seconds, batch.totals.counts
        for label, span in zip(labels, spans, strict=False):
            seconds[label] += span
        for label in seconds.keys() - _PLAIN:
            if label.startswith(OUTSIDE_STEPS):
                self.totals.outside[label] += seconds.pop(label)
        if (start := batch.started_at) is not None:
            inside = zip(labels[start:], spans[start:], strict=False)
            counts[INTRA_STEP] += sum(span for label, span in inside if not label.startswith(OUTSIDE_STEPS))
        for name, first, last in batch.sections:
            if batch.has_all_marks:  # Otherwise it may have ended after the last mark.
                counts[name] += sum(self.marks.spans((first, last)))
            else:
                self.marks.release(first)
            self.marks.release(last)
        self._step_has_all_marks &= batch.has_all_marks
        if batch.step is not None:
            is_whole, self._step_has_all_marks = self._step_has_all_marks, True
            self.totals.end_step(steady=batch.steady, has_all_marks=is_whole)
            self.lost_marks |= batch.steady and not is_whole
            batch.steady &= is_whole
        self.on_timed(batch)

    def seconds(self) -> Sums:
        """By label: the time that the device has got through, and the present label's. Safe on any thread."""
        seconds = self.totals.seconds()
        if not self._is_closed:
            unread_s = clock.now() - self.started_at - sum(seconds.values())
            label = self.label if self.steps else WARMUP
            seconds[label] += max(0.0, min(unread_s, clock.now() - self.since))
        return seconds

    def close(self, deadline: clock.Deadline) -> None:
        """Mark the end, and give the device until `deadline` to get there."""
        if self.is_running:
            self.end_batch()
        while not (is_all_read := self.read_marks()) and deadline.left_s:
            deadline.pause()
        self._is_closed = True
        # With all marks read, the rest is the device's backlog before the first, and the clocks' drift.
        label = WARMUP if (is_all_read and self._batch.has_all_marks) or not self.steps else OTHER
        unseen_s = clock.now() - self.started_at - sum(self.totals.seconds().values())
        self.totals.outside[label] += max(0.0, unseen_s)
