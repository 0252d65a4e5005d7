"""The one way in which the monitor runs work beside the training thread."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from lightning_gpustats._util.signals import ignoring

UNTIL_WOKEN = math.inf
_NAME_PREFIX = "gpustats-"

Turn = Callable[[], float | None]
"""Does one piece of work. Returns the seconds to rest before the next, or None to end the loop."""

on_waking: list[Callable[[float], object]] = []
"""Each is called first whenever a loop wakes, with the monotonic time at which it was due."""
_rest_began_at: dict[int, float] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=on_waking.clear)
    os.register_at_fork(after_in_child=_rest_began_at.clear)


def our_name(purpose: str) -> str:
    """Returns the name for a thread of the monitor's."""
    return _NAME_PREFIX + purpose


def is_ours(thread: threading.Thread) -> bool:
    """Tells a thread of any monitor's from the program's own."""
    return thread.name.startswith(_NAME_PREFIX)


def resting_since(moment: float) -> list[int]:
    """Returns the threads of the loops that have not run since then, on the monotonic clock."""
    return [thread for thread, began_at in _rest_began_at.copy().items() if began_at < moment]


class BackgroundLoop:
    """A daemon thread that calls `turn` again and again. It never keeps the process from exiting."""

    def __init__(
        self,
        name: str,
        turn: Turn,
        *,
        first_rest_s: float = 0.0,
        at_start: Callable[[], object] = lambda: None,
        at_end: Callable[[], object] = lambda: None,
        guard: AbstractContextManager[None] | None = None,
    ) -> None:
        """Prepares the loop's thread.

        `at_start` and `at_end` run on that thread, before its first rest and after its last turn.
        An error under `guard` ends the turns.
        """
        self.is_stopping = False
        self._turn = turn
        self._first_rest_s = first_rest_s
        self._at_start = at_start
        self._at_end = at_end
        self._guard = guard or nullcontext()
        self._bell = threading.Lock()
        """Releasing it wakes the loop. An Event would run far more Python, and take a lock as it is set."""
        self._bell.acquire()
        self._woken_at = 0.0
        self._thread = threading.Thread(target=self._serve, name=our_name(name), daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
        except BaseException:  # A signal came while the thread began, and its owner may never get to stop it.
            self.ask_to_stop()
            raise

    def wake(self) -> None:
        """Cuts the present rest short, or else the next one."""
        self._woken_at = time.monotonic()
        if self._bell.locked():
            with ignoring(RuntimeError):  # Another thread has just rung it.
                self._bell.release()

    def ask_to_stop(self) -> None:
        """Lets no further turn begin. Does not block."""
        self.is_stopping = True
        self.wake()

    def join(self, seconds: float) -> bool:
        """Waits for the thread to end, and tells whether it has. One that is stuck is left behind."""
        if self._thread.is_alive():
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def rest(self, seconds: float) -> bool:
        """Sleeps on the loop's own thread, and tells whether to go on. A turn may call it too."""
        if seconds > 0 and not self.is_stopping:
            thread = threading.get_ident()
            began_at = _rest_began_at[thread] = time.monotonic()
            was_woken = self._bell.acquire(timeout=-1 if seconds == UNTIL_WOKEN else seconds)
            _rest_began_at.pop(thread, None)
            due_at = max(began_at, self._woken_at) if was_woken else began_at + seconds
            for call in () if self.is_stopping else on_waking.copy():
                call(due_at)
        return not self.is_stopping

    def _serve(self) -> None:
        rest_s: float | None = self._first_rest_s
        with self._guard:
            self._at_start()
            while rest_s is not None and self.rest(rest_s):
                rest_s = self._turn()
        with self._guard:
            self._at_end()
