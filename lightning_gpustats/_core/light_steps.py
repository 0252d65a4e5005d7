"""Splits a light step's time on the GPU among its labels, and decides whether steps may be light.

A light step tells when the host began each label, and when the GPU finished the step. A fully marked step
also tells how much work each label queues. The GPU passes a mark once it has done that work and the host has
got there, so the two together give each label's time.

Every fully marked step is also estimated in this way. Steps are light only while those estimates are right.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from operator import sub
from statistics import median_low

from lightning_gpustats._core.marks import Batch, FinishedMarks
from lightning_gpustats._records.labels import PAUSES
from lightning_gpustats._util import clock
from lightning_gpustats._util.stalls import StallDetector

OPENING_STEPS = 100
"""So many are fully marked first, and at least so many after a surprise."""
LONG_STEP_S = 0.05
"""Marks cost such a step next to nothing."""
LEAST_STEPS_IN_INTERVAL = 10
"""Fewer steps between two log points do not average out the errors of their estimates."""
TOLERANCE = 0.05
"""Of a log interval's time. More error than this is a surprise."""
UNCHECKED_SHARE = 0.1
"""Of a log interval. One step is fully marked this far before its end, so that no more can be stale."""

_MOST_STEPS_IN_WINDOW = 50
_MOST_STEPS_AFTER_SURPRISE = 5000
_REMEMBERED_STEPS = 3
"""A kind's work is the median of its latest few, so that one odd step does not change it."""
_STEPS_TO_LEARN_AGAIN = 2
_UNSPLIT_SHARE = 0.25
"""Of a usual step. Less time than this beyond the estimate is spread over the labels that queue work."""
_MOST_ROWS = 16
_RECENT_WEIGHT = 0.05
_LONG_STEP_FACTOR = 2
"""A step counts for at most this many usual ones, or it would make the others seem long."""
_MOST_PATIENCE = 8.0
_CAUGHT_UP_S = 0.0001
"""A GPU that passes a mark this soon after the host has placed it had nothing queued."""
_DRIFT = 5e-5
"""The two clocks drift apart by less than this."""

_Kind = tuple[str, str]
"""A label, after the one before it. So zero_grad is told from the optimizer's step."""


def fill_host_spans(marks: FinishedMarks) -> None:
    """Fills in the spans where the device is the host, and so every mark's time is exact."""
    first = 0
    for last in marks.stamped:
        if last > first:
            times = marks.times[first : last + 1]
            later_spans = list(map(sub, times[1:], times))
            marks.spans[first : last + 1] = [max(0.0, marks.spans[last] - sum(later_spans)), *later_spans]
        first = last + 1


