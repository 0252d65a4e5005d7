"""When to look at another thread's stack, so that every line is as likely to be seen as it is long.

A thread gets the GIL at the next call that releases it, or after the switch interval of 5 ms. So a plain
sampler misses short Python lines, and blames the torch call after them. This one looks in brief bursts at
times drawn beforehand, with the interval shortened for the burst alone.

That does harm where a long C call holds the GIL. Other threads, such as a progress bar's, then wait for it
too, and with a short interval the watched thread often has it back, and is on its next line, before we look.
"""

import os
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext

FASTEST_S = 0.008
_BURST = 6
_SHORT_INTERVAL_S = 5e-5
_SETTLE_S = 0.006  # Our first wake may come a whole ordinary interval late.


class _ShortInterval:
    """Two runs in one process may sample at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._usual_s = 0.0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._usual_s = sys.getswitchinterval()
                sys.setswitchinterval(_SHORT_INTERVAL_S)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._put_back()

    def _put_back(self) -> None:
        if abs(sys.getswitchinterval() - _SHORT_INTERVAL_S) < 2e-6:  # Otherwise the user has set their own.
            sys.setswitchinterval(self._usual_s + 1e-7)  # It is cut off at whole microseconds.

    def after_fork(self) -> None:
        if self._users:
            self._put_back()
        self._lock, self._users = threading.Lock(), 0


_short_interval = _ShortInterval()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_short_interval.after_fork)


def burst(
    look: Callable[[float, int], object],
    period_s: float,
    stop: threading.Event,
    draw: random.Random,
    *,
    for_long_calls: bool = False,
) -> None:
    """Blocks for a pause and one burst, which together hold a sample for each `period_s`.

    `look` is given the seconds and the samples that its one look stands for: several, where a C call held
    the GIL through their times.
    """
    period_s = max(period_s, FASTEST_S)
    due = time.monotonic() + _BURST * (period_s - FASTEST_S) * draw.uniform(0.5, 1.5)
    if stop.wait(due - time.monotonic()):
        return
    times = []
    for _ in range(_BURST):
        due += draw.uniform(0.002, 0.012)
        times.append(due + _SETTLE_S)
    with nullcontext() if for_long_calls else _short_interval:
        while times and not stop.wait(times[0] - time.monotonic()):
            now, before = time.monotonic(), len(times)
            times = [at for at in times[1:] if at > now]
            samples = before - len(times) + int(max(0.0, now - due - _SETTLE_S) / period_s)
            look(samples * period_s, samples)
