"""Whether the host had a core free."""

import os

import psutil

from lightning_gpustats._base.signals import ignoring


def starved_s(thread: str | os.PathLike[str] = "/proc/thread-self") -> float:
    """How long a thread has been ready to run with no core free. Only Linux tells, and elsewhere it is 0."""
    with ignoring(OSError, IndexError, ValueError), open(os.path.join(thread, "schedstat"), "rb", 0) as file:
        return int(file.read().split()[1]) / 1e9
    return 0.0


class Steal:
    """How long a virtual machine's host has withheld the mean core, from the first reading to the last."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._first_s: float | None = None

    def read(self) -> float:
        """Slow where there are many cores. A container may have no /proc/stat, or an empty one."""
        with ignoring(OSError, IndexError, TypeError, ValueError):
            total_s = getattr(psutil.cpu_times(), "steal", 0.0) / (os.cpu_count() or 1)
            self._first_s = total_s if self._first_s is None else self._first_s
            self.seconds = max(self.seconds, total_s - self._first_s)
        return self.seconds
