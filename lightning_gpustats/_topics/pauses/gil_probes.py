"""Measures the wait for the GIL in probe steps, and has trials made now and then."""

import threading
from functools import partial, reduce
from typing import NamedTuple

from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._records.findings import NOTABLE_SHARE
from lightning_gpustats._records.labels import OUTSIDE_STEPS
from lightning_gpustats._topics.pauses.brief_threads import BriefThreads
from lightning_gpustats._topics.pauses.gil_sleeps import (
    Hindrance,
    Stretches,
    ThreadsReading,
    cpu_s_of,
    read_training_thread,
    share_that_counts,
)
from lightning_gpustats._topics.pauses.gil_suspects import Suspect
from lightning_gpustats._topics.pauses.gil_trials import LONGEST_S, GilTrials
from lightning_gpustats._util import clock
from lightning_gpustats._util.notices import Guard

_PROBING_CPU_S = 0.05
_LASTING_CPU_SHARE = 0.0005
"""For reading the threads' clocks at each mark, and as much for trials. A thread may be busy throughout."""
_LONGEST_WITHOUT_LINES_S = 0.25
"""A probe step may be long, or hold a stall or a validation, and those need their samples."""
_FIRST_TRIAL_AT_S = 0.02
_LONGEST_BETWEEN_TRIALS_S = 5.0
"""Both are of the other threads' time on a core. Up to that gap, a trial is due whenever it has doubled."""
_ENOUGH_SEEN_S = 0.25
"""Of that time, in probes. Threads that work in bursts may miss the usual few."""
_LARGE_HOLDING_CORES = 0.15
_MOST_SCALING = 2.0
"""Where the threads ran more outside the probes than in them, they may have run beside other things."""


class Busy(NamedTuple):
    """The threads that were busy between two ticks."""

    by_native_id: dict[int | None, Suspect]
    brief: BriefThreads | None

    def cpu_s(self) -> float:
        return cpu_s_of(self.by_native_id) + (self.brief.cpu_s() if self.brief else 0.0)


class GilProbes:
    """`begin` is for the training thread, and `tick` for that of the ticks. Any may ask for `waits_s`."""

    def __init__(self, context: Context, switch_interval_s: float, guard: Guard) -> None:
        self.steady_s = 0.0
        """As the ticks count it."""
        self._context = context
        self._guard = guard
        self._others_ran_s = 0.0
        self._busy: Busy | None = None
        self._probing_allowance = clock.CpuAllowance(_PROBING_CPU_S, _LASTING_CPU_SHARE)
        self._last_mark: ThreadsReading | None = None
        self._by_label: dict[str, Stretches] = {}
        self._worst_hindrance = Hindrance(
            holding_share=1.0, one_sleep_s=switch_interval_s, hindering_share=1.0, wanting_share=1.0
        )
        self.trials = GilTrials(threading.current_thread(), switch_interval_s)
        self._trial_allowance = clock.CpuAllowance(_PROBING_CPU_S, _LASTING_CPU_SHARE)
        self._next_trial_at_s = _FIRST_TRIAL_AT_S

    def tick(self, steady_s: float, busy: Busy | None, ran_s: float) -> None:
        """Takes the steady time since the last tick, the threads that were busy in it, and their CPU time."""
        self.steady_s += steady_s
        self._busy = busy
        self._others_ran_s += ran_s
        is_trial_due = self._others_ran_s >= self._next_trial_at_s and self._trial_allowance.is_left()
        if busy and is_trial_due and self._may_lose_notably():
            self._make_trial(busy)

    def _may_lose_notably(self) -> bool:
        return self._holding_cores() >= _LARGE_HOLDING_CORES or self._is_notable(self._worst_hindrance)

    def _make_trial(self, busy: Busy) -> None:
        self._context.shared.keep_switch_interval("trial", LONGEST_S)
        with self._trial_allowance:
            has_met_them = self.trials.make_one(busy.cpu_s, self._others_ran_s)
        if has_met_them:
            self._next_trial_at_s = self._others_ran_s + min(self._others_ran_s, _LONGEST_BETWEEN_TRIALS_S)

    def begin(self, probe: Probe) -> None:
        busy = self._busy
        if not (busy and self._probing_allowance.is_left()):
            return
        self._last_mark = None
        probe.listen(partial(self._on_mark, busy))
        if self._is_notable(self._hindrance_at_most()):
            # The sampler's short interval would cut each wait into many sleeps.
            self._context.shared.keep_switch_interval("probe", _LONGEST_WITHOUT_LINES_S)
            probe.at_end(self._guard, lambda step: self._context.shared.keep_switch_interval("probe", 0.0))
        has_seen_little = _sum_of(self._by_label).others_ran_s < _ENOUGH_SEEN_S
        if has_seen_little and self.trials.hindrance() and self._holding_cores() >= _LARGE_HOLDING_CORES:
            probe.is_next_wanted = True

    def _on_mark(self, busy: Busy, ended: str) -> None:
        before = self._last_mark
        with self._probing_allowance:
            for native_id, suspect in busy.by_native_id.items():
                suspect.look(native_id)
            now = self._last_mark = read_training_thread(busy.cpu_s)
        if before and not ended.startswith(OUTSIDE_STEPS):
            self._by_label[ended] = self._by_label.get(ended, Stretches()).plus(now.since(before))

    def _hindrance_at_most(self) -> Hindrance:
        return self.trials.hindrance() or self._worst_hindrance

    def _holding_cores(self) -> float:
        """Returns the share of the steady time in which the other threads may have had the GIL."""
        return self._hindrance_at_most().holding_share * self._others_ran_s / self.steady_s

    def _is_notable(self, hindrance: Hindrance) -> bool:
        return sum(self._waits_at_s(hindrance).values()) > NOTABLE_SHARE * self.steady_s

    def waits_s(self) -> dict[str, float]:
        """Returns the wait by label, in all the steady steps. Empty until a trial has met the threads."""
        hindrance = self.trials.hindrance()
        if hindrance is None:
            return {}
        waits_s = self._waits_at_s(hindrance)
        # Probes cannot tell a step's one long sleep and a few stray ones from as many waits. Trials can.
        most_s = hindrance.hindering_share * self._others_ran_s
        if not (waits_s and most_s):
            return {}
        scale = min(1.0, most_s / sum(waits_s.values()))
        return {label: scale * span for label, span in waits_s.items()}

    def _waits_at_s(self, hindrance: Hindrance) -> dict[str, float]:
        by_label = self._by_label.copy()
        in_probes = _sum_of(by_label)
        if not (in_probes.others_ran_s and in_probes.wall_s and self.steady_s):
            return {}
        # Probes are read only while a thread is busy, and may meet more or fewer of its bursts than usual.
        cores_in_run = self._others_ran_s / self.steady_s
        cores_in_probes = in_probes.others_ran_s / in_probes.wall_s
        scaling = min(_MOST_SCALING, cores_in_run / cores_in_probes)
        steady = self._context.ledger.steady.copy()
        waits_s = {}
        for label, stretches in by_label.items():
            if stretches.asleep_s:
                wait_s = stretches.wait_s(hindrance) * share_that_counts(label, hindrance)
                waiting_share = wait_s / stretches.wall_s
                waits_s[label] = min(1.0, scaling * waiting_share) * steady.seconds[label]
        return {label: span for label, span in waits_s.items() if span > 0}


def _sum_of(by_label: dict[str, Stretches]) -> Stretches:
    return reduce(Stretches.plus, by_label.values(), Stretches())
