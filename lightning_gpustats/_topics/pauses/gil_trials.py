"""Tries out for how long the other threads keep the GIL from one that keeps asking for it.

A step's sleeps may be its own, such as for a kernel. A trial knows its own, so any other is for the GIL.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from lightning_gpustats._core.sampling import outside_torch
from lightning_gpustats._private_api import stack_copy
from lightning_gpustats._topics.pauses.gil_sleeps import Hindrance, Stretches, cpu_s_of, read_threads
from lightning_gpustats._util import background, host

LONGEST_S = 0.04
_NAP_S = 0.0001
_ENOUGH_RUN_S = 0.01
"""A trial ends early once the other threads have run for so long: two switch intervals."""
_LEAST_RUN_S = 0.001
"""If they have run for less, the trial has not met them."""


class _Training(Enum):
    """What the training thread is seen to do as another thread's turn at the GIL ends."""

    WANTS_GIL = auto()
    ASLEEP = auto()
    """For something else, such as a kernel."""
    AWAITS_A_THREAD = auto()
    HAS_GONE_ON = auto()
    """It has had the GIL first, so its stack no longer shows what it waited for."""


@dataclass
class _Naps:
    """The sums of some naps: those of one trial, or of the whole run."""

    others_ran_s: float = 0.0
    waited_s: dict[_Training, float] = field(default_factory=lambda: dict.fromkeys(_Training, 0.0))
    waited_s_times_one_sleep: float = 0.0

    def wanting_share(self) -> float:
        wanting_s = self.waited_s[_Training.WANTS_GIL]
        seen_s = wanting_s + self.waited_s[_Training.AWAITS_A_THREAD]
        return wanting_s / seen_s if seen_s else 1.0

    def hindering_s(self) -> float:
        """Returns the waits in which training had a use for the GIL. Those unseen go by those seen."""
        unseen_s = self.waited_s[_Training.HAS_GONE_ON]
        return self.waited_s[_Training.WANTS_GIL] + self.wanting_share() * unseen_s


class GilTrials:
    """Makes the trials, on the thread of the ticks. Any thread may ask for the result."""

    def __init__(self, training_thread: threading.Thread, switch_interval_s: float) -> None:
        self._training_thread = training_thread
        self._switch_interval_s = switch_interval_s
        self._whole_run = _Naps()
        self._was_training_at_rest = False
        """As the last nap ended."""

    def make_one(self, others_cpu_s: Callable[[], float], in_steady_steps_s: float) -> bool:
        """Tells whether it has met the threads whose clock that is, and which have run for so long in all.

        Blocks for up to `LONGEST_S`, and one wait for the GIL.
        """
        rivals = [self._training_thread.native_id, *_our_other_threads()]
        trial = _Naps()
        self._was_training_at_rest = False
        rivals_s = cpu_s_of(rivals)
        first = last = read_threads(others_cpu_s)
        while last.at - first.at < LONGEST_S and trial.others_ran_s < _ENOUGH_RUN_S:
            before = last
            rivals_before_s = rivals_s
            time.sleep(_NAP_S)
            rivals_s = cpu_s_of(rivals)
            last = read_threads(others_cpu_s)
            self._add_nap(trial, last.since(before), rivals_s - rivals_before_s)
        has_met_them = trial.others_ran_s >= _LEAST_RUN_S
        if has_met_them:
            self._add_to_whole_run(trial, in_steady_steps_s)
        return has_met_them

    def _add_nap(self, trial: _Naps, nap: Stretches, rivals_ran_s: float) -> None:
        has_found_gil_taken = nap.sleeps > 1
        if has_found_gil_taken and rivals_ran_s > nap.asleep_s / 2:
            return  # It may have been the training thread, or one of ours, that had it.
        # While this thread waited for a core, which may have been theirs, it could not ask for the GIL.
        others_ran_s = max(0.0, nap.others_ran_s - (nap.wall_s - nap.asleep_s))
        trial.others_ran_s += others_ran_s
        was_at_rest = self._was_training_at_rest
        self._was_training_at_rest = False
        if not has_found_gil_taken:
            return
        training = self._look_at_training()
        self._was_training_at_rest = training in (_Training.ASLEEP, _Training.AWAITS_A_THREAD)
        if was_at_rest and not self._was_training_at_rest:
            training = _Training.ASLEEP  # It may have woken only as this turn ended.
        waited_s = min(nap.asleep_s, others_ran_s)
        sleeps = 1 + waited_s // self._switch_interval_s  # A thread that waits wakes after each interval.
        trial.waited_s[training] += waited_s
        trial.waited_s_times_one_sleep += waited_s * waited_s / sleeps

    def _look_at_training(self) -> _Training:
        native_id = self._training_thread.native_id
        if host.is_in_other_sleep_than_gils(native_id):
            return _Training.ASLEEP
        stack = stack_copy.of_thread(self._training_thread.ident or 0)
        if stack and outside_torch.may_await_a_thread(stack):
            return _Training.AWAITS_A_THREAD
        return _Training.HAS_GONE_ON if host.is_running(native_id) else _Training.WANTS_GIL

    def hindrance(self) -> Hindrance | None:
        """Returns the mean over the run. None until a trial has met the other threads."""
        whole = self._whole_run
        if not whole.others_ran_s:
            return None
        waited_s = sum(whole.waited_s.values())
        return Hindrance(
            holding_share=waited_s / whole.others_ran_s,
            one_sleep_s=whole.waited_s_times_one_sleep / waited_s if waited_s else 0.0,
            hindering_share=whole.hindering_s() / whole.others_ran_s,
            wanting_share=whole.wanting_share(),
        )

    def _add_to_whole_run(self, trial: _Naps, others_ran_s: float) -> None:
        """Lets the trial stand for the time that the others have run since the one before."""
        whole = self._whole_run
        weight = (others_ran_s - whole.others_ran_s) / trial.others_ran_s
        self._whole_run = _Naps(
            others_ran_s,
            {seen: whole.waited_s[seen] + weight * trial.waited_s[seen] for seen in _Training},
            whole.waited_s_times_one_sleep + weight * trial.waited_s_times_one_sleep,
        )


def _our_other_threads() -> list[int | None]:
    ours = filter(background.is_ours, threading.enumerate())
    return [each.native_id for each in ours if each is not threading.current_thread()]
