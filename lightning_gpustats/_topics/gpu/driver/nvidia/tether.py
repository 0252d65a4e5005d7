"""Has Linux kill a child once this process is gone, even where SIGKILL has ended it.

The child holds one end of a pipe, which signals it as the other end closes. PR_SET_PDEATHSIG would need a
`preexec_fn`, and so a fork of the whole training process for each query.
"""

import os
import signal
import sys
import threading
from contextlib import suppress

_open_ends: set[int] = set()
no_fork = threading.Lock()
"""Keeps other threads from forking, which would copy a pipe that is just being opened or closed."""


class Tether:
    """Does nothing outside Linux."""

    def __init__(self) -> None:
        self._ends: list[int] = []

    @property
    def inherited_fds(self) -> list[int]:
        """Those that the child must be started with."""
        return self._ends[:1]

    def open(self) -> None:
        """Opens the pipe. Raises OSError where the process has no files left."""
        if sys.platform == "linux":
            with no_fork:
                self._ends += os.pipe()
                _open_ends.update(self._ends)

    def tie(self, pid: int) -> None:
        """Ties the process group that this child leads."""
        if sys.platform != "linux":
            return
        import fcntl  # Windows has none.

        childs_end = self._ends[0]
        with suppress(OSError):  # A sandbox may not offer this.
            fcntl.fcntl(childs_end, fcntl.F_SETOWN, -pid)
            fcntl.fcntl(childs_end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(childs_end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        with no_fork:
            while self._ends:
                _open_ends.remove(self._ends[-1])
                os.close(self._ends.pop())


def _after_fork() -> None:
    """Closes the ends in a forked process, such as a DataLoader worker, which would keep the child alive."""
    no_fork.release()
    while _open_ends:
        with suppress(OSError):
            os.close(_open_ends.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_after_fork)
