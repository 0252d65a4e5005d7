"""Finds the steps that took far longer than those around them."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

from lightning_gpustats._core.step import Step
from lightning_gpustats._core.totals import new_sums
from lightning_gpustats._records.labels import RESTART
from lightning_gpustats._records.steps import Stall
from lightning_gpustats._util.stalls import StallDetector

STALL_FACTOR = 4.0
STALL_S = 0.1
"""A stall takes STALL_FACTOR times the usual step, and this much longer."""
MOST_IN_A_ROW = 3
"""More slow steps in a row are the new usual step."""
MOST_LISTED = 32
_RECENT_WEIGHT = 0.1


class StallTally:
    def __init__(self) -> None:
        self.first: list[Stall] = []
        """These show when the trouble began, and any period."""
        self.seconds = new_sums()
        self.counts = new_sums()

    def plus(self, stalls: list[Stall]) -> "StallTally":
        """Returns a new tally, so that another thread may go on reading this one."""
        tally = StallTally()
        tally.first = (self.first + stalls)[:MOST_LISTED]
        tally.seconds = self.seconds.copy()
        tally.counts = self.counts.copy()
        for stall in stalls:
            tally.seconds[stall.label] += stall.seconds
            tally.counts[stall.label] += 1
        return tally


class StepStalls:
    def __init__(self, started_at: float) -> None:
        self._started_at = started_at
        self._detector = StallDetector(STALL_FACTOR, least_excess_s=STALL_S, least_weight=_RECENT_WEIGHT)
        self._usual_elements: Sequence[float] = ()
        self._confirmed = StallTally()
        self._in_a_row: list[Stall] = []

    def tally(self) -> StallTally:
        """Returns the tally of all stalls so far. Safe on any thread."""
        return self._confirmed.plus(self._in_a_row.copy())

    def check(self, steps: Iterable[Step]) -> None:
        """Sets `stall` on those of these steady steps that are one."""
        usual_s: list[float] = []
        for step in steps:
            own_s = step.total_s - step.seconds.get(RESTART, 0.0)
            if own_s > STALL_S or self._in_a_row:
                self._detector.learn(usual_s)
                usual_s = []
                if self._is_stall(step, own_s):
                    continue
            if step.elements != self._usual_elements:
                self._learn_elements(step.elements)
            if step.total_s > 0:
                usual_s.append(own_s)
        self._detector.learn(usual_s)

    def _is_stall(self, step: Step, own_s: float) -> bool:
        if own_s > STALL_S and len(self._in_a_row) < MOST_IN_A_ROW:
            # Attention's cost grows with the square of a batch's length.
            excess_s = self._detector.excess_s(own_s, work=self._growth(step.elements) ** 2)
            if excess_s:
                step.stall = self._describe(step, excess_s)
                self._in_a_row.append(step.stall)
                return True
        if self._in_a_row:
            self._end_row(own_s)
        return False

    def _end_row(self, own_s: float) -> None:
        stalls = self._in_a_row
        self._in_a_row = []
        if own_s > STALL_FACTOR * self._detector.usual_s:  # They were the start of a slower pace.
            self._detector.usual_s = own_s
        else:
            self._confirmed = self._confirmed.plus(stalls)

    def _growth(self, elements: Sequence[float]) -> float:
        """Returns how many times its usual size the most grown of a batch's tensors is. At least 1."""
        pairs = zip(elements, self._usual_elements, strict=False)
        return max([1.0, *(size / usual for size, usual in pairs if usual)])

    def _learn_elements(self, elements: Sequence[float]) -> None:
        if not self._usual_elements:
            self._usual_elements = elements
            return
        pairs = zip_longest(elements, self._usual_elements, fillvalue=0)
        self._usual_elements = tuple(
            [usual + _RECENT_WEIGHT * (size - usual) if size else usual for size, usual in pairs]
        )

    def _describe(self, step: Step, excess_s: float) -> Stall:
        label = max(step.seconds.keys() - {RESTART}, key=step.seconds.__getitem__)
        time_s = round(step.ended_at - self._started_at, 2)
        return Stall(step.number, time_s, min(excess_s, step.seconds[label]), label)
