"""When to look at another thread's stack, so that every line is as likely to be seen as it is long.

A thread gets the GIL at the next call that releases it, or after the switch interval of 5 ms. So a plain
sampler misses short Python lines, and blames the torch call after them. This one looks in brief bursts at
times drawn beforehand, with the interval shortened only while it waits for each.

With so short an interval the watched thread soon has the GIL back. So the stack is copied in the very call
that sleeps. `long_calls` deals with a C call that holds the GIL.
"""

import math
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import islice
from operator import methodcaller
from types import CodeType

from lightning_gpustats._core.sampling.long_calls import LATE_S, LATE_SAMPLES, LongCalls, Look
from lightning_gpustats._private_api import stack_copy
from lightning_gpustats._util import clock, host
from lightning_gpustats._util.background import BackgroundLoop

FASTEST_S = 0.008
"""The shortest time for each sample."""
SAMPLES_IN_BURST = 6
_GAP_IN_BURST_S = (0.002, 0.012)
_SHORT_INTERVALS_US = range(51, 70)
_SETTLE_S = 0.006
"""Our first wake may come a whole ordinary switch interval late."""
_KEPT_WAITING_S = 0.001

OnLook = Callable[[Look, float, int], object]
"""Is given a look, and the seconds and the samples that it stands for."""


def _interval_us() -> int:
    return round(1e6 * sys.getswitchinterval())


def _set_interval_us(microseconds: int) -> None:
    sys.setswitchinterval((microseconds + 0.1) / 1e6)  # It is cut off at whole microseconds.


