"""The DataLoader workers' own memory. Reading it walks their page tables, so it is rationed."""

import time

import psutil

from lightning_gpustats._base.signals import ignoring
from lightning_gpustats._probes import host
from lightning_gpustats._records.keys import MIB
from lightning_gpustats._records.memory import WorkersClimb

# A first allowance of CPU time lets a short run be judged. After it, reading gets this share of a core.
_ALLOWANCE_S, _SHARE, _TURN_S = 0.4, 0.001, 0.02
_GAP_OF_AGE, _MIN_READINGS, _MAX_READINGS = 0.3, 5, 12


class WorkerMemory:
    """For the thread that ticks. Any thread may read `mib` and `climb`."""

    def __init__(self) -> None:
        self.mib: float | None = None
        self.climb: WorkersClimb | None = None
        self._paid_at = time.monotonic() - _ALLOWANCE_S / _SHARE
        self._born_at = self._due_at = 0.0
        self._pids: set[int] = set()
        self._own_mib: dict[int, float] = {}
        self._readings: list[tuple[int, float]] = []

    def read_if_due(self, step: int) -> None:
        now = time.monotonic()
        if now < self._paid_at:
            return
        pids = {child.pid for child in host.children() if child.daemon}
        if pids != self._pids:
            self._pids, self._own_mib, self._readings = pids, {}, []
            self._born_at = self._due_at = now
        if now < self._due_at or not pids:
            return
        began_s = time.thread_time()
        for pid in pids - self._own_mib.keys():
            with ignoring(psutil.Error):  # It has just ended, or the system does not tell.
                self._own_mib[pid] = psutil.Process(pid).memory_full_info().uss / MIB
            if time.thread_time() - began_s > _TURN_S:  # The others wait for the next tick.
                break
        self._paid_at += (time.thread_time() - began_s) / _SHARE
        if len(self._own_mib) == len(pids):
            self.mib, self._own_mib = round(sum(self._own_mib.values()), 1), {}
            self._due_at = now + _GAP_OF_AGE * (now - self._born_at)
            self._add(step, self.mib)

    def _add(self, step: int, mib: float) -> None:
        readings, best = self._readings, self.climb
        readings.append((step, mib))
        if len(readings) > _MAX_READINGS:
            del readings[min(range(1, _MAX_READINGS), key=lambda n: readings[n + 1][0] - readings[n - 1][0])]
        first_step, first_mib = readings[0]
        is_best = not best or best.first_step == first_step or mib - first_mib > best.mib[-1] - best.mib[0]
        if len(readings) >= _MIN_READINGS and is_best:
            levels = tuple(level for _, level in readings)
            self.climb = WorkersClimb(len(self._pids), levels, first_step, step - first_step)
