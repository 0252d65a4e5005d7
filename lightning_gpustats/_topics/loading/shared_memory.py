"""The shared memory through which DataLoader workers tell their parent what they do."""

import ctypes
import json
import multiprocessing
from enum import IntEnum
from typing import Any

_SLOT_BYTES = 32768


class Slot(IntEnum):
    SUMS = 0
    """Its batches, their wall and CPU time, its sections, and how many of its threads are busy."""
    LINES = 1
    """Samples, by task and line."""
    STUCK = 2
    """A `StuckWorker`, while it makes no progress."""


class WorkerSlots:
    """Three slots of JSON for each worker. It reaches them by fork, or by pickle as they are spawned."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.period_s = multiprocessing.RawValue("d", 0.0)
        """How often each worker is to sample. 0: not at all."""
        self._memory = multiprocessing.RawArray("c", len(Slot) * workers * _SLOT_BYTES)

    def _address(self, worker: int, slot: Slot) -> int:
        return ctypes.addressof(self._memory) + (len(Slot) * worker + slot) * _SLOT_BYTES

    def write(self, worker: int, slot: Slot, value: object) -> None:
        data = json.dumps(value).encode() + b"\0"
        if len(data) < _SLOT_BYTES:
            ctypes.memmove(self._address(worker, slot), data, len(data))

    def read(self, worker: int, slot: Slot) -> Any:
        """Reads a slot.

        None for a slot that is empty or being written. It has no lock: a worker may be killed.
        """
        data = ctypes.string_at(self._address(worker, slot))
        if not data or data != ctypes.string_at(self._address(worker, slot)):
            return None
        try:
            return json.loads(data)
        except ValueError:
            return None