class _ShortInterval:
    """Shortens the switch interval while any sampler is inside it. Two runs in one process may be.

    The program may read a short interval, and set it again later to undo a change of its own. So each of the
    program's intervals has a short one that stands for it alone.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._usual_by_short_us: dict[int, int] = {}

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1 and (short_us := self._short_for(_interval_us())):
                _set_interval_us(short_us)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self.put_back()

    def _short_for(self, interval_us: int) -> int | None:
        """Returns the short interval that stands for this one.

        None where the interval is short already, or the program has used too many.
        """
        known = self._usual_by_short_us
        if interval_us < _SHORT_INTERVALS_US.stop:
            return None
        for short_us in _SHORT_INTERVALS_US:
            if known.setdefault(short_us, interval_us) == interval_us:
                return short_us
        return None

    def put_back(self) -> None:
        if usual_us := self._usual_by_short_us.get(_interval_us()):  # Otherwise it is the program's own.
            _set_interval_us(usual_us)

    def after_fork(self) -> None:
        self.put_back()
        self._lock = threading.Lock()
        self._users = 0


_short_interval = _ShortInterval()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_short_interval.after_fork)


def put_interval_back() -> None:
    """Restores the switch interval as sampling ends.

    The program may have set a short one of ours meanwhile.
    """
    with _short_interval:
        pass


class Bursts:
    """Samples on the thread of a background loop."""

    def __init__(self, thread: int, entry: CodeType | None, on_look: OnLook, loop: BackgroundLoop) -> None:
        self.long_calls = LongCalls(thread)
        self._keeps_interval_until: dict[str, float] = {}
        self._thread = thread
        self._entry = entry
        self._on_look = on_look
        self._loop = loop
        self._random = random.Random()  # Not the global generator, which is the user's.
        self._due_at = math.inf
        """Of the sample that it waits for."""
        self._was_short_until = -math.inf

    @property
    def keeps_interval(self) -> bool:
        """Whether it leaves the switch interval alone, so that its looks miss brief Python."""
        return time.monotonic() < max(self._keeps_interval_until.copy().values(), default=0.0)

    def keep_interval(self, purpose: str, seconds: float) -> None:
        """Has the program's switch interval hold from now on, for so long. Any thread may call it.

        It replaces only an earlier call with the same purpose.
        """
        self._keeps_interval_until[purpose] = time.monotonic() + seconds
        if seconds:
            _short_interval.put_back()

    def look_if_first(self, due_at: float) -> Look | None:
        """Returns a look if this thread of ours, as it wakes, is the first to run after a long call."""
        due_at = min(due_at, self._due_at)
        if time.monotonic() < due_at + LATE_S:
            self.long_calls.note_prompt()
            return None
        return None if self.long_calls.look_since(due_at) else self._take_late_look(due_at)

    def take_one(self, period_s: float, *, has_long_calls: bool = False) -> None:
        """Blocks for a pause and one burst, which together hold a sample for each `period_s`."""
        period_s = max(period_s, FASTEST_S)
        pause_s = SAMPLES_IN_BURST * (period_s - FASTEST_S) * self._random.uniform(0.5, 1.5)
        due_at = time.monotonic() + pause_s
        if not self._loop.rest(pause_s):
            return
        due_at += _SETTLE_S
        times = []
        for _ in range(SAMPLES_IN_BURST):
            due_at += self._random.uniform(*_GAP_IN_BURST_S)
            times.append(due_at)
        while times and not self._loop.is_stopping:
            look = self._look_at(times[0], has_long_calls=has_long_calls)
            # Where a C call held the GIL, this look stands for all the samples that fell due meanwhile.
            now = look.monotonic_at
            still_to_come = [at for at in times[1:] if at > now]
            past_the_burst = int(max(0.0, now - due_at) / period_s)
            samples = len(times) - len(still_to_come) + past_the_burst
            times = still_to_come
            # It weighs too little to put a wrong line first.
            if look.may_have_missed and samples < LATE_SAMPLES:
                look = look._replace(may_have_missed=False)
            self._on_look(look, samples * period_s, samples)

    def _look_at(self, due_at: float, *, has_long_calls: bool) -> Look:
        long_calls = self.long_calls
        if time.monotonic() >= due_at + LATE_S:  # Even a sleep of no length would let the thread run on.
            return long_calls.look_since(due_at) or self._take_late_look(due_at)
        self._due_at = due_at
        is_shortened = not (has_long_calls or self.keeps_interval)
        if is_shortened:
            self._was_short_until = math.inf
        try:
            # Under the short interval, our own Python would trade the GIL with the other thread many times.
            with _short_interval if is_shortened else nullcontext():
                turn_s = sys.getswitchinterval()
                look, late_s = self._look_after(max(0.0, due_at - time.monotonic()))
        finally:
            self._due_at = math.inf
            self._was_short_until = min(self._was_short_until, time.monotonic())
        if late_s < LATE_S:
            long_calls.note_prompt()
            return look._replace(was_kept_waiting=late_s > turn_s + _KEPT_WAITING_S)
        first = long_calls.look_since(due_at)
        return first or long_calls.note_late(look, due_at, may_have_lost_the_gil=is_shortened)

    def _take_late_look(self, due_at: float) -> Look:
        began_at = time.monotonic()
        stack = stack_copy.of_thread(self._thread, self._entry)
        look = Look(clock.now(), stack, time.monotonic())
        # No thread is made to give the GIL up within one interval.
        was_slow = look.monotonic_at - began_at >= sys.getswitchinterval()
        was_short = self._was_short_until >= due_at
        return self.long_calls.note_late(look, due_at, may_have_lost_the_gil=was_slow or was_short)

    def _look_after(self, seconds: float) -> tuple[Look, float]:
        """Sleeps and then looks. Also returns how much longer it had to wait."""
        times: list[float] = []
        began_at = time.perf_counter()  # The monotonic clock is too coarse for that on Windows.
        readings = map(methodcaller("__call__"), (clock.now, time.monotonic, time.perf_counter))
        sleeps: list[int] = []
        steps: list[stack_copy.Step] = [
            partial(sleeps.extend, islice(host.own_sleeps(), 1)),
            partial(time.sleep, seconds),
            partial(times.extend, readings),
            partial(sleeps.extend, islice(host.own_sleeps(), 1)),
        ]
        stack = stack_copy.of_thread(self._thread, self._entry, steps)
        if not times:  # This Python's stacks cannot be read.
            time.sleep(seconds)
            return Look(clock.now(), stack, time.monotonic()), 0.0
        at, monotonic_at, woke_at = times
        slept_twice = sleeps[-1] - sleeps[0] > 1  # Once as it meant to, and then for the GIL.
        return Look(at, stack, monotonic_at, found_gil_taken=slept_twice), woke_at - began_at - seconds