class GpuEstimator:
    """Estimates the phases of light steps. For the training thread."""

    def __init__(self) -> None:
        self.step_s = 0.0
        """The usual step of late."""
        self.is_allowed = False
        """Whether this run may have light steps at all."""
        self.steps_in_interval = _MOST_STEPS_IN_WINDOW
        self.light_from_step: float = OPENING_STEPS
        """How many steps must be done before the next may be light."""
        self._usual = StallDetector(_LONG_STEP_FACTOR, least_weight=_RECENT_WEIGHT, caps_stalls=True)
        self._work_s: dict[_Kind, float] = {}
        """What each kind usually queues. Nothing for one that ends with the GPU's queue empty."""
        self._work_in_rows_s: dict[tuple[str, ...], list[float]] = {}
        """The same by a whole row of labels, which most steps share."""
        self._recent_work_s: dict[_Kind, deque[float]] = {}
        self._may_wait: set[_Kind] = set()
        """The kinds in which the GPU catches up with the host. The host may be waiting for it there."""
        self._never_waiting: set[_Kind] = set()
        """Those that were seen to end with work still queued."""
        self._passed_at: float | None = None
        """On the host's clock, when the GPU passed the last stamped mark. Never later than the truth."""
        self._unnoticed_s = 0.0
        """What the last fully marked batch would have had wrong as a light one, with no sign of it."""
        self._unchecked_batches = 0
        """The light ones since."""
        self._steps = 0
        self._open_step_s = 0.0
        self._surprised_at_step = 0
        self._recent_error_s = 0.0
        self._patience = 1.0
        """It grows while changes of pace turn out to be the host's noise, which the marks show anyway."""

    @property
    def is_worthwhile(self) -> bool:
        return self.is_allowed and 0 < self.step_s < LONG_STEP_S

    @property
    def lateness_to_read_s(self) -> float:
        """The change in pace that prompts a reading.

        Light steps that together take this much more or less than usual are read at once.
        """
        return self._patience * TOLERANCE * self._window * self.step_s

    @property
    def _window(self) -> int:
        return min(self.steps_in_interval, _MOST_STEPS_IN_WINDOW)

    def complete(self, marks: FinishedMarks, steps_done: int) -> float | None:
        """Fills in the spans of the marks that the GPU has not timed, and learns from the others.

        `steps_done` counts those on the host, which may be further on. It returns when the GPU
        began the first span, on the host's clock.
        """
        if not marks.times:
            return None
        passed_at = self._follow_gpu(marks)
        if not self.is_allowed and len(marks.stamped) == len(marks.times):
            return passed_at[0]
        window = self._window
        is_off = False
        steady_steps_s: list[float] = []
        end = 0
        for batch in marks.batches:
            first = end
            end += batch.marks
            batch_s = sum(marks.spans[first:end])
            error_s = 0.0
            if batch.marks and batch.has_all_marks:
                if batch.is_light:
                    label_before = ""
                    while first < end:
                        last = marks.stamped[bisect_left(marks.stamped, first)]
                        self._estimate(marks, label_before, passed_at[first], range(first, last + 1), batch)
                        label_before = marks.labels[last]
                        first = last + 1
                    error_s = batch.doubt_s
                    batch.doubt_s += self._unnoticed_s
                    self._unchecked_batches += 1
                elif self._is_worth_learning(batch, marks.labels[first:end]):
                    error_s = self._check_and_learn(marks, passed_at, range(first, end), batch)

            self._open_step_s += batch_s
            self._recent_error_s += error_s
            if error_s > 2 * TOLERANCE * self.step_s:
                is_off = True
            if self._recent_error_s > TOLERANCE * window * self.step_s > 0:
                self._note_surprise(steps_done)
            if batch.step is not None:
                self._steps += 1
                self._recent_error_s *= 1 - 1 / window
                if batch.is_steady:
                    steady_steps_s.append(self._open_step_s)
                    self.step_s = self.step_s or self._open_step_s
                self._open_step_s = 0.0
        self._usual.learn(steady_steps_s)
        self.step_s = self._usual.usual_s
        if is_off:
            self._patience = 1.0
            self._learn_again(steps_done)
        return passed_at[0]

    def note_change_of_pace(self, steps_done: int) -> None:
        """Notes that the steps' pace has changed.

        Where the host waits for the GPU within a step, a light step cannot show whose time has changed.
        """
        self._patience = min(2 * self._patience, _MOST_PATIENCE)
        if self._may_wait and steps_done >= self.light_from_step + self._window:
            self._learn_again(steps_done)

    def _learn_again(self, steps_done: int) -> None:
        self.light_from_step = max(self.light_from_step, steps_done + _STEPS_TO_LEARN_AGAIN)

    def _follow_gpu(self, marks: FinishedMarks) -> dict[int, float]:
        """Returns when the GPU passed each stamped mark.

        The GPU passes no mark before the host has placed it, which ties the two clocks together.
        """
        passed_at = marks.times[0] if self._passed_at is None else self._passed_at
        by_place = {0: passed_at}
        for place in marks.stamped:
            passed_at = max(passed_at + (1 - _DRIFT) * marks.spans[place], marks.times[place])
            by_place[place + 1] = passed_at
        # It has passed them all by now. Without this bound, a jump of either clock would be a lead for good.
        self._passed_at = min(passed_at, clock.now())
        return by_place

    def _estimate(
        self, marks: FinishedMarks, label_before: str, began_at: float, places: range, batch: Batch
    ) -> None:
        """Splits the span of the last of these places among them all."""
        spans = marks.spans
        measured_s = spans[places[-1]]
        if len(places) == 1 or measured_s < 0:
            return
        row = (label_before, *marks.labels[places.start : places.stop])
        usual_work_s = self._work_in_rows_s.get(row) or self._work_in(row)
        all_work_s = sum(usual_work_s)
        step_s = self.step_s
        passed_at = began_at
        unknown_s = 0.0
        times = marks.times[places.start : places.stop]
        for place, placed_at, work_s in zip(places, times, usual_work_s, strict=True):
            span = placed_at - passed_at
            if span < work_s:
                span = work_s
            passed_at += span
            # Where the host waits for the GPU, so long a span may be any of the work before it.
            if span > step_s and row[place - places.start : place - places.start + 2] in self._may_wait:
                unknown_s += span
                span = 0.0
            spans[place] = span

        rest_s = measured_s - (passed_at - began_at)
        # As where the thread lost its core just before the event.
        if 0 <= rest_s <= marks.stamping_s[places[-1]]:
            spans[places[-1]] += rest_s
            rest_s = 0.0
        elif rest_s > _UNSPLIT_SHARE * self.step_s:
            unknown_s += rest_s
            rest_s = 0.0
        elif all_work_s > abs(rest_s):
            for place, work_s in zip(places, usual_work_s, strict=True):
                spans[place] += rest_s * work_s / all_work_s
        elif spans[longest := max(places, key=spans.__getitem__)] > abs(rest_s):
            spans[longest] += rest_s
        else:
            _stretch_to(spans, places, measured_s - unknown_s)
        batch.doubt_s += abs(rest_s) + unknown_s
        batch.unsplit_s += unknown_s

    def _work_in(self, row: tuple[str, ...]) -> list[float]:
        """Returns what each label but the first usually queues."""
        if len(self._work_in_rows_s) >= _MOST_ROWS:
            self._work_in_rows_s.clear()
        work_s = self._work_in_rows_s[row] = [self._work_s.get(kind, 0.0) for kind in pairwise(row)]
        return work_s

    def _is_worth_learning(self, batch: Batch, labels: Sequence[str]) -> bool:
        """Tells whether a light step could be like this batch."""
        is_usual = batch.is_steady or (batch.step is None and self.step_s > 0 and not batch.is_measuring)
        if not (is_usual and batch.size and self.step_s < LONG_STEP_S):
            return False
        return PAUSES.isdisjoint(labels)

    def _check_and_learn(
        self, marks: FinishedMarks, passed_at: dict[int, float], places: range, batch: Batch
    ) -> float:
        """Returns how far the estimate would have been off, had this fully marked batch been light."""
        true_spans = marks.spans[places.start : places.stop]
        if min(true_spans) < 0:
            return 0.0
        as_light = Batch()
        marks.spans[places[-1]] = sum(true_spans)
        self._estimate(marks, "", passed_at[places.start], places, as_light)
        misplaced_s = sum(map(abs, map(sub, marks.spans[places.start : places.stop], true_spans))) / 2
        marks.spans[places.start : places.stop] = true_spans

        had_learnt = bool(self._work_s)
        self._learn(marks, passed_at, places)
        if not had_learnt:
            return 0.0
        stamping_s = sum(map(marks.stamping_s.__getitem__, places))
        self._doubt_light_batches(batch, misplaced_s - as_light.doubt_s - stamping_s)
        return max(0.0, max(misplaced_s, as_light.doubt_s) - stamping_s)

    def _doubt_light_batches(self, checked: Batch, unnoticed_s: float) -> None:
        """Marks the light batches around a checked one as unsure.

        Work may move between phases and leave a step as long. The light batches around it miss that.
        """
        self._unnoticed_s = unnoticed_s if unnoticed_s > 2 * TOLERANCE * self.step_s else 0.0
        checked.doubt_s += self._unchecked_batches * self._unnoticed_s
        self._unchecked_batches = 0

    def _learn(self, marks: FinishedMarks, passed_at: dict[int, float], places: range) -> None:
        self._work_in_rows_s.clear()
        notable_s = 2 * TOLERANCE * self.step_s
        queued_s = 0.0
        lead_s = 0.0
        kinds = pairwise(("", *marks.labels[places.start : places.stop]))
        for place, kind in zip(places, kinds, strict=True):
            span = marks.spans[place]
            lead_before_s = lead_s
            # An event that the host was slow to record passes late too, with nothing queued.
            lead_s = passed_at[place + 1] - marks.times[place] - marks.stamping_s[place]
            has_queue = lead_s > _CAUGHT_UP_S
            # With the queue empty at its end, a span only shows that its work took no longer.
            recent_s = self._recent_work_s.setdefault(kind, deque(maxlen=_REMEMBERED_STEPS))
            recent_s.append(span if has_queue else min(span, self._work_s.get(kind, 0.0)))
            self._work_s[kind] = median_low(recent_s)
            if has_queue or kind[1] == "data":
                self._never_waiting.add(kind)
                self._may_wait.discard(kind)
            elif min(queued_s, lead_before_s) > notable_s > 0 and kind not in self._never_waiting:
                self._may_wait.add(kind)
            queued_s = queued_s + span if has_queue else 0.0

    def _note_surprise(self, steps_done: int) -> None:
        """Marks steps fully for long enough to see the next one, if surprises come at a period."""
        steps_since_last = self._steps - self._surprised_at_step
        steps = min(max(OPENING_STEPS, 2 * steps_since_last), _MOST_STEPS_AFTER_SURPRISE)
        self.light_from_step = max(self.light_from_step, steps_done + steps)
        self._surprised_at_step = self._steps
        self._recent_error_s = 0.0


def _stretch_to(spans: list[float], places: range, total_s: float) -> None:
    """Scales the spans at these places so that they add up to `total_s`."""
    estimated_s = sum(spans[places.start : places.stop])
    for place in places:
        spans[place] = max(0.0, total_s) * (spans[place] / estimated_s if estimated_s else 1 / len(places))
