"""Doing something less and less often: by the clock, or along a count."""

import time
from collections.abc import Callable


class Backoff:
    """A repeating timer whose interval grows each time, from at least 1 s up to `longest_s`."""

    def __init__(
        self,
        first_s: float,
        longest_s: float = 30.0,
        now: Callable[[], float] = time.monotonic,
        growth: float = 2.0,
    ) -> None:
        self._growth = growth
        self._interval_s = first_s
        self._longest_s = longest_s
        self._now = now
        self._due_at = now() + first_s

    @property
    def left_s(self) -> float:
        return max(0.0, self._due_at - self._now())

    def is_due(self) -> bool:
        """Tells whether the interval has passed, and if so starts the next."""
        if self.left_s:
            return False
        self.start_next()
        return True

    def start_next(self) -> None:
        self._interval_s = min(max(self._growth * self._interval_s, 1.0), self._longest_s)
        self._due_at = self._now() + self._interval_s


class RestWhileUnchanged:
    """Times the readings of a level: each is due while it changes, and few while it stands still."""

    _REST_S = 1.9
    """Just under 2 s, so that the tick which comes then is not missed."""

    def __init__(self) -> None:
        self._level: float | None = None
        self._due_at = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def note(self, level: float) -> None:
        self._due_at = time.monotonic() + self._REST_S if level == self._level else 0.0
        self._level = level


class Milestones:
    """Points along a count, such as of steps. Each lies `growth` times as far as the last one reached."""

    def __init__(self, growth: float, first: float = 0.0, least_gap: float = 0.0) -> None:
        """Sets the first point. Two points lie at least `least_gap` apart."""
        self.growth = growth
        self._next = first
        self._least_gap = least_gap

    def is_due(self, count: float) -> bool:
        """Tells whether the count has reached the next point, and if so sets the one after it."""
        if count < self._next:
            return False
        self.start_next(count)
        return True

    def start_next(self, count: float) -> None:
        self._next = max(self.growth * count, count + self._least_gap)
