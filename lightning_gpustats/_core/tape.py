"""The tape: all that the training thread writes down during a step.

Every moment has one label, and a mark is placed wherever the label changes. Placing one only appends to a
list. The marks are read later and in bulk, once the device has passed them, so a label is charged only for
the time after the device's earlier work was done.

A light step has all its marks too, but only the last is placed on the device. The rest are host times.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from operator import itemgetter
from typing import Any

from lightning_gpustats._core.batch_size import BatchSize
from lightning_gpustats._core.clocks import HostClock, Stamp
from lightning_gpustats._core.events import MAX_EVENTS
from lightning_gpustats._core.marks import Batch, Bracket, FinishedMarks, Position, UnreadMarks
from lightning_gpustats._core.moves import Entered, outcome_of
from lightning_gpustats._core.totals import new_sums
from lightning_gpustats._records.labels import (
    MEASURING,
    OTHER,
    OUTSIDE_STEPS,
    PAUSES,
    PHASES,
    WARMUP,
    nested,
)
from lightning_gpustats._util import clock

WARMUP_STEPS = 3
"""The first step picks kernels and fills the allocator. The next two rebuild DDP's buckets and graphs."""

# Besides at each log point, the marks are read once this many wait, or have waited this long.
_READ_EVERY_MARKS = MAX_EVENTS // 4
_READ_EVERY_S = 0.25
_READ_LIGHT_EVERY_S = 1.0

_RECENT_S = 0.0005
"""A mark this recent also serves as a step's end, or as the start of the monitor's own work."""
_NOTABLE_S = 0.002
"""Work of the monitor's own that takes longer is left out of the step."""

_PLAIN_LABELS = frozenset(PHASES)
"""Under these labels `nested` changes nothing, so `enter` skips that call."""

_KEY = itemgetter(0)

Listener = Callable[[str], object]


