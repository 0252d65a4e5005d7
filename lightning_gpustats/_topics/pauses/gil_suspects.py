"""Tells which of several busy threads needs the GIL for its work."""

from dataclasses import dataclass

from lightning_gpustats._util import host

_SEEN_SHARE = 0.5
"""Of a thread's work without the GIL. The rest is missed, since between two calls it queues for the GIL."""


@dataclass
class Suspect:
    """The sums of the threads of one name, over the ticks that found it busy."""

    name: str = ""
    span_s: float = 0.0
    ran_s: float = 0.0
    _looks: int = 0
    _looks_that_found_it_running: int = 0

    def look(self, native_id: int | None) -> None:
        """Reads its CPU clock twice. The caller has the GIL, so a clock that moves shows work without it."""
        first_s = host.cpu_s_of_thread(native_id)
        self._looks_that_found_it_running += host.cpu_s_of_thread(native_id) > first_s
        self._looks += 1

    @property
    def share_needing_gil(self) -> float:
        """The share of its work that may have needed the GIL."""
        if not (self._looks and self.ran_s):
            return 1.0
        cores_without_gil = self._looks_that_found_it_running / self._looks / _SEEN_SHARE
        return max(0.0, 1 - cores_without_gil / (self.ran_s / self.span_s))
