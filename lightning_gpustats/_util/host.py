"""This process's memory and cores, and whether it had to wait for a core."""

import ctypes
import functools
import math
import mmap
import os
import sys
import threading
import time
from collections.abc import Iterator
from itertools import repeat
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import psutil

from lightning_gpustats._util import background
from lightning_gpustats._util.signals import ignoring, pass_on_if_signalled
from lightning_gpustats._util.units import MIB

_MOST_BYTES_READ = 16_384
_MOST_BYTES_OF_LINE = 256
_FUTEX_WAITS = (b"0x80", b"0x89", b"0x189")
"""The second argument of such a call: plain or with a bit set, and by either clock."""
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # Version 2, and version 1.


class Resident(NamedTuple):
    mib: float
    mapped_mib: float
    """The part of it that lies in mapped files. 0 where the system does not tell."""
    reserved_mib: float | None = None
    """All that it has allocated, resident or not. Only Linux tells."""

    @property
    def own_mib(self) -> float:
        """The resident memory without mapped files, such as a data set's, which the kernel can drop."""
        return self.mib - self.mapped_mib


def read_system_file(path: str | Path) -> bytes:
    """Returns the start of a file in /proc or /sys. `open` would let the GIL go twice as often."""
    number = os.open(path, os.O_RDONLY)
    try:
        return os.read(number, _MOST_BYTES_READ)
    finally:
        os.close(number)


def resident(pid: int | None = None) -> Resident:
    """Returns a process's resident memory, by default this one's."""
    if sys.platform != "linux":
        memory = psutil.Process(pid).memory_info()
        return Resident(memory.rss / MIB, getattr(memory, "shared", 0) / MIB)
    # psutil reads the same file, and takes ten times as long. This runs in each of a run's first steps.
    pages = read_system_file(f"/proc/{pid or 'self'}/statm").split()
    page_mib = mmap.PAGESIZE / MIB
    return Resident(int(pages[1]) * page_mib, int(pages[2]) * page_mib, int(pages[5]) * page_mib)


def affinity() -> list[int]:
    """Returns the numbers of the cores that this process may run on."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    if hasattr(psutil.Process, "cpu_affinity"):
        return sorted(psutil.Process().cpu_affinity())
    return list(range(os.cpu_count() or 1))


def usable_cores() -> float:
    """Returns the cores in our affinity mask, or the container's CPU quota where that is less."""
    return min(float(len(affinity())), _quota_cores())


@functools.cache
def _quota_cores() -> float:
    for names in _QUOTA_FILES:
        with ignoring(OSError, ValueError):  # No such cgroup version, or a quota of "max".
            words = " ".join((_CGROUP / name).read_text() for name in names).split()
            quota, period = map(int, words)
            if quota > 0 and period > 0:
                return quota / period
    return math.inf


class Scheduling(NamedTuple):
    """What a thread has had of the cores since it began."""

    running_s: float = 0.0
    starved_s: float = 0.0
    """Ready to run, with no core free."""
    turns: int = 0
    """How often it was put on a core. 0 where the system does not tell: only Linux does."""


def scheduling(native_id: int | str | None = None) -> Scheduling:
    """Returns the scheduler's figures of one of this process's threads, by default the caller."""
    path = "/proc/thread-self/schedstat" if native_id is None else f"/proc/self/task/{native_id}/schedstat"
    with ignoring(OSError, ValueError):
        running_ns, starved_ns, turns = map(int, _read_keeping_gil(path).split())
        return Scheduling(running_ns / 1e9, starved_ns / 1e9, turns)
    return Scheduling()


def is_in_other_sleep_than_gils(native_id: int | None) -> bool:
    """Tells whether a thread is seen asleep in any way but the GIL's: on a futex, with a time limit."""
    words = _system_call_of(native_id)
    if len(words) < 5:  # It runs, or the system does not tell.
        return False
    _call, _address, operation, _value, time_limit = words[:5]
    return not (operation in _FUTEX_WAITS and int(time_limit, 16))


def is_running(native_id: int | None) -> bool:
    """Tells whether a thread is seen to be on a core, or ready for one."""
    return _system_call_of(native_id) == [b"running"]


