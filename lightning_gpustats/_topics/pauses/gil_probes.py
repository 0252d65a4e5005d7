"""Measures the wait for the GIL in probe steps, with a trial whenever the other threads' work has doubled."""

from functools import reduce

from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._records.findings import NOTABLE_SHARE
from lightning_gpustats._records.labels import OUTSIDE_STEPS
from lightning_gpustats._topics.pauses.gil_sleeps import Hindrance, Stretches, ThreadsReading, read_threads
from lightning_gpustats._topics.pauses.gil_spells import WAITING_FOR_OTHER_THINGS
from lightning_gpustats._topics.pauses.gil_trials import GilTrials
from lightning_gpustats._topics.pauses.gil_turns import ThreadTurns
from lightning_gpustats._util import clock
from lightning_gpustats._util.backoff import Milestones
from lightning_gpustats._util.notices import Guard

_PROBING_CPU_S = 0.05
_LASTING_CPU_SHARE = 0.0005
"""For reading the threads' clocks at each mark. A progress bar's thread may be busy throughout."""
_MOST_WAIT_FOR_EACH_SECOND_RUN = 3.0
"""To hand the GIL over and back takes time too, which matters where a thread runs in short turns."""
_LONGEST_WITHOUT_LINES_S = 0.25
"""A probe step may be long, or hold a stall or a validation, and those need their samples."""
_FIRST_TRIAL_AT_S = 0.02
"""Of the other threads' time on a core."""


class GilProbes:
    """For the training thread. The ticks call `note_tick`, and any thread may ask for `waits_s`."""

    def __init__(self, context: Context, guard: Guard, switch_interval_s: float) -> None:
        self.steady_s = 0.0
        """As the ticks count it."""
        self._context = context
        self._guard = guard
        self._others_ran_s = 0.0
        self._busy: list[ThreadTurns] = []
        self._busy_in_probe: list[ThreadTurns] = []
        self._allowance = clock.CpuAllowance(_PROBING_CPU_S, _LASTING_CPU_SHARE)
        self._last_mark: ThreadsReading | None = None
        self._by_label: dict[str, Stretches] = {}
        self._worst_hindrance = Hindrance(_MOST_WAIT_FOR_EACH_SECOND_RUN, switch_interval_s)
        self._trials = GilTrials()
        self._trial_points = Milestones(2, first=_FIRST_TRIAL_AT_S)

    def note_tick(self, steady_s: float, busy: list[ThreadTurns], ran_s: float) -> None:
        """Takes the steady time since the last tick, the threads that were busy in it, and their CPU time."""
        self.steady_s += steady_s
        self._busy = busy
        self._others_ran_s += ran_s

    def begin(self, probe: Probe) -> None:
        if not (self._busy and self._allowance.is_left()):
            return
        self._busy_in_probe = self._busy
        probe.listen(self._on_mark)
        probe.at_end(self._guard, self._end)
        if self._is_notable(self._trials.hindrance() or self._worst_hindrance):
            # The sampler's short interval would cut each wait into many sleeps.
            self._context.shared.keep_switch_interval(_LONGEST_WITHOUT_LINES_S)

    def _on_mark(self, ended: str) -> None:
        before = self._last_mark
        with self._allowance:
            for turns in self._busy_in_probe:
                turns.look()
            now = self._last_mark = read_threads(turns.native_id for turns in self._busy_in_probe)
        if before and not ended.startswith(OUTSIDE_STEPS):
            self._by_label[ended] = self._by_label.get(ended, Stretches()).plus(now.since(before))

    def _end(self, step: int) -> None:
        self._last_mark = None
        self._context.shared.keep_switch_interval(0)
        if self._is_notable(self._worst_hindrance) and self._trial_points.is_due(self._others_ran_s):
            self._plan_trial()

    def _plan_trial(self) -> None:
        """Has one made after the next fetch, or at the end of the next step where the loop shows no fetch.

        A thread that prepares batches sets to work when one is taken, and may rest at a step's end.
        """
        tape = self._context.tape
        tape.after_fetch = self._make_trial
        self._context.schedule.add(tape.steps + 1, self._guard, lambda step: tape.do_work_after_fetch())

    def _make_trial(self) -> None:
        with self._guard:
            self._context.shared.keep_switch_interval(_LONGEST_WITHOUT_LINES_S)
            self._trials.make_one([turns.native_id for turns in self._busy_in_probe])
            if self._last_mark is None:  # Otherwise it is inside a probe, whose end does this.
                self._context.shared.keep_switch_interval(0)

    def _is_notable(self, hindrance: Hindrance) -> bool:
        return sum(self._waits_at_s(hindrance).values()) > NOTABLE_SHARE * self.steady_s

    def waits_s(self) -> dict[str, float]:
        """Returns the wait by label, in all the steady steps. Empty until a trial has met the threads."""
        hindrance = self._trials.hindrance()
        return self._waits_at_s(hindrance) if hindrance else {}

    def _waits_at_s(self, hindrance: Hindrance) -> dict[str, float]:
        by_label = self._by_label.copy()
        in_probes = reduce(Stretches.plus, by_label.values(), Stretches())
        if not (in_probes.others_ran_s and in_probes.wall_s and self.steady_s):
            return {}
        # The probes were read only while a thread was busy, which may have been a part of the run.
        cores_in_run = self._others_ran_s / self.steady_s
        cores_in_probes = in_probes.others_ran_s / in_probes.wall_s
        share_like_probes = min(1.0, cores_in_run / cores_in_probes)
        steady = self._context.ledger.steady.copy()
        waits_s = {}
        for label, stretches in by_label.items():
            if stretches.asleep_s and not label.startswith(WAITING_FOR_OTHER_THINGS):
                waiting_share = stretches.wait_s(hindrance) / stretches.wall_s
                waits_s[label] = share_like_probes * waiting_share * steady.seconds[label]
        return {label: span for label, span in waits_s.items() if span > 0}
