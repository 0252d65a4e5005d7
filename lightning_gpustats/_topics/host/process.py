"""Charts the CPU time of this process with its DataLoader workers, and the memory of both."""

import os
import socket
from collections.abc import Iterator

import psutil

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.output import Point
from lightning_gpustats._private_api import cpython
from lightning_gpustats._records.host import HostOfRank
from lightning_gpustats._util import clock, host
from lightning_gpustats._util.counters import MIN_SPAN_S, Counter
from lightning_gpustats._util.signals import ignoring


class ProcessCollector(Collector):
    name = "the host's figures"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._is_charted = context.job.rank == 0 and "host" in context.options.groups
        self._cpu_s = Counter()
        self._cpu_read_at = 0.0
        self._worker_pids: list[int] = []

    def start(self) -> None:
        if self._is_charted:
            self._busy_cores()

    def request(self, step: int) -> None:
        if not self._is_charted:
            return
        values = {"host/rss_mib": host.resident().mib}
        if workers_mib := _workers_rss_mib():
            values["host/workers_rss_mib"] = workers_mib
        if clock.now() - self._cpu_read_at >= MIN_SPAN_S and (cores := self._busy_cores()) is not None:
            values["host/cpu_pct"] = min(100.0, 100 * cores / host.usable_cores())
        self.context.channel.points.append(Point(step, values))

    def _busy_cores(self) -> float | None:
        """Returns the cores in use on average, since the last call."""
        self._cpu_read_at = clock.now()
        return self._cpu_s.advance(_cpu_seconds(), self._cpu_read_at)

    def evidence(self) -> Iterator[HostOfRank]:
        # The workers have ended by the last report, so the latest that were seen are kept.
        self._worker_pids = [child.pid for child in cpython.children()] or self._worker_pids
        yield HostOfRank(host=socket.gethostname(), pids=(os.getpid(), *self._worker_pids))


def _workers_rss_mib() -> float:
    """Sums the workers' resident memory. Pages that several workers share count once for each."""
    total_mib = 0.0
    for pid in cpython.worker_pids():
        with ignoring(OSError, psutil.Error):  # It has just ended.
            total_mib += host.resident(pid).mib
    return total_mib


def _cpu_seconds() -> float:
    """Returns the CPU time of this process and its children.

    Once a child is reaped, its time counts as its parent's.
    """
    pids = [child.pid for child in cpython.children()]
    if server_pid := cpython.fork_server_pid():
        pids.append(server_pid)
    seconds = sum(os.times()[:4])  # User and system time, of the process and of its reaped children.
    for pid in pids:
        with ignoring(psutil.Error):
            seconds += sum(psutil.Process(pid).cpu_times()[:4])
    return seconds
