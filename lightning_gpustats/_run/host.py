"""This process and its DataLoader workers."""

import multiprocessing
import os
from contextlib import suppress
from pathlib import Path

import psutil

from lightning_gpustats import _time
from lightning_gpustats._gpu.counters import MIN_SPAN_S, Counter
from lightning_gpustats._gpu.metrics import MIB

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
        self.cores = usable_cores()
        self._process = psutil.Process()
        self._cpu_s = Counter()
        self._cpu_read_at = 0.0
        self._cpu_pct()

    def values(self) -> dict[str, float]:
        values = {"host/rss_mib": self._process.memory_info().rss / MIB}
        if _time.now() - self._cpu_read_at >= MIN_SPAN_S and (cpu_pct := self._cpu_pct()) is not None:
            values["host/cpu_pct"] = cpu_pct
        return values

    def private_mib(self) -> float:
        """Resident memory less mapped files: a memory-mapped data set grows those, and that is no leak."""
        memory = self._process.memory_info()
        return float(memory.rss - getattr(memory, "shared", 0)) / MIB

    def _cpu_pct(self) -> float | None:
        workers = worker_pids()  # First: this reaps the ended ones, whose time then counts as our children's.
        seconds = sum(os.times()[:4])
        for pid in workers:
            with suppress(psutil.Error):
                seconds += sum(psutil.Process(pid).cpu_times()[:2])
        self._cpu_read_at = _time.now()
        rate = self._cpu_s.advance(seconds, self._cpu_read_at)
        return None if rate is None else min(100.0, 100 * rate / self.cores)
