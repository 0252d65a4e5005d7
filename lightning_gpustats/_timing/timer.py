"""The phase timer: a mark is placed wherever the label changes.

The time between two marks is read later, once the device has passed both. So a label is charged only for
the time after the device's earlier work was done.
"""

from collections import deque
from collections.abc import Callable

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
from lightning_gpustats._timing.totals import RunTotals, StepTotals, Sums, add_to, new_sums

# The first step picks kernels and fills the allocator; the next two rebuild DDP's buckets and record graphs.
WARMUP_STEPS = 3
INTRA_STEP = "intra_step_s"
# Marks are read in bulk, since that is cheaper: at a log point, or when this many batches wait, or this long.
_READ_EVERY, _READ_EVERY_S = 16, 0.25
_MAX_PENDING = 1024
_PAUSES = frozenset((RESTART, *OUTSIDE_STEPS))
_PLAIN = frozenset(PHASES)  # In these, a label needs no translation.


class TimedBatch:
    """From one batch's end to the next's. Between marks n and n + 1, the label was `labels[n]`."""

    step: int | None = None
    """The step that it ends, if any."""
    steady = False
    has_all_marks = True
    started_at: int | None = None
    """The index of the mark at the batch-start hooks."""
    spans: list[float]
    """Once the marks are read: each label's seconds on the device."""
    totals: StepTotals | None = None
    """Once the marks are read: those of the step that it ends."""
    stall: Stall | None = None

    def __init__(self, marks: list[Mark], times: list[float]) -> None:
        self.labels: list[str] = []
        self.marks = marks
        self.times = times
        """When the host placed each mark."""
        self.counts = new_sums()
        self.sections: list[tuple[str, Mark, Mark]] = []


class PhaseTimer:
    """For the training thread, and nothing but `close` blocks. Any thread may read the attributes."""

    def __init__(self, marks: MarkSource) -> None:
        self.marks = marks
        self.totals = RunTotals()
        self.label = WARMUP
        self.started_at = self.since = clock.now()
        """When the run began, and when the label last changed."""
        self.moves = 0
        """Grows with any sign of progress."""
        self.steps = 0
        self.step: int | None = None
        """The last that ended, on the loggers' axis."""
        self.steady = self.is_running = self.lost_marks = False
        self.steady_since: float | None = None
        """Since when there have been only steady steps, with no validation, checkpoint or new epoch."""
        self.on_timed: Callable[[TimedBatch], object] = lambda batch: None
        self.on_validation: Callable[[], object] = lambda: None
        """Called when the label becomes "validation"."""
        self.on_mark: Callable[[str], object] | None = None
        """Is given the label that has just ended. A step has a dozen marks, so set it only for a while."""
        self._entered: list[tuple[str, str]] = []
        self._batch = TimedBatch([], [])
        self._pending: deque[TimedBatch] = deque()
        self._read_at = self.since
        self._step_has_all_marks = True
        self._is_step_skipped = self._is_closed = False

    def start(self) -> None:
        """The loop begins. All before it is warm-up."""
        self.totals.outside[WARMUP] += clock.now() - self.started_at
        self.is_running = True
        self.marks.follow_stream()
        self._mark(OTHER)

    def enter(self, label: str | None, key: str | None = None) -> None:
        """Give the time until ``leave(key or label)`` this label. None keeps the present one."""
        present = self.label
        self.moves += 1
        self._entered.append((key or label or "", present))
        if label is not None and (label := label if present in _PLAIN else nested(present, label)) != present:
            self._mark(label)
            if label in _PAUSES:
                self.steady_since = None
                if label == VALIDATION:
                    self.on_validation()

    def leave(self, key: str) -> None:
        """Also ends what was entered since and never left. Does nothing without its `enter`."""
        entered = self._entered
        if not entered or (entered[-1][0] != key and not self.is_inside(key)):
            return
        self.moves += 1
        left, label = entered.pop()
        while left != key:
            left, label = entered.pop()
        if label != self.label:
            self._mark(label)

    def switch(self, label: str, *, was: str | None = None) -> None:
        """Change the label, with nothing to leave. `was` corrects that of the time since the last mark."""
        self.label = was or self.label
        self.enter(label)
        self._entered.pop()

    def disown_batch(self) -> None:
        """The batch under way turns out to be no step's, so its phases become "other"."""
        labels = self._batch.labels
        labels[:] = [label if label.startswith((*OUTSIDE_STEPS, OTHER)) else OTHER for label in labels]

    def is_inside(self, key: str) -> bool:
        return any(entered == key for entered, _ in self._entered)

    def _mark(self, label: str) -> bool:
        batch, ended = self._batch, self.label
        self.label, self.since = label, clock.now()
        if self.on_mark:
            self.on_mark(ended)
        mark = self.marks.place() if len(batch.marks) < MAX_EVENTS else None
        if mark is None:
            batch.has_all_marks = False
            return False
        if batch.marks:
            batch.labels.append(ended)
        batch.marks.append(mark)
        batch.times.append(self.since)
        return True

    @property
    def is_in_step(self) -> bool:
        return not self.label.startswith(OUTSIDE_STEPS)

    def start_batch(self) -> None:
        if self.is_in_step and self._mark(self.label):
            self._batch.started_at = len(self._batch.labels)

    def count(self, name: str, amount: float) -> None:
        """Add to the present step's `StepTotals.counts`."""
        self._batch.counts[name] += amount

    def count_span(self, name: str, start: Mark | None, stop: Mark | None) -> None:
        """Count the seconds between two marks, once they can be read."""
        batch = self._batch
        if start is not None and stop is not None:
            batch.sections.append((name, start, stop))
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
        batch, marked = self._batch, self._mark(self.label)
        self._batch = TimedBatch(batch.marks[-1:], batch.times[-1:])
        self._batch.has_all_marks = marked
        self.moves += 1
        if step is not None:
            self.steps += 1
            self.steady = batch.steady = self.steps > WARMUP_STEPS and not self._is_step_skipped
            self.step = batch.step = step
            self._is_step_skipped = False
            if not self.steady or self.steady_since is None:
                self.steady_since = self.since if self.steady else None
                self.marks.follow_stream()
        if batch.labels or len(self._pending) < _MAX_PENDING:
            self._pending.append(batch)
        # Sections may take any number of events, which must come back soon.
        if len(self._pending) >= _READ_EVERY or batch.sections or self.since - self._read_at > _READ_EVERY_S:
            self.read_marks()

    def read_marks(self) -> bool:
        """Add up all that the device has finished, and tell whether that was everything."""
        pending, self._read_at = self._pending, self.since
        while pending:
            if pending[0].labels and not self.marks.reached(pending[0].marks[-1]):
                return False
            self._add(pending.popleft())
        return True

    def _add(self, batch: TimedBatch) -> None:
        labels, spans = batch.labels, self.marks.spans(batch.marks)
        if len(spans) != len(labels) or (spans and min(spans) < 0):
            spans, batch.has_all_marks = [], False
        batch.spans = spans
        outside, seconds, counts = self.totals.outside, self.totals.step.seconds, self.totals.step.counts
        for label, span in zip(labels, spans, strict=False):
            (seconds if label in _PLAIN or not label.startswith(OUTSIDE_STEPS) else outside)[label] += span
        add_to(counts, batch.counts)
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
            batch.totals = self.totals.end_step(steady=batch.steady, has_all_marks=is_whole)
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
