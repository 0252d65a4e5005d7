"""Tells the durations that lie far above the usual one."""

from collections.abc import Iterable

BURST_FACTOR = 1.5
"""A batch that takes this many times the mean one is a burst."""


class StallDetector:
    """Learns the usual duration of something that repeats, such as a step or the wait for a batch."""

    def __init__(
        self,
        factor: float,
        *,
        least_excess_s: float = 0.0,
        least_weight: float = 0.0,
        caps_stalls: bool = False,
    ) -> None:
        """Sets what counts as a stall.

        A stall takes `factor` times the usual duration, and `least_excess_s` longer.

        The usual duration is the mean of all. With `least_weight`, it follows the recent ones instead.
        With `caps_stalls`, none counts in it for more than `factor` times the usual.
        """
        self.usual_s = 0.0
        self._factor = factor
        self._least_excess_s = least_excess_s
        self._least_weight = least_weight
        self._caps_stalls = caps_stalls
        self._count = 0

    def learn(self, durations: Iterable[float]) -> float:
        """Takes these in turn. Returns what the stalls among them took beyond the usual, once learnt."""
        excess_s = 0.0
        for seconds in durations:
            self._count += 1
            cap_s = self._factor * self.usual_s
            counted_s = cap_s if self._caps_stalls and 0 < cap_s < seconds else seconds
            self.usual_s += max(1 / self._count, self._least_weight) * (counted_s - self.usual_s)
            if seconds > self._factor * self.usual_s > 0 and seconds > self.usual_s + self._least_excess_s:
                excess_s += seconds - self.usual_s
        return excess_s

    def excess_s(self, seconds: float, work: float = 1.0) -> float:
        """Returns what a stall took beyond the usual, and 0 for no stall.

        It did `work` times the usual work.
        """
        expected_s = work * self.usual_s
        is_stall = seconds > self._factor * expected_s and seconds > expected_s + self._least_excess_s
        return seconds - self.usual_s if is_stall and expected_s else 0.0
