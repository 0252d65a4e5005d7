"""Tries out what the other threads do to one that keeps letting the GIL go, as calls of torch do.

A step's sleeps may be its own, such as for a kernel. A trial has none, so each of its sleeps is for the GIL.
"""

import threading
import time
import zlib
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from lightning_gpustats._topics.pauses.gil_sleeps import Hindrance, cpu_s_of, read_threads

_LONGEST_S = 0.02
_ENOUGH_RUN_S = 0.01
"""A trial ends early once the other threads have run for so long: two switch intervals."""
_LEAST_RUN_S = 0.0002
"""If they have run for less, the trial has not met them."""
_TRIALS_KEPT = 4
_BYTES_OF_CALL = 2**16
"""Their checksum is worked out without the GIL, and takes about as long as a small operator."""


class _Trial(NamedTuple):
    others_ran_s: float
    waited_s: float
    sleeps: int


class GilTrials:
    """Makes the trials, on the training thread. Any thread may ask for the result."""

    def __init__(self) -> None:
        self._latest: deque[_Trial] = deque(maxlen=_TRIALS_KEPT)

    def make_one(self, others: Sequence[int | None]) -> None:
        """Takes the native ids of the busy threads. Blocks for up to 20 ms, and one wait for the GIL."""
        ours = [each.native_id for each in threading.enumerate() if each.name.startswith("gpustats-")]
        data = bytes(_BYTES_OF_CALL)
        began = read_threads(others)
        ours_before_s = cpu_s_of(ours)
        while time.monotonic() - began.at < _LONGEST_S:
            zlib.crc32(data)
            if cpu_s_of(others) - began.others_s > _ENOUGH_RUN_S:
                break
        ours_ran_s = max(0.0, cpu_s_of(ours) - ours_before_s)
        stretch = read_threads(others).since(began)
        if stretch.others_ran_s > _LEAST_RUN_S:
            waited_s = max(0.0, stretch.asleep_s - ours_ran_s)
            self._latest.append(_Trial(stretch.others_ran_s, waited_s, stretch.sleeps))

    def hindrance(self) -> Hindrance | None:
        """Returns None until a trial has met the other threads."""
        trials = self._latest.copy()
        if not trials:
            return None
        waited_s = sum(trial.waited_s for trial in trials)
        others_ran_s = sum(trial.others_ran_s for trial in trials)
        sleeps = sum(trial.sleeps for trial in trials)
        return Hindrance(waited_s / others_ran_s, waited_s / max(1, sleeps))
