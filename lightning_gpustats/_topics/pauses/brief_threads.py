"""Counts the CPU time of threads that come and go between two ticks, as where each step starts one.

Their clocks end with them, so it is the process's time less that of every thread that is known.
"""

import threading
import time
from typing import NamedTuple

from lightning_gpustats._util import background, host
from lightning_gpustats._util.backoff import Backoff

_WORTH_A_SEARCH_S = 0.05
"""Of their time on a core since the last search."""
_LONGEST_SEARCH_S = 0.1
_NAP_S = 0.001


class _Known(NamedTuple):
    living_s: dict[int, float]
    """By native id, as of the last tick."""
    ended_s: float

    def rest_of_process_s(self) -> float:
        return time.process_time() - sum(self.living_s.values()) - self.ended_s


class BriefThreads:
    """Tells of their time once a new thread of Python's has been seen. Until then they may be a library's."""

    def __init__(self) -> None:
        self.has_seen_one = False
        self._known = _Known({}, 0.0)
        self._listing = Backoff(0.0)
        self._at_last_tick_s: float | None = None
        self._untold_s = 0.0
        """It falls again where a listing finds that the time was a lasting thread's."""
        self._unsearched_s = 0.0
        self._searches = Backoff(0.0)

    def search_for_one(self) -> None:
        """Waits briefly for a new thread of Python's, if they have run much since the last search.

        A tick seldom meets one by chance: while such a thread keeps the GIL, the tick cannot begin.
        """
        if self._unsearched_s < _WORTH_A_SEARCH_S or not self._searches.is_due():
            return
        self._unsearched_s = 0.0
        until = time.monotonic() + _LONGEST_SEARCH_S
        while time.monotonic() < until and not any(map(self._is_new, threading.enumerate())):
            time.sleep(_NAP_S)

    def _is_new(self, thread: threading.Thread) -> bool:
        has_begun = thread.native_id is not None
        return has_begun and thread.native_id not in self._known.living_s and not background.is_ours(thread)

    def tick(self, *, is_steady: bool) -> float:
        """Returns their CPU time in steady steps that it has not told of yet."""
        before_s = self._at_last_tick_s
        self._known = self._read_known_threads()
        self._at_last_tick_s = self._known.rest_of_process_s()
        if not is_steady or before_s is None:
            return 0.0
        self._untold_s += self._at_last_tick_s - before_s
        self._unsearched_s = max(0.0, self._unsearched_s + self._at_last_tick_s - before_s)
        told_s = max(0.0, self._untold_s) if self.has_seen_one else 0.0
        self._untold_s -= told_s
        return told_s

    def _read_known_threads(self) -> _Known:
        before = self._known
        threads = {*before.living_s, *(each.native_id or 0 for each in threading.enumerate())}
        if self._listing.is_due():  # Seldom, since a listing lets the GIL go for each entry.
            threads.update(map(int, host.thread_ids()))
        living_s = {thread: cpu_s for thread in threads if (cpu_s := host.cpu_s_of_thread(thread))}
        newly_ended_s = sum(cpu_s for thread, cpu_s in before.living_s.items() if thread not in living_s)
        return _Known(living_s, before.ended_s + newly_ended_s)

    def cpu_s(self) -> float:
        """Returns their clock, which is right only for differences. Safe on any thread."""
        known = self._known
        living_s = {thread: host.cpu_s_of_thread(thread) or last for thread, last in known.living_s.items()}
        return _Known(living_s, known.ended_s).rest_of_process_s()
