"""What runs inside a DataLoader worker. It may be ended at any moment, so it writes its sums as it goes."""

import json
import operator
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType
from typing import Any

import psutil
import torch

from lightning_gpustats._core.context import StuckWorker
from lightning_gpustats._core.sampling import known_calls
from lightning_gpustats._core.sampling.bursts import Bursts
from lightning_gpustats._core.sampling.held_lines import may_follow_its_cause
from lightning_gpustats._core.sampling.long_calls import Look
from lightning_gpustats._core.sections import SectionRecorder
from lightning_gpustats._core.totals import add_to, new_sums
from lightning_gpustats._private_api import cpython, data_loader, stack_copy
from lightning_gpustats._private_api.access import Site
from lightning_gpustats._topics.loading.shared_memory import Slot, WorkerSlots
from lightning_gpustats._util import frames, host
from lightning_gpustats._util.background import BackgroundLoop
from lightning_gpustats._util.notices import Notices
from lightning_gpustats._util.patch import Patch
from lightning_gpustats._util.signals import ignoring
from lightning_gpustats._util.stalls import BURST_FACTOR, StallDetector

_WHAT = "watching a DataLoader worker"
_MOST_LINES = 60
_LONG_STUCK_S = 0.5
_SLOWER_WHILE_STUCK = 5
_REST_S = 0.25
_BATCHES_WITH_A_COUNT_OF_THREADS = (2, 16, 256)
_OTHER_THREADS = 2
"""A worker also has one that feeds its queue, and ours."""
_SPINNING_CORES = 0.5


class WorkerInit:
    """Stands in for a loader's worker_init_fn, and calls that in turn."""

    def __init__(self, users_function: Callable[[int], object] | None, slots: WorkerSlots) -> None:
        self.users_function = users_function
        self.slots = slots

    def __call__(self, worker: int) -> None:
        agent = None
        with Notices().guard(_WHAT):
            if parts := data_loader.worker_parts():
                agent = _Agent(self.slots, worker, *parts)
        if self.users_function is not None:
            self.users_function(worker)
        if agent:
            agent.task = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Gives the shared memory only to a spawned worker. A copy of the loader gets the user's function."""
        if cpython.is_spawning():
            return WorkerInit, (self.users_function, self.slots)
        return operator.getitem, ([self.users_function], 0)


class _Agent:
    """Times the worker's batches, and samples its stack from a thread of its own."""

    def __init__(self, slots: WorkerSlots, worker: int, fetchers: list[Site], entry: CodeType) -> None:
        self.task: str | None = "start"
        """Is "start" up to the end of the first batch, and then "fetch". None while it waits for work."""
        self._slots = slots
        self._worker = worker
        self._entry = entry
        self._watched_thread = threading.get_ident()
        self._native_id = threading.get_native_id()
        self._stuck_since: tuple[float, float] | None = None
        """The time, and the CPU time that it had wanted by then."""
        self._guard = Notices().guard(_WHAT)
        self._sections = SectionRecorder(Notices(), None)
        self._fetch_times = StallDetector(BURST_FACTOR)
        self._sums = new_sums()
        self._samples = new_sums()
        self._weight = 1
        """How many samples each now stands for."""
        self._has_new_samples = False
        self._batches_at_last_turn: float | None = None
        loop = BackgroundLoop("worker", self._take_turn, guard=self._guard)
        self._bursts = Bursts(self._watched_thread, self._entry, self._look, loop)

        self._sections.start()
        for owner, name in fetchers:  # The patch ends with the process.
            Patch(owner, name, self._timed(getattr(owner, name)))
        loop.start()

    def _timed(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def fetch(*arguments: Any) -> Any:
            # A data set may read from a DataLoader of its own, whose batches are none of this worker's.
            if sys._getframe(1).f_code is not self._entry:
                return original(*arguments)
            self.task = "fetch" if self._sums else "start"
            began = time.perf_counter()
            began_cpu = _wanted_cpu_s()
            try:
                batch = original(*arguments)
            finally:
                self.task = None
            with self._guard:
                self._count_batch(time.perf_counter() - began, _wanted_cpu_s() - began_cpu)
            return batch

        return fetch

    def _count_batch(self, fetch_s: float, cpu_s: float) -> None:
        burst_s = self._fetch_times.excess_s(fetch_s)
        self._fetch_times.learn([fetch_s])
        add_to(self._sums, {"batches": 1, "fetch_s": fetch_s, "cpu_s": cpu_s, "burst_s": burst_s})
        add_to(self._sums, self._sections.take_host_seconds())
        if self._sums["batches"] in _BATCHES_WITH_A_COUNT_OF_THREADS:
            with ignoring(psutil.Error):
                self._sums["threads"] = _busy_threads()
        self._slots.write(self._worker, Slot.SUMS, self._sums)

    def _line(self) -> frames.Line | None:
        return frames.blame(stack_copy.of_thread(self._watched_thread, self._entry))

    def _look(self, look: Look, seconds: float, samples: int) -> None:
        task = self.task
        if task is None and self._sums:
            return
        line = None if look.may_have_missed else frames.blame(look.stack)
        # Between worker_init_fn and the first batch, torch opens a stream, which runs the user's code too.
        if task is None and line is None:
            return
        call = known_calls.call_at(line, look.stack)
        key = json.dumps([task or "start", line, call, may_follow_its_cause(look, line)])
        if key not in self._samples and len(self._samples) >= _MOST_LINES:
            key = json.dumps([task or "start", None, "", False])
        self._samples[key] += samples * self._weight
        self._has_new_samples = True

    def _take_turn(self) -> float:
        period_s = self._slots.period_s.value
        if period_s:
            # Or the CPU time of our own sampling would pass for a stuck worker's work.
            is_long_stuck = self._stuck_since and time.monotonic() - self._stuck_since[0] > _LONG_STUCK_S
            self._weight = _SLOWER_WHILE_STUCK if is_long_stuck else 1
            self._bursts.take_one(period_s * self._weight)
        if self._has_new_samples:
            self._has_new_samples = False
            self._slots.write(self._worker, Slot.LINES, self._samples)
        batches = self._sums.get("batches", 0)
        is_stuck = self.task and batches == self._batches_at_last_turn
        self._slots.write(self._worker, Slot.STUCK, self._standstill() if is_stuck else None)
        self._batches_at_last_turn = batches
        if not is_stuck:
            self._stuck_since = None
        return 0.0 if period_s else _REST_S

    def _standstill(self) -> StuckWorker:
        scheduling = host.scheduling(self._native_id)
        now = (time.monotonic(), scheduling.running_s + scheduling.starved_s)
        since = self._stuck_since = self._stuck_since or now
        return StuckWorker(
            self._line(), is_spinning=now[1] - since[1] > _SPINNING_CORES * (now[0] - since[0])
        )


def _wanted_cpu_s() -> float:
    """Adds the wait for a free core to the CPU time, or it would pass for a wait for a disk."""
    return time.process_time() + host.starved_s()


def _busy_threads() -> int:
    used_s = [thread.user_time + thread.system_time for thread in psutil.Process().threads()]
    busy = sum(seconds >= max(0.02, max(used_s) / 10) for seconds in used_s) - _OTHER_THREADS
    # torch starts its pool only once an operator has had work for it.
    return max(busy, min(torch.get_num_threads(), len(used_s) - _OTHER_THREADS))
