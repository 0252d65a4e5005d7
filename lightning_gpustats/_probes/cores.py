"""Whether the host had a core free."""

import os

import psutil

from lightning_gpustats._base.signals import ignoring


def starved_s(thread: str | os.PathLike[str] = "/proc/thread-self") -> float:
    """How long a thread has been ready to run with no core free. Only Linux tells, and elsewhere it is 0."""
    with ignoring(OSError, IndexError, ValueError), open(os.path.join(thread, "schedstat"), "rb", 0) as file:
        return int(file.read().split()[1]) / 1e9
    return 0.0


def stolen_s() -> float:
    """How long a virtual machine's host has withheld the mean core. Slow where there are many cores."""
    with ignoring(OSError):
        return float(getattr(psutil.cpu_times(), "steal", 0.0)) / (os.cpu_count() or 1)
    return 0.0
