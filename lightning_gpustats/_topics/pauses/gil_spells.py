"""Measures the spells in which another thread all but keeps the GIL, which probe steps may miss.

A thread that waits for the GIL wakes after each switch interval to ask again, and one that waits for a kernel
or a disk sleeps through. So in such a spell, the training thread's sleeps tell how long it has waited.
"""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lightning_gpustats._core.step import Step
from lightning_gpustats._core.totals import new_sums
from lightning_gpustats._topics.pauses.gil_sleeps import Hindrance, read_threads, share_that_counts
from lightning_gpustats._util import clock, host

_HOGGING_CORES = 0.5
_STANDING_CORES = 0.25
_OVERDUE_S = 1.0
"""Ticks come twice a second or more, unless they too wait for the GIL."""
_NAP_S = 0.001
_MOST_BATCHES_OF_STEPS = 16
_MOST_OPEN_SPELLS = 1024


class _Spell(NamedTuple):
    began_at: float
    ended_at: float
    waiting_share: float
    has_stopped_all: bool
    """Whether the ticks too stood still. Otherwise a wait for a batch may only have polled."""


class _SpellReading(NamedTuple):
    """One reading of the training thread, but for the CPU time of the others."""

    at: float
    process_s: float
    others_s: dict[int, float]
    """By native id."""
    running_s: float
    runnable_s: float
    sleeps: int


class GilSpells:
    """Follows the spells, on the thread of the ticks. The training thread adds to `recent_steps`."""

    def __init__(self, training_thread: int | None, switch_interval_s: float) -> None:
        self.recent_steps: deque[Sequence[Step]] = deque(maxlen=_MOST_BATCHES_OF_STEPS)
        self._waits_s = new_sums()
        self._waits_of_all_threads_s = new_sums()
        """Both are by label, in steady steps."""
        self._training_thread = training_thread
        self._switch_interval_s = switch_interval_s
        self._last: _SpellReading | None = None
        self._open: deque[_Spell] = deque(maxlen=_MOST_OPEN_SPELLS)
        """Those whose steps have not been read yet."""

    def look(self, other_threads: Iterable[int]) -> None:
        """Takes the native ids of the program's other threads."""
        own = host.scheduling(self._training_thread)
        before = self._last
        now = self._last = _SpellReading(
            at=clock.now(),
            process_s=clock.process_cpu_s(),
            others_s={thread: host.cpu_s_of_thread(thread) for thread in other_threads},
            running_s=own.running_s,
            runnable_s=own.running_s + own.starved_s,
            sleeps=host.sleeps(self._training_thread),
        )
        if before and now.at > before.at:
            self._note_spell(before, now)
        self._put_to_steps()

    def _note_spell(self, before: _SpellReading, now: _SpellReading) -> None:
        span_s = now.at - before.at
        is_standing = now.running_s - before.running_s < _STANDING_CORES * span_s
        if not (is_standing and _others_ran_s(before, now) > _HOGGING_CORES * span_s):
            return
        is_overdue = span_s > _OVERDUE_S
        one_sleep_s = self._switch_interval_s if is_overdue else self._one_sleep_for_gil_s()
        asleep_s = span_s - (now.runnable_s - before.runnable_s)
        waited_s = min(asleep_s, (now.sleeps - before.sleeps) * one_sleep_s)
        if waited_s > 0:
            self._open.append(_Spell(before.at, now.at, waited_s / span_s, is_overdue))

    def _one_sleep_for_gil_s(self) -> float:
        """Lets the GIL go, and times one sleep of the wait for it. 0 where nobody holds it."""
        before = read_threads()
        time.sleep(_NAP_S)
        nap = read_threads().since(before)
        waited_s = nap.asleep_s - _NAP_S
        sleeps = nap.sleeps - 1
        if sleeps < 1 or waited_s < self._switch_interval_s / 2:
            return 0.0
        return min(waited_s / sleeps, self._switch_interval_s)

    def _put_to_steps(self) -> None:
        if not self._open:
            return
        steps = [step for batch in self.recent_steps.copy() for step in batch]
        while self._open and steps and self._open[0].ended_at <= steps[-1].ended_at:
            spell = self._open.popleft()
            waits_s = self._waits_of_all_threads_s if spell.has_stopped_all else self._waits_s
            for step in steps:
                began_at = max(spell.began_at, step.ended_at - step.total_s)
                shared_s = min(spell.ended_at, step.ended_at) - began_at
                if shared_s > 0 and step.is_steady:
                    for label, span in step.seconds.items():
                        waits_s[label] += span * spell.waiting_share * shared_s / step.total_s

    def waits_s(self, hindrance: Hindrance | None) -> dict[str, float]:
        """Returns the wait by label, given what the trials have shown. Any thread may ask."""
        waits_s = self._waits_of_all_threads_s.copy()
        for label, span in self._waits_s.copy().items():
            waits_s[label] += span * share_that_counts(label, hindrance)
        return {label: span for label, span in waits_s.items() if span > 0}


def _others_ran_s(before: _SpellReading, now: _SpellReading) -> float:
    has_any_ended = not all(now.others_s.get(thread) for thread in (*before.others_s, *now.others_s))
    if has_any_ended:  # Only the process's clock still has its time.
        return now.process_s - before.process_s - (now.running_s - before.running_s)
    return sum(cpu_s - before.others_s.get(thread, 0.0) for thread, cpu_s in now.others_s.items())
