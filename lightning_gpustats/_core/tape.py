"""The tape: all that the training thread writes down during a step.

Every moment has one label, and a mark is placed wherever the label changes. Placing one only appends to a
list. The marks are read later and in bulk, once the device has passed them, so a label is charged only for
the time after the device's earlier work was done.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, islice
from typing import NamedTuple

from lightning_gpustats._core.batch_size import BatchSize
from lightning_gpustats._core.clocks import HostClock, Stamp
from lightning_gpustats._core.events import MAX_EVENTS
from lightning_gpustats._core.totals import Sums, new_sums
from lightning_gpustats._records.labels import (
    MEASURING,
    OTHER,
    OUTSIDE_STEPS,
    PHASES,
    RESTART,
    WARMUP,
    nested,
)
from lightning_gpustats._util import clock

WARMUP_STEPS = 3
"""The first step picks kernels and fills the allocator. The next two rebuild DDP's buckets and graphs."""

# Besides at each log point, the marks are read once this many wait, or have waited this long.
_READ_EVERY_MARKS = MAX_EVENTS // 6
_READ_EVERY_S = 0.25
_MOST_UNREAD_BATCHES = 1024
_RECENT_S = 0.0005
"""A mark this recent also serves as a step's end. The little that lies between counts in the next step."""
_NOTABLE_S = 0.002
"""Work of the monitor's own that takes longer is left out of the step."""
_PAUSES = frozenset((RESTART, *OUTSIDE_STEPS))
_PLAIN_LABELS = frozenset(PHASES)
"""Under these labels `nested` changes nothing, so `enter` skips that call."""

Listener = Callable[[str], object]


class Bracket(NamedTuple):
    """One end of a named stretch, such as a `section`, that may hold several labels."""

    marks: int
    """How many marks its batch had, with this one."""
    name: str
    opens: bool


class Batch:
    """The part of the tape from one batch's end to the next's."""

    step: int | None = None
    """The step that it ends, if any."""
    is_steady = False
    size: BatchSize | None = None
    """None for a batch that no step has trained on."""
    has_all_marks = True
    was_suspended = False
    is_measuring = False
    counts: Sums | None = None
    brackets: tuple[Bracket, ...] = ()
    marks = 0
    """How many it has."""


class Reel(NamedTuple):
    """Whole batches that the device has finished. The first three fields have an entry for each mark."""

    labels: Sequence[str]
    times: Sequence[float]
    """When the host placed the mark."""
    spans: list[float]
    """The device's seconds since the mark before. Negative where they could not be read."""
    batches: list[Batch]


class Position(NamedTuple):
    """A stretch between two marks."""

    batches: int
    """How many were trained on before its own."""
    order: int
    """Rises with each forward and backward of its batch, and after each. It is the same on all ranks."""
    label: str
    step: int | None


