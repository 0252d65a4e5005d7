"""This process and its DataLoader workers."""

import mmap
import multiprocessing
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from lightning_gpustats._base import clock as _time
from lightning_gpustats._gpu.counters import MIN_SPAN_S, Counter
from lightning_gpustats._records.keys import MIB

_CGROUP = Path("/sys/fs/cgroup")


def affinity() -> list[int]:
    if hasattr(psutil.Process, "cpu_affinity"):
        return sorted(psutil.Process().cpu_affinity())
    return list(range(os.cpu_count() or 1))


def usable_cores() -> float:
    """The cores in our affinity mask, or the container's CPU quota where that is less."""
    cores = float(len(affinity()))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No such cgroup version, or a quota of "max".
            quota, period = (int(word) for name in files for word in (_CGROUP / name).read_text().split())
            if quota > 0 < period:
                cores = min(cores, quota / period)
    return cores


def worker_pids() -> list[int]:
    """Not psutil's children: finding those reads all of /proc, and they include the other ranks."""
    return [child.pid for child in multiprocessing.active_children() if child.pid]


class Host:
    def __init__(self) -> None:
        self._cores = usable_cores()
        self._process = psutil.Process()
        self._statm: int | None = None
        if sys.platform == "linux":  # psutil reads the same file, but opens it each time.
            with suppress(OSError):
                self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._cpu_s = Counter()
        self._cpu_read_at = 0.0
        self._cpu_pct()

    def values(self) -> dict[str, float]:
        values = {"host/rss_mib": self._resident_mib()[0]}
        if _time.now() - self._cpu_read_at >= MIN_SPAN_S and (cpu_pct := self._cpu_pct()) is not None:
            values["host/cpu_pct"] = cpu_pct
        return values

    def private_mib(self) -> float:
        """Resident memory less mapped files: a memory-mapped data set grows those, and that is no leak."""
        resident, mapped = self._resident_mib()
        return resident - mapped

    def close(self) -> None:
        statm, self._statm = self._statm, None
        if statm is not None:
            os.close(statm)

    def _resident_mib(self) -> tuple[float, float]:
        """All of it, and the part in mapped files where the system tells that."""
        if self._statm is None:
            memory = self._process.memory_info()
            return memory.rss / MIB, getattr(memory, "shared", 0) / MIB
        pages = os.pread(self._statm, 256, 0).split()
        return int(pages[1]) * mmap.PAGESIZE / MIB, int(pages[2]) * mmap.PAGESIZE / MIB

    def _cpu_pct(self) -> float | None:
        workers = worker_pids()  # First: this reaps the ended ones, whose time then counts as our children's.
        seconds = sum(os.times()[:4])
        for pid in workers:
            with suppress(psutil.Error):
                seconds += sum(psutil.Process(pid).cpu_times()[:2])
        self._cpu_read_at = _time.now()
        rate = self._cpu_s.advance(seconds, self._cpu_read_at)
        return None if rate is None else min(100.0, 100 * rate / self._cores)
