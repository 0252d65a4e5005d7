"""This process and its DataLoader workers."""

import functools
import math
import mmap
import multiprocessing
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from lightning_gpustats._base import clock
from lightning_gpustats._base.signals import ignoring
from lightning_gpustats._gpu.counters import MIN_SPAN_S, Counter
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.job import Point
from lightning_gpustats._records.keys import MIB

_CGROUP = Path("/sys/fs/cgroup")


def affinity() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    if hasattr(psutil.Process, "cpu_affinity"):
        return sorted(psutil.Process().cpu_affinity())
    return list(range(os.cpu_count() or 1))


def usable_cores() -> float:
    """The cores in our affinity mask, or the container's CPU quota where that is less."""
    return min(float(len(affinity())), _quota_cores())


@functools.cache
def _quota_cores() -> float:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with ignoring(OSError, ValueError):  # No such cgroup version, or a quota of "max".
            quota, period = (int(word) for name in files for word in (_CGROUP / name).read_text().split())
            if quota > 0 < period:
                return quota / period
    return math.inf


def children() -> list[Any]:
    """The processes that multiprocessing has started. For any thread.

    `active_children` would reap them, and could take an exit code from the user. psutil's `children` reads
    all of /proc, and includes the other ranks.
    """
    return [child for child in multiprocessing.process._children.copy() if child._popen]  # type: ignore[attr-defined]


def resident_mib() -> tuple[float, float]:
    """All of it, and the part in mapped files where the system tells that."""
    if sys.platform == "linux":  # psutil reads the same file, and takes ten times as long.
        statm = os.open("/proc/self/statm", os.O_RDONLY)
        try:
            pages = os.read(statm, 256).split()
        finally:
            os.close(statm)
        return int(pages[1]) * mmap.PAGESIZE / MIB, int(pages[2]) * mmap.PAGESIZE / MIB
    memory = psutil.Process().memory_info()
    return memory.rss / MIB, getattr(memory, "shared", 0) / MIB


def _cpu_seconds() -> float:
    pids = [child.pid for child in children()]  # Once one is reaped, its time counts as its parent's.
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    seconds = sum(os.times()[:4])
    for pid in filter(None, (*pids, getattr(server, "_forkserver_pid", None))):
        with ignoring(psutil.Error):
            seconds += sum(psutil.Process(pid).cpu_times()[:4])
    return seconds


class HostProbe(Probe):
    name = "the host's figures"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._is_charted = context.job.rank == 0 and "host" in context.options.groups
        self._cpu_s = Counter()
        self._cpu_read_at = 0.0
        self._worker_pids: list[int] = []

    def open(self) -> None:
        if self._is_charted:
            self._cpu_rate()

    def _cpu_rate(self) -> float | None:
        self._cpu_read_at = clock.now()
        return self._cpu_s.advance(_cpu_seconds(), self._cpu_read_at)

    def request(self, step: int) -> None:
        if self._is_charted:
            values = {"host/rss_mib": resident_mib()[0]}
            if clock.now() - self._cpu_read_at >= MIN_SPAN_S and (rate := self._cpu_rate()) is not None:
                values["host/cpu_pct"] = min(100.0, 100 * rate / usable_cores())
            self.context.points.append(Point(step, values))

    def report(self) -> Mapping[str, object]:
        self._worker_pids = [child.pid for child in children()] or self._worker_pids
        return {"host": socket.gethostname(), "pids": (os.getpid(), *self._worker_pids)}
