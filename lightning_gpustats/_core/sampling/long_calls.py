"""Finds the line of a long C call that holds the GIL.

Such a call can be seen only as it returns, by the first thread that gets the GIL. After that the watched
thread may run on. So whichever of our threads is first copies the stack, for all that were kept waiting.
Another thread may come before it, and the threads' CPU time shows whether any could have.
"""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lightning_gpustats._util import background, frames, host
from lightning_gpustats._util.clock import Deadline

LATE_S = 0.012
"""A thread that runs this long after it was due has waited for more than its turn."""
LATE_SAMPLES = 4
"""A look that stands for this many samples was kept waiting by a long call."""
MOST_RIVALS = 8
"""Each makes about one look in 20 miss the call. With more, the next line could come first."""
LOOKS_TO_CONFIRM = 3
"""Of those that had rivals, at one line."""
_KEPT_S = 1.0
_READ_EVERY_S = 0.03
_MOST_LINES = 1000


class Look(NamedTuple):
    """One copy of the watched thread's stack."""

    at: float
    stack: Sequence[frames.Frame]
    monotonic_at: float = 0.0
    """The same moment as `at`, on the clock by which looks fall due."""
    was_kept_waiting: bool = False
    """Whether the watched thread held on to the GIL when the look was due."""
    found_gil_taken: bool = False
    """Whether it had to wait for the GIL at all, however briefly. Only Linux tells."""
    may_have_missed: bool = False
    """Whether the watched thread may have run on before it. Then it names no line."""


class LongCalls:
    """Judges whether a late look met the long call.

    For any of our threads. Times that are `due` are on the monotonic clock.
    """

    def __init__(self, watched_thread: int) -> None:
        self._watched_thread = watched_thread
        self._latest: Look | None = None
        """Of the late ones."""
        self._cpu_s_by_thread = _read_cpu_s()
        self._next_reading = Deadline(0.0)
        self._contested_looks = Counter[frames.Line | None]()

    def look_since(self, due_at: float) -> Look | None:
        """Returns the look that another thread has taken while this one waited."""
        latest = self._latest
        return latest if latest and latest.monotonic_at >= due_at else None

    def note_late(self, look: Look, due_at: float, *, may_have_lost_the_gil: bool) -> Look:
        """Returns the look, with what is known of it. One of our threads may lose the GIL before it looks."""
        rivals = self._count_rivals(due_at)
        look = look._replace(was_kept_waiting=True)
        if rivals or may_have_lost_the_gil:
            line = frames.blame(look.stack)
            if line in self._contested_looks or len(self._contested_looks) < _MOST_LINES:
                self._contested_looks[line] += 1
            is_confirmed = self._contested_looks[line] >= LOOKS_TO_CONFIRM and rivals <= MOST_RIVALS
            look = look._replace(may_have_missed=not is_confirmed)
        self._latest = look
        return look

    def note_prompt(self) -> None:
        """Notes that one of our threads has run on time, so no long call is under way."""
        if not self._next_reading.left_s:
            self._next_reading = Deadline(_READ_EVERY_S)
            self._cpu_s_by_thread = _read_cpu_s()
        if not self.look_since(time.monotonic() - _KEPT_S):
            self._latest = None  # A stack keeps its code alive.

    def _count_rivals(self, due_at: float) -> int:
        """Counts the threads that have woken since the last look, and would not have looked themselves."""
        before = self._cpu_s_by_thread
        after = self._cpu_s_by_thread = _read_cpu_s()
        harmless = {self._watched_thread, threading.get_ident(), *background.resting_since(due_at)}
        others = (before.keys() | after.keys()) - harmless
        # One that has ended has woken, and so may one whose CPU time cannot be read.
        return sum(not after.get(thread) or after[thread] > before.get(thread, 0.0) for thread in others)


def _read_cpu_s() -> dict[int | None, float]:
    return {thread.ident: host.cpu_s_of_thread(thread.native_id) for thread in threading.enumerate()}
