"""Tells how long another thread can have kept the training thread from the GIL."""

from dataclasses import dataclass

from lightning_gpustats._util import host

_WAIT_FOR_EACH_SECOND_RUN = 3.0
"""To hand the GIL over and back takes time too, which matters where a thread runs in short turns."""
_SEEN_SHARE = 0.5
"""Of a thread's work without the GIL. The rest is missed, since between two calls it queues for the GIL."""


@dataclass
class ThreadTurns:
    """The sums of one thread, over the ticks that found it busy."""

    name: str = ""
    native_id: int | None = None
    span_s: float = 0.0
    ran_s: float = 0.0
    is_seen_interpreting: bool = False
    _most_wait_s: float = 0.0
    _looks: int = 0
    _looks_that_found_it_running: int = 0

    def add(self, span_s: float, ran_s: float, sleeps: int, switch_interval_s: float) -> float:
        """Returns the most that it can have cost in that span.

        A thread that works without the GIL in long calls is never asked for it, and so seldom sleeps.
        """
        most_wait_s = min(_WAIT_FOR_EACH_SECOND_RUN * ran_s, sleeps * switch_interval_s)
        self.span_s += span_s
        self.ran_s += ran_s
        self._most_wait_s += most_wait_s
        return most_wait_s

    def look(self) -> None:
        """Reads its CPU clock twice. The caller has the GIL, so a clock that moves shows work without it."""
        first_s = host.cpu_s_of_thread(self.native_id)
        self._looks_that_found_it_running += host.cpu_s_of_thread(self.native_id) > first_s
        self._looks += 1

    @property
    def holding_share(self) -> float:
        """The share of its work that may have needed the GIL."""
        if self.is_seen_interpreting or not (self._looks and self.ran_s):
            return 1.0
        cores_without_gil = self._looks_that_found_it_running / self._looks / _SEEN_SHARE
        return max(0.0, 1 - cores_without_gil / (self.ran_s / self.span_s))

    @property
    def most_wait_s(self) -> float:
        return self.holding_share * self._most_wait_s
