"""Tells how much of the training thread's time asleep can have been a wait for the GIL."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from lightning_gpustats._records.labels import BACKWARD_WAIT, OUTSIDE_STEPS
from lightning_gpustats._util import host

_WAITING_FOR_OTHER_THINGS = ("rank_wait", BACKWARD_WAIT, *OUTSIDE_STEPS)


class Hindrance(NamedTuple):
    """What the other threads do to one that always wants the GIL."""

    holding_share: float
    """Of their time on a core."""
    one_sleep_s: float
    hindering_share: float
    """Of that time too: in which they had the GIL, and training had a use for it."""
    wanting_share: float
    """Of their turns after which training needed the GIL: those in which it was not awaiting a thread."""


def share_that_counts(label: str, hindrance: Hindrance | None) -> float:
    """Returns how much of the waits for the GIL under a label held training up."""
    if label.startswith("data"):  # A fetch may only poll for the other thread's batch. Trials tell.
        return hindrance.wanting_share if hindrance else 0.0
    return 0.0 if label.startswith(_WAITING_FOR_OTHER_THINGS) else 1.0


class Stretches(NamedTuple):
    """The sums of some stretches of one thread's time."""

    number: int = 0
    wall_s: float = 0.0
    asleep_s: float = 0.0
    sleeps: int = 0
    others_ran_s: float = 0.0

    def plus(self, other: "Stretches") -> "Stretches":
        sums: list[Any] = [own + others for own, others in zip(self, other, strict=True)]
        return Stretches(*sums)

    def wait_s(self, hindrance: Hindrance) -> float:
        """Returns its wait for the GIL: the least of three bounds, since it may have sleeps of its own."""
        gil_taken_s = hindrance.holding_share * self.others_ran_s
        return min(
            gil_taken_s,
            self._in_sleeps_of_s(hindrance.one_sleep_s),
            self._while_wanting_it_s(gil_taken_s, hindrance.one_sleep_s),
        )

    def _in_sleeps_of_s(self, one_sleep_s: float) -> float:
        has_own_sleep_in_each_stretch = self.asleep_s > 2 * one_sleep_s * self.sleeps
        if has_own_sleep_in_each_stretch:
            return one_sleep_s * max(0, self.sleeps - self.number)
        return min(self.asleep_s, one_sleep_s * self.sleeps)

    def _while_wanting_it_s(self, gil_taken_s: float, one_sleep_s: float) -> float:
        """Returns the most that its time awake, and its wakings, can have had to wait."""
        gil_free_s = self.wall_s - gil_taken_s
        if gil_free_s <= 0:
            return self.asleep_s
        while_awake_s = (self.wall_s - self.asleep_s) * gil_taken_s / gil_free_s
        # A waking that meets a turn does so at any point of it, and sits out half on average.
        at_wakings_s = self.sleeps * gil_taken_s / self.wall_s * one_sleep_s / 2
        return while_awake_s + at_wakings_s


class ThreadsReading(NamedTuple):
    """One reading of a thread, and of the other threads' time on a core."""

    at: float
    awake_s: float
    sleeps: int
    others_s: float

    def since(self, before: "ThreadsReading") -> Stretches:
        wall_s = self.at - before.at
        asleep_s = max(0.0, wall_s - (self.awake_s - before.awake_s))
        others_ran_s = max(0.0, self.others_s - before.others_s)  # The clock of one that has ended reads 0.
        return Stretches(1, wall_s, asleep_s, self.sleeps - before.sleeps, others_ran_s)


def read_threads(others_cpu_s: Callable[[], float] = lambda: 0.0) -> ThreadsReading:
    """Reads the calling thread, and the clock of the others."""
    runnable_s = time.thread_time() + host.starved_s()
    return ThreadsReading(time.monotonic(), runnable_s, host.sleeps(), others_cpu_s())


def read_training_thread(others_cpu_s: Callable[[], float]) -> ThreadsReading:
    """Does what `read_threads` does, but takes any time off the core for a sleep.

    Threads that take turns at the GIL are often put on one core. The holder then pushes the other off it.
    """
    return ThreadsReading(time.monotonic(), time.thread_time(), host.times_off_core(), others_cpu_s())


def cpu_s_of(threads: Iterable[int | None]) -> float:
    return sum(map(host.cpu_s_of_thread, threads))
