"""Reads the host's memory, the workers' memory and the count of threads."""

import time

import psutil

from lightning_gpustats._core.context import Context
from lightning_gpustats._private_api import cpython
from lightning_gpustats._util import host, limits
from lightning_gpustats._util.backoff import Backoff, Milestones, RestWhileUnchanged
from lightning_gpustats._util.signals import ignoring
from lightning_gpustats._util.units import MIB

_LONGEST_TURN_S = 0.02
_GAP_OF_AGE = 0.2
"""The time to the next reading of the workers, as a share of their age."""


class Gauge:
    """Reads one resource into its track, on the thread that ticks."""

    allowance_s = 0.1
    """The CPU time that it may use before it is rationed, so that a short run can be judged."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.timing = RestWhileUnchanged()
        """A gauge that never calls its `note` is read at every tick."""

    def read(self) -> None:
        raise NotImplementedError


class HostMemory(Gauge):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._limit_due = Backoff(0.0, longest_s=4.0)

    def read(self) -> None:
        track = self.context.resources.host_memory_mib
        with ignoring(OSError):  # The process has no file left to open.
            track.add(host.resident().own_mib)
            if self._limit_due.is_due() or track.surge:
                limit = limits.of_memory()
                track.note_limit(limit.limit_mib, limit.used_mib)


class Threads(Gauge):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._process = psutil.Process()
        self._limit = limits.of_threads()

    def read(self) -> None:
        track = self.context.resources.threads
        with ignoring(OSError):  # The process has no file left to open.
            threads = self._process.num_threads()
            track.add(threads)
            self.timing.note(threads)
            if self._limit:
                track.note_limit(self._limit, threads)


class WorkersMemory(Gauge):
    """What the DataLoaders' workers do not share. To read that walks their page tables."""

    allowance_s = 0.4

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._unreadable: set[int] = set()
        self._meet(set())

    def _meet(self, pids: set[int]) -> None:
        self.context.resources.workers_memory_mib.start_again()
        self._pids = pids
        self._born_at = time.monotonic()
        self._readings = Milestones(1 + _GAP_OF_AGE)
        self._mib_by_pid: dict[int, float] = {}

    def read(self) -> None:
        pids = cpython.worker_pids() - self._unreadable
        if pids != self._pids:
            self._meet(pids)
        is_under_way = bool(self._mib_by_pid)
        if not (pids and (is_under_way or self._readings.is_due(time.monotonic() - self._born_at))):
            return
        self._read_some()
        if len(self._mib_by_pid) == len(pids):
            self._add(sum(self._mib_by_pid.values()))
            self._mib_by_pid = {}

    def _read_some(self) -> None:
        began_s = time.thread_time()
        for pid in self._pids - self._mib_by_pid.keys():
            with ignoring(psutil.Error, OSError):  # It has just ended, or the system does not tell.
                if own_bytes := psutil.Process(pid).memory_full_info().uss:  # One that is ending has none.
                    self._mib_by_pid[pid] = own_bytes / MIB
            if pid not in self._mib_by_pid:
                self._unreadable = (self._unreadable & cpython.worker_pids()) | {pid}
            if time.thread_time() - began_s > _LONGEST_TURN_S:  # The others wait for the next tick.
                break

    def _add(self, mib: float) -> None:
        resources = self.context.resources
        track = resources.workers_memory_mib
        # Neither the workers' start nor a validation's workers make a climb.
        if self.context.tape.steady_since is None:
            track.note(mib)
        else:
            track.add(mib)
        of_host = resources.host_memory_mib.record()
        if of_host and of_host.limit:
            track.note_limit(of_host.limit, mib)
