"""The step clock: every moment of a run has one label, and a mark is placed where the label changes.

The time between two marks is read from the timeline later, once the device has passed both. So a
stretch is charged only for the time after the device's earlier work was done.
"""

from collections import deque
from typing import NamedTuple

from lightning_gpustats._timing.ledger import CHECKPOINT, OTHER, OUTSIDE_STEPS, VALIDATION, Interval, Ledger
from lightning_gpustats._timing.timeline import MAX_EVENTS, Stamp, Timeline

# Marks are read in bulk, since that is cheaper: at a log point, or when this many stretches wait.
_READ_EVERY = 16
_MAX_WAITING = 1024


class _Stretch(NamedTuple):
    """One batch; or several steps, where their fine phases are not marked."""

    labels: list[str]
    stamps: list[Stamp]
    """One more than `labels`. The first is the last of the stretch before."""
    started_at: int | None
    """The index of the mark at the batch-start hooks, if there is one."""
    sections: list[tuple[str, Stamp, Stamp]]
    host_sections: dict[str, float] | None
    samples: float
    steps: int
    """How many ended in it."""
    steady: bool
    whole: bool
    in_full: bool


class StepClock:
    """For the training thread alone. Nothing here blocks."""

    def __init__(self, timeline: Timeline, ledger: Ledger) -> None:
        self.timeline = timeline
        self.label = OTHER
        self.intervals: deque[Interval] = deque()
        """The log intervals whose times are known, for the owner to take."""
        self.lost_marks = False
        self.in_full = True
        """Whether this step's fine phases are marked. Change it between steps only."""
        self._ledger = ledger
        self._stamp = timeline.stamp
        self._frames: list[tuple[str, str]] = []
        self._labels: list[str] = []
        self._stamps: list[Stamp] = []
        self._started_at: int | None = None
        self._sections: list[tuple[str, Stamp, Stamp]] = []
        self._whole = True
        self._step_is_whole = True
        self._waiting: deque[_Stretch | int] = deque()
        self._cuts_waiting = 0
        self._mark(OTHER)

    def enter(self, key: str, label: str | None) -> None:
        """Give the time until ``leave(key)`` this label. None keeps the present one."""
        present = self.label
        self._frames.append((key, present))
        if label is None or label == present:
            return
        if present not in OUTSIDE_STEPS or (present, label) == (VALIDATION, CHECKPOINT):
            self._mark(label)

    def leave(self, key: str) -> None:
        """Also ends what was entered since and never left. Does nothing without its `enter`."""
        frames = self._frames
        if not frames or (frames[-1][0] != key and not self.is_inside(key)):
            return
        left, label = frames.pop()
        while left != key:
            left, label = frames.pop()
        if label != self.label:
            self._mark(label)

    def is_inside(self, key: str) -> bool:
        return any(entered == key for entered, _ in self._frames)

    def _mark(self, label: str) -> bool:
        stamps = self._stamps
        stamp = self._stamp() if len(stamps) < MAX_EVENTS else None
        ended, self.label = self.label, label
        if stamp is None:
            self._whole = False
            return False
        if stamps:
            self._labels.append(ended)
        stamps.append(stamp)
        return True

    def start_batch(self) -> None:
        if self.label not in OUTSIDE_STEPS and self._mark(self.label):
            self._started_at = len(self._labels)

    def add_section(self, name: str, start: Stamp | None, stop: Stamp | None) -> None:
        if start is not None and stop is not None:
            self._sections.append((name, start, stop))
            return
        self._whole = False
        for stamp in (start, stop):
            if stamp is not None:
                self.timeline.release(stamp)

    def end_stretch(
        self, samples: float, host_sections: dict[str, float] | None, *, steps: int, steady: bool
    ) -> None:
        marked = self._mark(self.label)
        has_sections = bool(self._sections)  # They may take any number of events, which must come back soon.
        if self._labels or len(self._waiting) < _MAX_WAITING:
            marks = (self._labels, self._stamps, self._started_at, self._sections, host_sections)
            self._waiting.append(_Stretch(*marks, samples, steps, steady, self._whole, self.in_full))
        self._labels, self._stamps, self._started_at, self._sections = [], self._stamps[-1:], None, []
        self._whole = marked
        if not steady:
            self.timeline.follow_stream()
        if self._cuts_waiting or has_sections or len(self._waiting) >= _READ_EVERY:
            self.read_marks()

    def cut(self, x: int) -> None:
        """End a log interval here. It comes out in `intervals` when the device has got this far."""
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append(x)
            self._cuts_waiting += 1
        self.timeline.follow_stream()
        self.read_marks()

    def read_marks(self) -> bool:
        """Book all that the device has finished, and tell whether that was everything."""
        waiting = self._waiting
        while waiting:
            stretch = waiting[0]
            if (
                not isinstance(stretch, int)
                and stretch.labels
                and not self.timeline.reached(stretch.stamps[-1])
            ):
                return False
            waiting.popleft()
            if isinstance(stretch, int):
                self._cuts_waiting -= 1
                self.intervals.append(self._ledger.end_interval(stretch))
            else:
                self._book(stretch)
        return True

    @property
    def is_up_to_date(self) -> bool:
        """After `end_stretch`: whether the books hold all the time so far."""
        return self._whole and not self._waiting

    def _book(self, stretch: _Stretch) -> None:
        labels, stamps, started_at, sections, host_sections, samples, steps, steady, whole, in_full = stretch
        step = self._ledger.step
        spans = self.timeline.spans(stamps)
        if len(spans) != len(labels) or (spans and min(spans) < 0):
            spans, whole = [], False
        seconds = step.labels
        for label, span in zip(labels, spans, strict=False):
            seconds[label] += span
        if started_at is not None:
            inside = zip(labels[started_at:], spans[started_at:], strict=False)
            step.intra_s += sum(span for label, span in inside if label not in OUTSIDE_STEPS)
        for name, start, stop in sections:
            if whole:  # Otherwise it may have ended after the last mark.
                step.sections[name] += sum(self.timeline.spans((start, stop)))
            else:
                self.timeline.release(start)
            self.timeline.release(stop)
        for name, span in host_sections.items() if host_sections else ():
            step.sections[name] += span
        step.samples += samples
        self._step_is_whole &= whole
        if steps:
            self._ledger.end_steps(steps, steady=steady, whole=self._step_is_whole, in_full=in_full)
            self.lost_marks |= steady and not self._step_is_whole
            self._step_is_whole = True
