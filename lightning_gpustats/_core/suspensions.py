"""Notices that the whole process was stopped, as by Ctrl-Z, a scheduler or a frozen container.

Then the thread that ticks misses its ticks. It misses them too while another thread holds the GIL, and that
time is the run's own. The kernel tells the two apart: a thread that waits for the GIL wakes every 5 ms.
"""

import sys
import threading
import time
from collections import deque
from typing import NamedTuple

from lightning_gpustats._util import clock, host

SHORTEST_SUSPENSION_S = 0.5
_LONGEST_REST_S = 0.5
"""Between two ticks."""
_USUAL_SWITCH_INTERVAL_S = 0.005
_MOST_REMEMBERED = 64


class _Beat(NamedTuple):
    at: float
    """By time.monotonic."""
    native_id: int
    scheduling: host.Scheduling


class _Suspension(NamedTuple):
    began: float
    """On the run's clock: the last tick before it."""
    ended: float


class Suspensions:
    def __init__(self) -> None:
        self._last: _Beat | None = None
        self._past: deque[_Suspension] = deque(maxlen=_MOST_REMEMBERED)

    def beat(self) -> None:
        """Notes that the process runs. For the thread that ticks, as it starts and at each tick."""
        if self._last and (suspension := _since(self._last)):
            self._past.append(suspension)
        self._last = _Beat(time.monotonic(), threading.get_native_id(), host.scheduling())

    def seconds_between(self, began: float, ended: float) -> float:
        """Returns how long the process was suspended between these times.

        On any thread, which may be the first to wake.
        """
        last = self._last
        latest = _since(last) if last else None
        past = self._past.copy()  # Read last, since a tick may just have moved the latest one there.
        seconds = 0.0
        counted_until = began  # The latest may be among the past ones too.
        for each in filter(None, (*past, latest)):
            until = min(each.ended, ended)
            seconds += max(0.0, until - max(each.began, counted_until))
            counted_until = max(counted_until, until)
        return seconds


def _since(beat: _Beat) -> _Suspension | None:
    gap_s = time.monotonic() - beat.at
    late_s = gap_s - _LONGEST_REST_S
    if late_s < SHORTEST_SUSPENSION_S:
        return None
    before = beat.scheduling
    now = host.scheduling(beat.native_id)
    awake_s = now.running_s - before.running_s + now.starved_s - before.starved_s
    turns_if_waiting = late_s / max(_USUAL_SWITCH_INTERVAL_S, sys.getswitchinterval())
    if not now.turns or awake_s > late_s / 2 or now.turns - before.turns > turns_if_waiting / 2:
        return None
    return _Suspension(clock.now() - gap_s, clock.now())