class Tape:
    """Labels every moment, and places a mark where the label changes.

    For the training thread, and nothing here blocks. Any thread may read the attributes and properties.
    """

    def __init__(self, device_clock: HostClock) -> None:
        self.device_clock = device_clock
        self.started_at = clock.now()
        self.moves = 0
        """Counts the calls that place no mark, so that the hang watch still sees progress."""
        self.is_running = False
        self.is_light = False
        """Whether the step under way is, so far. A pause or a listener ends that."""
        self.put_off: list[Any] = []
        """Flat: a `Move`, its time, and so on. An adapter may extend it in a light step, but by no pause."""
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
        self.skipped_batches = 0
        """Those of the training loader's that the loop has not trained on."""
        self.batches_before_epoch = 0
        self.marks_all_users_code = False
        """Set it where nothing of the user's can run between a step's last mark and its end."""
        self.on_read: Callable[[FinishedMarks], object] = lambda marks: None
        self.on_lightness: Callable[[], object] = lambda: None
        """Is called whenever `is_light` has changed."""
        self.pause_listeners: list[Listener] = []
        """Each is given the label as a validation, a checkpoint or a loader's restart begins."""
        self.read_at = self.started_at
        self.steps_at_read = 0
        self._label = WARMUP
        self._since = self.started_at
        self._mark_listeners: tuple[Listener, ...] = ()
        self._entered: list[Entered] = []
        self._batch = Batch()
        self._unread = UnreadMarks()
        self._is_step_skipped = False
        self._is_reading = False

    @property
    def label(self) -> str:
        return self._open_labels()[-1] if self.put_off else self._label

    @property
    def since(self) -> float:
        """When the loop last moved from one label to another."""
        latest = self.put_off[-1:]
        return latest[0] if latest else self._since

    @property
    def is_in_step(self) -> bool:
        return not self._label.startswith(OUTSIDE_STEPS)

    @property
    def batches_in_epoch(self) -> int:
        return self.batches - self.batches_before_epoch

    def start(self) -> None:
        """Begins the loop. All before it is warm-up."""
        self.is_running = True
        self._mark(OTHER)

    def change_clock(self, device_clock: HostClock) -> None:
        """Replaces the host's clock, on which every mark can be read at once."""
        self.set_light(False)
        if self.is_running:
            self.end_batch()
            self.read()
        self.device_clock = device_clock
        self._unread.forget_last_stamp()
        if self.is_running:
            self._mark(self._label)

    def set_light(self, is_light: bool) -> None:
        """Decides for the rest of the step. None is light while someone listens, or during a pause."""
        is_light = is_light and not self._mark_listeners and self.is_in_step
        if is_light != self.is_light:
            self._catch_up()
            self.is_light = is_light
            self.on_lightness()

    def listen(self, listener: Listener) -> None:
        """Has `listener` told of the label that each mark ends.

        No step is light meanwhile, so listen briefly.
        """
        self.set_light(False)
        if listener not in self._mark_listeners:
            self._mark_listeners += (listener,)

    def stop_listening(self, listener: Listener) -> None:
        self._mark_listeners = tuple([each for each in self._mark_listeners if each != listener])

    # Labels.

    def enter(self, label: str | None, key: str | None = None) -> None:
        """Gives the time until ``leave(key or label)`` this label. None keeps the present one."""
        if self.put_off:
            self._catch_up()
        present = self._label
        self._entered.append((key or label, present))
        if label and present not in _PLAIN_LABELS:
            label = nested(present, label)
        if not label or label == present:
            self.moves += 1
        elif label in PAUSES:
            self._begin_pause(label)
        else:
            self._mark(label)

    def _begin_pause(self, label: str) -> None:
        self.set_light(False)
        self._mark(label)
        self.steady_since = None
        for listener in self.pause_listeners:
            listener(label)

    def leave(self, key: str) -> None:
        """Ends the label that was entered under this key.

        Also ends what was entered since and never left. Does nothing without its `enter`.
        """
        if self.put_off:
            self._catch_up()
        entered = self._entered
        if not entered or entered[-1][0] != key:
            if not self.is_inside(key):
                return
            while entered[-1][0] != key:
                entered.pop()
        label = entered.pop()[1]
        if label == self._label:
            self.moves += 1
        else:
            self._mark(label, is_resumed=True)

    def switch(self, label: str, *, was: str | None = None) -> None:
        """Changes the label, with nothing to leave. `was` corrects that of the time since the last mark."""
        if was:
            self.relabel(was)
        self.enter(label)
        self._entered.pop()

    def relabel(self, label: str) -> None:
        """Corrects the label of the time since the last mark."""
        if self.put_off:
            self._catch_up()
        self._label = label

    @contextmanager
    def under(self, label: str) -> Iterator[None]:
        """Gives a block this label. It is slow, so it is for code that runs seldom."""
        self.enter(label)
        try:
            yield
        finally:
            self.leave(label)

    def is_inside(self, key: str) -> bool:
        self._catch_up()
        return key in map(_KEY, self._entered)

    def _catch_up(self) -> None:
        """Makes the moves that were put off, at their own times."""
        if not self.put_off:
            return
        moves = tuple(self.put_off[::2])
        times = self.put_off[1::2]
        del self.put_off[: 2 * len(moves)]
        if not self.is_light:
            # Only what was entered in a light step still puts its move off, so these all leave.
            for move in moves:
                self.leave(move.key)
            return
        ended, places_a_mark, self._label, entered = outcome_of(self._label, tuple(self._entered), moves)
        self._entered[:] = entered
        if not ended:
            return
        unread = self._unread
        batch = self._batch
        mark_times = list(compress(times, places_a_mark))
        self._since = mark_times[-1]
        if len(unread.stamps) > MAX_EVENTS:
            batch.has_all_marks = False
            return
        unread.labels += ended
        unread.times += mark_times
        unread.stamps += [None] * len(ended)
        batch.marks += len(ended)
        batch.is_light = True

    def _open_labels(self) -> list[str]:
        """Returns the label of the last mark, and then those of the moves that were put off."""
        moves = tuple(self.put_off[::2])
        outcome = outcome_of(self._label, tuple(self._entered), moves)
        return [*outcome.ended, outcome.label]

    def _mark(self, label: str, *, is_resumed: bool = False, on_device: bool = False) -> bool:
        """Ends the present label, and begins this one. Tells whether the mark could be placed."""
        ended = self._label
        self._label = label
        self._since = now = clock.now()
        for listener in self._mark_listeners:
            listener(ended)
        unread = self._unread
        batch = self._batch
        stamp: Stamp | None = None
        is_placed = len(unread.stamps) <= MAX_EVENTS
        if self.is_light and not on_device:
            batch.is_light = True
        elif is_placed:
            stamp = self.device_clock.stamp(ended, "" if is_resumed else label)
            is_placed = stamp is not None
        if not is_placed:
            batch.has_all_marks = False
            return False
        if stamp is not None:
            unread.stamping_s.append(clock.now() - now)
        unread.labels.append(ended)
        unread.times.append(now)
        unread.stamps.append(stamp)
        batch.marks += 1
        return True

    # The monitor's own work.

    def do_own_work(self, work: Callable[[], object]) -> None:
        """Runs work of the monitor's that may take long, as on a large model. No step is charged for it."""
        if self.put_off:
            self._catch_up()
        if self.is_running and clock.now() - self._since > _RECENT_S:
            self._mark(self._label, is_resumed=True)
        work()
        self._leave_out_if_long()

    def _leave_out_if_long(self) -> None:
        """Keeps a long stretch of our own work out of the step.

        All the time since the last mark must be the monitor's.
        """
        if clock.now() - self._since > _NOTABLE_S and self.is_running and self.is_in_step:
            resumed = self._label
            self._label = MEASURING
            self._mark(resumed, is_resumed=True)

    def skip_step(self, *, is_measuring: bool = False, at_most_s: float = math.inf) -> None:
        """Counts the step under way as warm-up.

        With `is_measuring`, it is slow only because of us, and `at_most_s` bounds what we have added.
        """
        self._batch.measuring_at_most_s += at_most_s
        self._batch.is_measuring = is_measuring and (self._batch.is_measuring or not self._is_step_skipped)
        self._is_step_skipped = True

    # Batches.

    def bracket(self, name: str, *, opens: bool) -> None:
        """Begins or ends a stretch whose seconds on the device go into the step's counts, under this name."""
        self._catch_up()
        self._mark(self._label, on_device=True)
        self._batch.brackets += (Bracket(self._batch.marks, name, opens),)

    def count(self, name: str, amount: float) -> None:
        """Adds to the counts of the step under way."""
        batch = self._batch
        if batch.counts is None:
            batch.counts = new_sums()
        batch.counts[name] += amount

    def disown_batch(self) -> None:
        """Turns the phases of the batch under way into "other", since it is no step's."""
        labels = self._unread.labels
        for mark in range(-self._batch.marks, 0):
            if not labels[mark].startswith((*OUTSIDE_STEPS, OTHER)):
                labels[mark] = OTHER

    def end_batch(self, step: int | None = None, size: BatchSize | None = None) -> None:
        """Ends a batch.

        `step` is None while gradients accumulate. A batch that was not trained on has no `size` either.
        """
        if self.put_off:
            self._catch_up()
        batch = self._batch
        unread = self._unread
        is_steady = step is not None and self.steps >= WARMUP_STEPS and not self._is_step_skipped
        has_end = is_steady and not batch.is_light and self._can_end_at_last_mark()
        has_end = has_end or self._mark(self._label, on_device=True)
        batch.size = size
        self._batch = Batch()
        if not has_end:
            self._batch.has_all_marks = False
        if step is not None:
            self.steps += 1
            self.step = batch.step = step
            self.is_steady = batch.is_steady = is_steady
            self.stepped_at = self._since
            self._is_step_skipped = False
            if not (is_steady or batch.is_measuring) or self.steady_since is None:
                self.steady_since = self._since if is_steady else None
        if batch.marks or not unread.is_full_of_empty_batches:
            unread.batches.append(batch)
        longest_s = _READ_LIGHT_EVERY_S if self.is_light else _READ_EVERY_S
        if len(unread.stamps) >= _READ_EVERY_MARKS or self._since - self.read_at > longest_s:
            self.read_after_batch()

    def _can_end_at_last_mark(self) -> bool:
        """Tells whether the last mark is recent enough to end the step too, which saves one CUDA event."""
        return bool(
            self.marks_all_users_code
            and self._label == OTHER
            and self._batch.marks
            and self._batch.has_all_marks
            and not (self._batch.brackets or self._mark_listeners)
            and clock.now() - self._since < _RECENT_S
        )

    # Reading.

    def read_after_batch(self) -> None:
        """Does what `read` does, right after `end_batch`.

        If it takes long, the next step is not charged for it.
        """
        self.read()
        self._leave_out_if_long()

    def read(self) -> bool:
        """Hands `on_read` the batches that the device has finished. Tells whether that was all."""
        if self._is_reading:  # A signal handler has asked for the summary in the middle of a read.
            return False
        try:
            self._is_reading = True
            self.read_at = self.stepped_at if self.is_light else self._since
            self.steps_at_read = self.steps
            if finished := self._unread.take_finished(self.device_clock):
                self.on_read(finished)
            return not self._unread.batches
        finally:
            self._is_reading = False

    @property
    def unread_steps(self) -> int:
        """How many have ended on the host, and have not been read from the device."""
        return sum(batch.step is not None for batch in self._unread.batches)

    def unread_stretches(self) -> list[tuple[Position, Stamp | None]]:
        """Returns the stretches that have not been read.

        Another thread may call it, and can trust the result if the loop has not moved meanwhile.
        """
        return self._unread.stretches(self._open_labels(), self.batches, self.step)

    @property
    def has_last_mark(self) -> bool:
        """Whether the latest batch's end could be marked."""
        return self._batch.has_all_marks
