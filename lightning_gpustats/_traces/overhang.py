"""Finds an event whose duration cannot be believed, since it ends long after all the others."""

from math import inf
from typing import NamedTuple

GPU_FACTOR = 1.0
HOST_FACTOR = 10.0
"""By how many times the rest of the trace an event must outlast it. The host may sleep in its last one."""
_LEAST_US = 1e5
_NEVER_US = 3600e6
"""No event goes on for this long after the last has begun, however many others do so too."""


class AbsurdEvent(NamedTuple):
    name: str
    start: float
    end: float


class Overhang:
    """Follows the times of a file's events, in microseconds."""

    def __init__(self) -> None:
        self._first_start = inf
        self._last_start = -inf
        self._last = AbsurdEvent("", 0.0, -inf)
        self._is_last_on_gpu = False
        self._next_to_last_end = -inf

    def add(self, name: str, start: float, end: float, is_on_gpu: bool) -> None:
        if start < self._first_start:
            self._first_start = start
        if start > self._last_start:
            self._last_start = start
        if end > self._last.end:
            self._next_to_last_end = self._last.end
            self._last = AbsurdEvent(name, start, end)
            self._is_last_on_gpu = is_on_gpu
        elif end > self._next_to_last_end:
            self._next_to_last_end = end

    def absurd(self) -> AbsurdEvent | None:
        if self._next_to_last_end == -inf:
            return None
        if self._last.end - self._last_start > _NEVER_US:
            return self._last
        rest_end = max(self._next_to_last_end, self._last.start)
        factor = GPU_FACTOR if self._is_last_on_gpu else HOST_FACTOR
        allowed = max(_LEAST_US, factor * (rest_end - self._first_start))
        return self._last if self._last.end - rest_end > allowed else None
