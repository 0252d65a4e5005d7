"""The marks that the tape has placed, from then until the device has passed them and they are read."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate, islice
from operator import attrgetter
from typing import NamedTuple

from lightning_gpustats._core.batch_size import BatchSize
from lightning_gpustats._core.clocks import HostClock, Stamp
from lightning_gpustats._core.totals import Sums
from lightning_gpustats._records.labels import UNSPLIT

_MOST_UNREAD_BATCHES = 1024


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
    measuring_at_most_s = 0.0
    counts: Sums | None = None
    brackets: tuple[Bracket, ...] = ()
    marks = 0
    """How many it has."""
    is_light = False
    """Whether some of its marks were placed on the host alone."""
    unsplit_s = 0.0
    """The GPU's time in it that belongs to none of its marks, since its label is not known."""
    doubt_s = 0.0
    """How much of its time may have been given to the wrong label."""


class FinishedMarks(NamedTuple):
    """Whole batches that the device has finished. The labels, times and spans are one for each mark."""

    labels: Sequence[str]
    """The label that the mark ended."""
    times: Sequence[float]
    """When the host placed it."""
    stamped: Sequence[int]
    """The places of those that the device has timed. Each batch's last is one of them."""
    stamping_s: dict[int, float]
    """By those places, how long the host took to place the mark. The device may get it that much late."""
    spans: list[float]
    """The device's seconds since the stamped mark before. 0 for the others, and negative if unreadable."""
    batches: list[Batch]


class Position(NamedTuple):
    """A stretch between two marks on the device."""

    batches: int
    """How many were trained on before its own."""
    order: int
    """Rises with each forward and backward of its batch, and after each. It is the same on all ranks."""
    label: str
    step: int | None


class UnreadMarks:
    """The marks that have not been read.

    The tape appends to the three lists itself, which have an entry for each mark, oldest first.
    """

    def __init__(self) -> None:
        self.labels: list[str] = []
        self.times: list[float] = []
        self.stamps: list[Stamp | None] = []
        """None for a mark that was placed on the host alone."""
        self.stamping_s: list[float] = []
        """Only for the marks that have a stamp."""
        self.batches: deque[Batch] = deque()
        """Those that have ended."""
        self._last_read: list[Stamp] = []
        """The stamp of the last mark that was read. Empty before the first."""

    @property
    def is_full_of_empty_batches(self) -> bool:
        return len(self.batches) >= _MOST_UNREAD_BATCHES

    def forget_last_stamp(self) -> None:
        """Starts afresh, for another clock."""
        self._last_read = []

    def take_finished(self, device_clock: HostClock) -> FinishedMarks | None:
        """Removes the batches that the device has finished, and returns them. Does not block."""
        batches = self._pop_finished(device_clock)
        if not batches:
            return None
        count = sum(map(attrgetter("marks"), batches))
        labels = self.labels[:count]
        times = self.times[:count]
        stamps = self.stamps[:count]
        del self.labels[:count], self.times[:count], self.stamps[:count]
        stamped = [place for place, stamp in enumerate(stamps) if stamp is not None]
        stamping_s = dict(zip(stamped, self.stamping_s, strict=False))
        del self.stamping_s[: len(stamped)]
        if len(stamped) == count:
            spans = self._spans(device_clock, stamps, batches)
        else:
            spans = [0.0] * count
            timed = self._spans(device_clock, [stamps[place] for place in stamped], batches=None)
            for place, span in zip(stamped, timed, strict=True):
                spans[place] = span
        return FinishedMarks(labels, times, stamped, stamping_s, spans, batches)

    def _pop_finished(self, device_clock: HostClock) -> list[Batch]:
        unread = self.batches
        if self._has_passed(device_clock, sum(map(attrgetter("marks"), unread))):
            finished = list(unread)
            unread.clear()
            return finished
        # The last batch is known to be under way. Most often it is the only one.
        ends = list(accumulate(map(attrgetter("marks"), unread)))
        passed = 0
        waiting = len(ends) - 1
        tried = waiting - 1
        while passed < waiting:
            if self._has_passed(device_clock, ends[tried]):
                passed = tried + 1
            else:
                waiting = tried
            tried = (passed + waiting) // 2
        return [unread.popleft() for _ in range(passed)]

    def _has_passed(self, device_clock: HostClock, marks: int) -> bool:
        """Tells whether the device is through this many of the marks."""
        for place in range(marks - 1, -1, -1):
            if self.stamps[place] is not None:
                return device_clock.has_passed(self.stamps[place])
        return True

    def _spans(
        self, device_clock: HostClock, stamps: list[Stamp], batches: list[Batch] | None
    ) -> list[float]:
        """Returns the seconds up to each stamp. `batches` tells their batches apart, if all are stamped."""
        if not stamps:
            return []
        before = self._last_read
        self._last_read = [stamps[-1]]
        counts = [len(stamps)] if batches is None else map(attrgetter("marks"), batches)
        ends = [max(0, end) for end in accumulate(counts, initial=len(before) - 1)]
        spans = device_clock.spans_by_batch([*before, *stamps], ends)
        # The first mark of all ends nothing that the device has timed.
        return spans if before else [0.0, *spans]

    def stretches(
        self, open_labels: Sequence[str], batches: int, step: int | None
    ) -> list[tuple[Position, Stamp | None]]:
        """Returns each stretch with the stamp that ends it. The last is the present one, which has none.

        `open_labels` are those since the last mark in the lists. `batches` and `step` are the host's.
        """
        labels = [*self.labels, *open_labels]
        stamps = [*self.stamps, *[None] * len(open_labels)]
        marks = enumerate(zip(labels, stamps, strict=False), 1)
        ended = list(self.batches.copy())
        batches -= sum(batch.size is not None for batch in ended)
        step = None if step is None else step + 1 - sum(batch.step is not None for batch in ended)
        stretches = []
        in_stretch = set()
        for batch in [*ended, None]:
            passes = 0
            in_pass = None
            for number, (label, stamp) in islice(marks, batch.marks if batch else None):
                # A section or a hook that only some ranks have may cut a pass in two.
                if label != in_pass and label in ("forward", "backward"):
                    passes += 1
                    in_pass = label
                in_stretch.add(label)
                if stamp is not None or number == len(labels):
                    order = 2 * passes + (label != in_pass)
                    known_label = label if len(in_stretch) == 1 else UNSPLIT
                    stretches.append((Position(batches, order, known_label, step), stamp))
                    in_stretch.clear()
            if batch:
                batches += batch.size is not None
                step = step if batch.step is None else batch.step + 1
        return stretches