def _system_call_of(native_id: int | None) -> list[bytes]:
    return _read_keeping_gil(f"/proc/self/task/{native_id}/syscall").split()


def _read_keeping_gil(path: str) -> bytes:
    """Returns a line about one of our threads from /proc. Empty where it cannot be read.

    Beside a thread that runs Python, `read_system_file` waits a switch interval for each of its three calls.
    """
    if sys.platform != "linux":
        return b""
    libc = _libc_keeping_gil()
    line = ctypes.create_string_buffer(_MOST_BYTES_OF_LINE)
    number = libc.open(path.encode(), os.O_RDONLY | os.O_CLOEXEC)
    if number >= 0:
        try:
            libc.read(number, line, ctypes.c_size_t(_MOST_BYTES_OF_LINE))
        finally:
            libc.close(number)
    return line.value


@functools.cache
def _libc_keeping_gil() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


_THREADS_CPU_CLOCK = 0b110
"""The low bits of such a clock's id in Linux. The others hold the thread's id, inverted."""


def cpu_s_of_thread(native_id: int | None) -> float:
    """Reads no file, and so keeps the GIL. 0 for a thread that has ended, and outside Linux."""
    if sys.platform == "linux" and native_id:
        try:  # `ignoring` would take longer than the reading, which every waking takes of every thread.
            # pthread_getcpuclockid gives the same id, but may crash on a thread that has ended.
            return time.clock_gettime(~native_id << 3 | _THREADS_CPU_CLOCK)
        except OSError as error:
            pass_on_if_signalled(error)
    return 0.0


def starved_s(native_id: int | str | None = None) -> float:
    return scheduling(native_id).starved_s


def sleeps(native_id: int | None = None) -> int:
    """Returns how often a thread has given up its core to wait. 0 where the system does not tell."""
    if sys.platform != "linux":
        return 0
    if native_id is None:
        return next(own_sleeps())
    with ignoring(OSError, ValueError, IndexError):
        status = read_system_file(f"/proc/self/task/{native_id}/status")
        return int(status.partition(b"\nvoluntary_ctxt_switches:")[2].split()[0])
    return 0


def times_off_core() -> int:
    """Returns how often the calling thread has given up its core, or lost it. 0 outside Linux."""
    if sys.platform != "linux":
        return 0
    import resource  # Windows has none.

    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_nvcsw + usage.ru_nivcsw


def own_sleeps() -> Iterator[int]:
    """Yields `sleeps` of the thread that asks. It runs no bytecode, so the GIL cannot change hands in it."""
    if sys.platform != "linux":
        return repeat(0)
    import resource  # Windows has none.

    return map(attrgetter("ru_nvcsw"), map(resource.getrusage, repeat(resource.RUSAGE_THREAD)))


def thread_ids() -> list[str]:
    """Returns the native ids of this process's threads, Python's or not. Only Linux tells."""
    with ignoring(OSError):
        return os.listdir("/proc/self/task")
    return []


def starved_of_all_threads_s() -> float:
    """Sums the threads' waits for a core, without the monitor's own, which hold nobody up.

    Slow where there are many.
    """
    ours = {str(each.native_id) for each in threading.enumerate() if background.is_ours(each)}
    return sum(starved_s(thread) for thread in thread_ids() if thread not in ours)


def starved_of_threads_named_s(word: str) -> float:
    """Sums the waits for a core of the threads that have this word in their system name."""
    return sum(starved_s(thread) for thread in thread_ids() if word.encode() in _system_name_of(thread))


def _system_name_of(thread: str) -> bytes:
    with ignoring(OSError):  # It may have ended.
        return read_system_file(f"/proc/self/task/{thread}/comm")
    return b""


class StolenTime:
    """How long a virtual machine's host has withheld the mean core, from the first reading to the last."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._first_s: float | None = None

    def read(self) -> float:
        """Updates `seconds`, and returns it. Slow where there are many cores."""
        with ignoring(OSError, IndexError, TypeError, ValueError):  # A container may have no /proc/stat.
            total_s = getattr(psutil.cpu_times(), "steal", 0.0) / (os.cpu_count() or 1)
            if self._first_s is None:
                self._first_s = total_s
            self.seconds = max(self.seconds, total_s - self._first_s)
        return self.seconds
