"""Whether the host had a core free."""

import os

from lightning_gpustats._base.signals import ignoring


def starved_s(thread: str | os.PathLike[str] = "/proc/thread-self") -> float:
    """How long a thread has been ready to run with no core free. Only Linux tells, and elsewhere it is 0."""
    with ignoring(OSError, IndexError, ValueError), open(os.path.join(thread, "schedstat"), "rb", 0) as file:
        return int(file.read().split()[1]) / 1e9
    return 0.0
