"""The training process's view of the workers that are running. A pool is the workers of one iterator."""

import json
import threading
import weakref
from collections.abc import Set
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import psutil

from lightning_gpustats._core.context import StuckWorker
from lightning_gpustats._core.sampling.line_times import Spot
from lightning_gpustats._private_api import data_loader
from lightning_gpustats._topics.loading.shared_memory import Slot, WorkerSlots
from lightning_gpustats._topics.loading.tally import LoaderTally
from lightning_gpustats._util.signals import ignoring

_PERIOD_S = 0.016
"""For each sample, of all a pool's workers together."""
_ENOUGH_SAMPLES = 400
_SLOWER_AFTER_ENOUGH = 10


@dataclass
class _Pool:
    tally: LoaderTally
    slots: WorkerSlots
    iterator: Any
    """A weak proxy. A reference held on our own thread could be the last, and shut the workers down there."""
    pids: list[int]
    last_read: dict[tuple[int, Slot], dict[str, float]] = field(default_factory=dict)
    """By worker and slot."""
    counts_at_probe: tuple[int, int] | None = None
    """The batches taken and trained on, at the last probe. A new pass or a validation clears it."""

    @property
    def has_ended(self) -> bool:
        with ignoring(ReferenceError):
            return data_loader.has_shut_down(self.iterator)
        return True

    @property
    def has_lost_a_worker(self) -> bool:
        with ignoring(ReferenceError):
            at_work = compress(self.pids, data_loader.which_are_at_work(self.iterator))
            return not all(map(_is_alive, at_work))
        return False

    def count_taken(self, trained: int) -> None:
        taken = None
        with ignoring(ReferenceError):
            taken = data_loader.batches_taken(self.iterator)
        if taken is None:
            return
        taken_before, trained_before = self.counts_at_probe or (taken, trained)
        self.counts_at_probe = (taken, trained)
        if taken > taken_before:  # Persistent workers may be idle between their passes.
            self.tally.taken += taken - taken_before
            self.tally.trained += trained - trained_before

    def take_news(self, worker: int, slot: Slot) -> dict[str, float]:
        """Returns what the sums on that slot have gained since they were last read."""
        before = self.last_read.setdefault((worker, slot), {})
        totals = self.slots.read(worker, slot) or {}
        gains = {key: total - before.get(key, 0.0) for key, total in totals.items()}
        before.update(totals)
        return gains


_pools_by_iterator: "weakref.WeakKeyDictionary[Any, _Pool]" = weakref.WeakKeyDictionary()
"""Persistent workers outlive a run, and the next one takes them over."""


class WorkerPools:
    """Follows the running workers. Safe on any thread."""

    def __init__(self) -> None:
        self._running: dict[WorkerSlots, _Pool] = {}
        self._sampled_lines: Set[str] = frozenset()
        self._collecting = threading.Lock()

    def running(self) -> list[_Pool]:
        return list(self._running.values())

    def follow(self, iterator: Any, tally: LoaderTally, new_slots: WorkerSlots | None) -> None:
        if new_slots:
            pids = list(data_loader.worker_pids(iterator))
            _pools_by_iterator[iterator] = _Pool(tally, new_slots, weakref.proxy(iterator), pids)
        pool = _pools_by_iterator.get(iterator)
        if pool is None:
            return
        pool.counts_at_probe = None  # The new pass may be a validation's, or begin by skipping batches.
        if pool.slots not in self._running:
            pool.tally = tally
            self._running[pool.slots] = pool

    def sample_for(self, lines: Set[str]) -> None:
        if lines != self._sampled_lines:
            self._sampled_lines = lines
            for pool in self.running():
                self.set_period(pool.tally, pool.slots)

    def set_period(self, tally: LoaderTally, slots: WorkerSlots) -> None:
        period_s = _PERIOD_S * slots.workers if tally.line in self._sampled_lines else 0.0
        if tally.samples >= _ENOUGH_SAMPLES:
            period_s *= _SLOWER_AFTER_ENOUGH
        slots.period_s.value = period_s

    def tick(self) -> None:
        if not any(pool.slots.period_s.value or pool.has_ended for pool in self.running()):
            return
        self.collect()
        for pool in self.running():
            self.set_period(pool.tally, pool.slots)

    def collect(self, wait_s: float = 0.0) -> bool:
        """Adds the workers' news to their tallies, unless someone is at it already. Tells whether it did.

        That someone may be this very thread, under a signal handler.
        """
        if not self._collecting.acquire(timeout=wait_s):
            return False
        try:
            for pool in self.running():
                if pool.has_ended:  # This is asked first, so that their last words are read.
                    del self._running[pool.slots]
                for worker in range(pool.slots.workers):
                    _add_news(pool, worker)
        finally:
            self._collecting.release()
        return True

    def stuck_worker(self, tally: LoaderTally) -> StuckWorker:
        for pool in self.running():
            if pool.tally is not tally:
                continue
            if pool.has_lost_a_worker:
                return StuckWorker(has_died=True)
            for worker in range(pool.slots.workers):
                line, is_spinning, _ = pool.slots.read(worker, Slot.STUCK) or StuckWorker()
                if line:
                    file, number, function = line
                    return StuckWorker((file, number, function), is_spinning)
        return StuckWorker()


def _add_news(pool: _Pool, worker: int) -> None:
    tally = pool.tally
    for key, gain in pool.take_news(worker, Slot.SUMS).items():
        tally.sums[key] += gain
        if key == "batches":
            tally.batches_by_worker[str(worker)] += gain
    if threads := pool.last_read[worker, Slot.SUMS].get("threads"):
        tally.threads = max(int(threads), tally.threads or 0)
    for key, samples in pool.take_news(worker, Slot.LINES).items():
        if samples:
            task, place, call, may_follow_cause = json.loads(key)
            line = place and tuple(place)
            # Only the shares matter, so a sample stands in for a second.
            tally.lines.add(Spot(task, "", line, call), samples, round(samples))
            tally.held_lines.add(line, samples, may_follow_cause=may_follow_cause)
            tally.samples += round(samples)


def _is_alive(pid: int) -> bool:
    with ignoring(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
