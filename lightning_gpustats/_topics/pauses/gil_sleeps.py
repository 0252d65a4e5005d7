"""Tells how much of the training thread's time asleep was a wait for the GIL.

The optimizer is the yardstick, since it seldom has anything else to wait for.
"""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

_FEWEST_SLEEPS = 8
"""Fewer may be stray ones, and count only in part."""
_FEWEST_SLEEPLESS_SHARE = 0.15
"""Of the steps. An optimizer's own sleep, such as a sync, comes in each. Waits for the GIL spare some."""
_MOST_STEPS = 256


class ThreadReading(NamedTuple):
    """One reading of the training thread."""

    at: float
    runnable_s: float
    sleeps: int


class _Stretches(NamedTuple):
    """The sums of the training thread's time under one label."""

    number: int = 0
    wall_s: float = 0.0
    asleep_s: float = 0.0
    sleeps: int = 0

    def plus(self, began: ThreadReading, ended: ThreadReading) -> "_Stretches":
        wall_s = ended.at - began.at
        asleep_s = max(0.0, wall_s - (ended.runnable_s - began.runnable_s))
        sleeps = ended.sleeps - began.sleeps
        return _Stretches(
            self.number + 1, self.wall_s + wall_s, self.asleep_s + asleep_s, self.sleeps + sleeps
        )

    @property
    def awake_s(self) -> float:
        return self.wall_s - self.asleep_s

    def wait_by_sleeps_s(self, wait_s: float) -> float:
        """Returns its wait for the GIL, if one such wait takes `wait_s`."""
        has_own_sleep_in_each_stretch = self.asleep_s > 2 * wait_s * self.sleeps
        if has_own_sleep_in_each_stretch:
            return wait_s * max(0, self.sleeps - self.number)
        return min(self.asleep_s, wait_s * self.sleeps)

    def wait_at_rate_of_s(self, optimizer: "_Stretches") -> float:
        """Returns its wait if it lost as much as the optimizer did, for each second that it was awake.

        A brief optimizer meets the other thread too seldom for `wait_by_sleeps_s`.
        """
        if not optimizer.sleeps or optimizer.awake_s <= 0:
            return 0.0
        one_sleep_s = optimizer.asleep_s / optimizer.sleeps
        trust = min(1.0, optimizer.sleeps / _FEWEST_SLEEPS)
        expected_s = trust * self.awake_s * optimizer.asleep_s / optimizer.awake_s
        # The optimizer meets a turn at any point of it, and so sits out half of one on average.
        return min(expected_s, self.wait_by_sleeps_s(2 * one_sleep_s))


class TrainingSleeps:
    """The training thread's sleeps in probe steps, by label. Any thread may ask for the shares."""

    def __init__(self) -> None:
        self._by_label: dict[str, _Stretches] = {}
        self._optimizer_sleeps_so_far: deque[int] = deque(maxlen=_MOST_STEPS)
        """As each step began."""

    def begin_step(self) -> None:
        self._optimizer_sleeps_so_far.append(self._by_label.get("optimizer", _Stretches()).sleeps)

    def add(self, label: str, began: ThreadReading, ended: ThreadReading) -> None:
        self._by_label[label] = self._by_label.get(label, _Stretches()).plus(began, ended)

    def shares_waiting(self, least_wait_s: float, switch_interval_s: float) -> dict[str, float]:
        """Returns each label's share of waiting. One wait is known to take `least_wait_s` or more."""
        by_label = self._by_label.copy()
        in_steps = [after - before for before, after in pairwise(self._optimizer_sleeps_so_far.copy())]
        is_often_sleepless = in_steps.count(0) > _FEWEST_SLEEPLESS_SHARE * len(in_steps)
        has_one_sleep_of_its_own = not is_often_sleepless and 0 < sum(in_steps) < 2 * len(in_steps)
        as_measured_s = 0.0 if has_one_sleep_of_its_own else _one_wait_s(by_label)
        wait_s = min(max(as_measured_s, least_wait_s), switch_interval_s)
        optimizer = by_label.get("optimizer", _Stretches()) if is_often_sleepless else _Stretches()
        return {
            label: max(each.wait_by_sleeps_s(wait_s), each.wait_at_rate_of_s(optimizer)) / each.wall_s
            for label, each in by_label.items()
            if each.wall_s > 0
        }


def _one_wait_s(by_label: dict[str, _Stretches]) -> float:
    """Returns how long one wait for the GIL was seen to take."""
    plain = by_label.get("optimizer") or by_label.get("forward") or _Stretches()
    # A few stray sleeps must not pass for its usual ones.
    return plain.asleep_s / max(1, plain.sleeps, 2 * plain.number)
