"""Calls that wait for a particular step."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable

from lightning_gpustats._util.notices import Guard


class Schedule:
    """Holds calls until their step. While none is due, a step pays for one comparison."""

    def __init__(self) -> None:
        self.next_due: float = math.inf
        self._waiting: list[tuple[int, int, Guard, Callable[[int], object]]] = []
        self._order = itertools.count()
        self._posted: deque[tuple[int, Guard, Callable[[int], object]]] = deque()

    def post(self, steps_done: int, guard: Guard, call: Callable[[int], object]) -> None:
        """Does what `add` does, for any other thread."""
        self._posted.append((steps_done, guard, call))
        self.next_due = 0

    def add(self, steps_done: int, guard: Guard, call: Callable[[int], object]) -> None:
        heapq.heappush(self._waiting, (steps_done, next(self._order), guard, call))
        self._find_next()

    def run_due(self, steps_done: int, step: int) -> None:
        while self._posted:
            self.add(*self._posted.popleft())
        while self._waiting and self._waiting[0][0] <= steps_done:
            _, _, guard, call = heapq.heappop(self._waiting)
            with guard:
                call(step)
        self._find_next()

    def _find_next(self) -> None:
        self.next_due = self._waiting[0][0] if self._waiting else math.inf
        if self._posted:  # It may have come just now, and its due step must not be overwritten.
            self.next_due = 0