class Tape:
    """For the training thread, and nothing here blocks. Any thread may read the attributes."""

    def __init__(self, device_clock: HostClock) -> None:
        self.device_clock = device_clock
        self.label = WARMUP
        self.started_at = clock.now()
        self.since = self.started_at
        """When the last mark was placed."""
        self.moves = 0
        """Counts the calls that place no mark, so that the hang watch still sees progress."""
        self.is_running = False
        self.steps = 0
        self.step: int | None = None
        """The last that ended, on the loggers' axis."""
        self.stepped_at = self.started_at
        self.is_steady = False
        """Whether that step came after warm-up."""
        self.steady_since: float | None = None
        """Since when there have been only steady steps, with no validation, checkpoint or new epoch."""
        self.batches = 0
        """A validation's batches in the middle of a fit are not counted."""
        self.batches_before_epoch = 0
        self.marks_all_users_code = False
        """Set it where nothing of the user's can run between a step's last mark and its end."""
        self.on_read: Callable[[Reel], object] = lambda reel: None
        self.pause_listeners: list[Listener] = []
        """Each is given the label as a validation, a checkpoint or a loader's restart begins."""
        self._mark_listeners: tuple[Listener, ...] = ()
        self._entered: list[tuple[str | None, str]] = []
        """For each `enter` that has not been left: its key, and the label to go back to."""
        self._batch = Batch()
        # The marks that have not been read. These three lists have an entry for each, oldest first.
        self._labels: list[str] = []
        self._times: list[float] = []
        self._stamps: list[Stamp] = []
        self._unread: deque[Batch] = deque()
        self._last_read: list[Stamp] = []
        """The stamp of the last mark that was read. Empty before the first."""
        self._read_at = self.started_at
        self._is_step_skipped = False
        self._is_reading = False

    @property
    def is_in_step(self) -> bool:
        return not self.label.startswith(OUTSIDE_STEPS)

    @property
    def batches_in_epoch(self) -> int:
        return self.batches - self.batches_before_epoch

    def start(self) -> None:
        """The loop begins. All before it is warm-up."""
        self.is_running = True
        self._mark(OTHER)

    def change_clock(self, device_clock: HostClock) -> None:
        """From the host's, on which every mark can be read at once."""
        if self.is_running:
            self.end_batch()
            self.read()
        self.device_clock = device_clock
        self._last_read = []
        if self.is_running:
            self._mark(self.label)

    def listen(self, listener: Listener) -> None:
        """It is given the label that each mark ends. A step has ten marks, so listen only for a while."""
        if listener not in self._mark_listeners:
            self._mark_listeners += (listener,)

    def stop_listening(self, listener: Listener) -> None:
        self._mark_listeners = tuple(each for each in self._mark_listeners if each != listener)

    def enter(self, label: str | None, key: str | None = None) -> None:
        """Gives the time until ``leave(key or label)`` this label. None keeps the present one."""
        present = self.label
        self._entered.append((key or label, present))
        if label and present not in _PLAIN_LABELS:
            label = nested(present, label)
        if not label or label == present:
            self.moves += 1
            return
        self._mark(label)
        if label in _PAUSES:
            self.steady_since = None
            for listener in self.pause_listeners:
                listener(label)

    def leave(self, key: str) -> None:
        """Also ends what was entered since and never left. Does nothing without its `enter`."""
        entered = self._entered
        if not entered or entered[-1][0] != key:
            if not self.is_inside(key):
                return
            while entered[-1][0] != key:
                entered.pop()
        label = entered.pop()[1]
        if label == self.label:
            self.moves += 1
        else:
            self._mark(label, is_resumed=True)

    def switch(self, label: str, *, was: str | None = None) -> None:
        """Changes the label, with nothing to leave. `was` corrects that of the time since the last mark."""
        self.label = was or self.label
        self.enter(label)
        self._entered.pop()

    @contextmanager
    def under(self, label: str) -> Iterator[None]:
        """For code that runs seldom."""
        self.enter(label)
        try:
            yield
        finally:
            self.leave(label)

    def do_own_work(self, work: Callable[[], object]) -> None:
        """For work of the monitor's that may take long, as on a large model. No step is charged for that."""
        if self.is_running:
            self._mark(self.label, is_resumed=True)
        work()
        self._leave_out_if_long()

    def _leave_out_if_long(self) -> None:
        """All the time since the last mark must be the monitor's."""
        if clock.now() - self.since > _NOTABLE_S and self.is_running and self.is_in_step:
            resumed = self.label
            self.label = MEASURING
            self._mark(resumed, is_resumed=True)

    def is_inside(self, key: str) -> bool:
        return any(entered == key for entered, _ in self._entered)

    def _mark(self, label: str, *, is_resumed: bool = False) -> bool:
        """Ends the present label, and begins this one. Tells whether the mark could be placed."""
        ended = self.label
        self.label = label
        self.since = now = clock.now()
        for listener in self._mark_listeners:
            listener(ended)
        begun = "" if is_resumed else label
        stamp = self.device_clock.stamp(ended, begun) if len(self._stamps) <= MAX_EVENTS else None
        if stamp is None:
            self._batch.has_all_marks = False
            return False
        self._labels.append(ended)
        self._times.append(now)
        self._stamps.append(stamp)
        self._batch.marks += 1
        return True

    def bracket(self, name: str, *, opens: bool) -> None:
        """Begins or ends a stretch whose seconds on the device go into the step's counts, under this name."""
        self._mark(self.label)
        self._batch.brackets += (Bracket(self._batch.marks, name, opens),)

    def count(self, name: str, amount: float) -> None:
        """Adds to the counts of the step under way."""
        batch = self._batch
        if batch.counts is None:
            batch.counts = new_sums()
        batch.counts[name] += amount

    def skip_step(self, *, is_measuring: bool = False) -> None:
        """Counts the step under way as warm-up. With `is_measuring`, it is slow only because of us."""
        self._batch.is_measuring = is_measuring and (self._batch.is_measuring or not self._is_step_skipped)
        self._is_step_skipped = True

    def disown_batch(self) -> None:
        """The batch under way turns out to be no step's, so its phases become "other"."""
        for mark in range(-self._batch.marks, 0):
            if not self._labels[mark].startswith((*OUTSIDE_STEPS, OTHER)):
                self._labels[mark] = OTHER

    def end_batch(self, step: int | None = None, size: BatchSize | None = None) -> None:
        """`step` is None while gradients accumulate. A batch that was not trained on has no `size` either."""
        batch = self._batch
        is_steady = step is not None and self.steps >= WARMUP_STEPS and not self._is_step_skipped
        has_end = (is_steady and self._can_end_at_last_mark()) or self._mark(self.label)
        batch.size = size
        self._batch = Batch()
        if not has_end:
            self._batch.has_all_marks = False
        if step is not None:
            self.steps += 1
            self.step = batch.step = step
            self.is_steady = batch.is_steady = is_steady
            self.stepped_at = self.since
            self._is_step_skipped = False
            if not (is_steady or batch.is_measuring) or self.steady_since is None:
                self.steady_since = self.since if is_steady else None
        if batch.marks or len(self._unread) < _MOST_UNREAD_BATCHES:
            self._unread.append(batch)
        if len(self._stamps) >= _READ_EVERY_MARKS or self.since - self._read_at > _READ_EVERY_S:
            self.read()
            self._leave_out_if_long()

    def _can_end_at_last_mark(self) -> bool:
        """Whether the last mark is recent enough to end the step too, which saves one CUDA event."""
        return bool(
            self.marks_all_users_code
            and self.label == OTHER
            and self._batch.marks
            and self._batch.has_all_marks
            and not (self._batch.brackets or self._mark_listeners)
            and clock.now() - self.since < _RECENT_S
        )

    def read(self) -> bool:
        """Hands `on_read` the batches that the device has finished. Tells whether that was all."""
        if self._is_reading:  # A signal handler has asked for the summary in the middle of a read.
            return False
        try:
            self._is_reading = True
            self._read_at = self.since
            if batches := self._take_finished():
                self.on_read(self._reel_of(batches))
            return not self._unread
        finally:
            self._is_reading = False

    def _take_finished(self) -> list[Batch]:
        unread = self._unread
        has_passed = self.device_clock.has_passed
        marks = sum([batch.marks for batch in unread])
        if not marks or has_passed(self._stamps[marks - 1]):
            finished = list(unread)
            unread.clear()
            return finished
        finished = []
        marks = 0
        while unread and (not unread[0].marks or has_passed(self._stamps[marks + unread[0].marks - 1])):
            marks += unread[0].marks
            finished.append(unread.popleft())
        return finished

    def _reel_of(self, batches: list[Batch]) -> Reel:
        marks = sum([batch.marks for batch in batches])
        if not marks:
            return Reel((), (), [], batches)
        labels = self._labels[:marks]
        times = self._times[:marks]
        stamps = self._stamps[:marks]
        del self._labels[:marks], self._times[:marks], self._stamps[:marks]
        ends = accumulate((batch.marks for batch in batches), initial=len(self._last_read) - 1)
        spans = self.device_clock.spans_by_batch([*self._last_read, *stamps], (max(0, end) for end in ends))
        if not self._last_read:
            spans.insert(0, 0.0)  # The first mark of all ends nothing that the device has timed.
        self._last_read = [stamps[-1]]
        return Reel(labels, times, spans, batches)

    @property
    def unread_steps(self) -> int:
        """How many have ended on the host, and have not been read from the device."""
        return sum(batch.step is not None for batch in self._unread)

    def unread_stretches(self) -> list[tuple[Position, Stamp]]:
        """Returns each with the stamp that ends it. The last is the present one, whose stamp is None.

        Another thread may call it, and can trust the result if the loop has not moved meanwhile.
        """
        marks = zip([*self._labels, self.label], [*self._stamps, None], strict=False)
        ended = list(self._unread.copy())
        batches = self.batches - sum(batch.size is not None for batch in ended)
        step = None if self.step is None else self.step + 1 - sum(batch.step is not None for batch in ended)
        stretches = []
        for batch in [*ended, None]:
            passes = 0
            in_pass = None
            for label, stamp in islice(marks, batch.marks if batch else None):
                # A section or a hook that only some ranks have may cut a pass in two.
                if label != in_pass and label in ("forward", "backward"):
                    passes += 1
                    in_pass = label
                order = 2 * passes + (label != in_pass)
                stretches.append((Position(batches, order, label, step), stamp))
            if batch:
                batches += batch.size is not None
                step = step if batch.step is None else batch.step + 1
        return stretches

    @property
    def has_last_mark(self) -> bool:
        """False where the latest batch's end could not be marked."""
        return self._batch.has_all_marks
