"""Whether a process that left a note of itself is still there."""

import os
import socket
from pathlib import Path

import psutil

from lightning_gpustats._util.signals import ignoring

ALIVE = "alive"
SUSPENDED = "suspended"
GONE = "gone"

_SAME_START_S = 1.5


def machine() -> str:
    """Identifies this machine and its process ids.

    Containers on one host may share its name, and yet each have process ids of their own.
    """
    parts = [socket.gethostname()]
    with ignoring(OSError):  # Only Linux has these.
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)


def start_times(process: psutil.Process) -> tuple[float, float]:
    """Returns when it started, in seconds since 1970, and since the machine booted."""
    started_at = process.create_time()
    return started_at, started_at - psutil.boot_time()


def state_of(pid: int, started: tuple[float, float]) -> str | None:
    """Returns the state of a process on this machine, with its `start_times`.

    None where the system hides it from us.
    """
    try:
        process = psutil.Process(pid)
        pairs = zip(start_times(process), started, strict=True)
        is_the_same = any(abs(now - then) <= _SAME_START_S for now, then in pairs)
        status = process.status()
    except psutil.NoSuchProcess:
        # A /proc that is mounted with hidepid leaves other users' processes out.
        return None if psutil.pid_exists(pid) else GONE
    except (psutil.Error, ValueError, OverflowError):
        return None
    if not is_the_same or status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
        return GONE
    return SUSPENDED if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) else ALIVE
