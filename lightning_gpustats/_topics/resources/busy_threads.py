"""Counts the threads that want a core, and how many of them wait for one. Only Linux tells."""

import os
import threading
import time

from lightning_gpustats._core.context import Context
from lightning_gpustats._records.resources import BusyThreads
from lightning_gpustats._topics.resources.gauges import Gauge
from lightning_gpustats._util import host
from lightning_gpustats._util.backoff import Backoff

_BUSY_SHARE = 0.1
"""Of the time, a busy thread is on a core or ready for one."""
_LEAST_S = 0.9


class BusyThreadsGauge(Gauge):
    """Reads how many threads want a core.

    Make it on the training thread. Python's other threads are left out, since they wait for the GIL.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.record: BusyThreads | None = None
        self._training_thread = threading.get_native_id()
        self._due = Backoff(0.0)
        self._began_at = 0.0
        self._first: dict[str, host.Scheduling] | None = None

    def read(self) -> None:
        if not (self.context.tape.is_steady and self._due.is_due()):
            return
        threads = self._read_threads()
        if self._first is None:
            self._first = threads
            self._began_at = time.monotonic()
        elif threads and (span_s := time.monotonic() - self._began_at) >= _LEAST_S:
            self.record = _since(self._first, threads, span_s)

    def _read_threads(self) -> dict[str, host.Scheduling]:
        others = {str(each.native_id) for each in threading.enumerate()} - {str(self._training_thread)}
        return {thread: host.scheduling(thread) for thread in host.thread_ids() if thread not in others}


def _since(first: dict[str, host.Scheduling], now: dict[str, host.Scheduling], span_s: float) -> BusyThreads:
    running = []
    waiting = []
    for name, thread in now.items():
        before = first.get(name, host.Scheduling())
        running_share = (thread.running_s - before.running_s) / span_s
        waiting_share = (thread.starved_s - before.starved_s) / span_s
        if running_share + waiting_share >= _BUSY_SHARE:
            running.append(running_share)
            waiting.append(waiting_share)
    setting = os.environ.get("OMP_NUM_THREADS", "")
    omp_num_threads = int(setting) if setting.isdecimal() else None
    return BusyThreads(len(running), round(sum(running), 2), round(sum(waiting), 2), omp_num_threads)
