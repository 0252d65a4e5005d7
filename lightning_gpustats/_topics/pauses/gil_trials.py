"""Tries out for how long the other threads keep the GIL from one that keeps asking for it.

A step's sleeps may be its own, such as for a kernel. A trial knows its own, so any other is for the GIL.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from lightning_gpustats._private_api import stack_copy
from lightning_gpustats._topics.pauses.gil_sleeps import Hindrance, Stretches, cpu_s_of, read_threads

LONGEST_S = 0.04
_NAP_S = 0.0001
_ENOUGH_RUN_S = 0.01
"""A trial ends early once the other threads have run for so long: two switch intervals."""
_LEAST_RUN_S = 0.001
"""If they have run for less, the trial has not met them."""
_TRIALS_KEPT = 4
_MODULES_THAT_WAIT = ("threading", "selectors")
_THREAD_START = ("threading", "start")


@dataclass
class _Trial:
    others_ran_s: float = 0.0
    waited_s: float = 0.0
    waited_s_times_one_sleep: float = 0.0
    training_awaits_them: bool = False
    """As the last nap ended."""


class GilTrials:
    """Makes the trials, on the thread of the ticks. Any thread may ask for the result."""

    def __init__(self, training_thread: threading.Thread, switch_interval_s: float) -> None:
        self._training_thread = training_thread
        self._switch_interval_s = switch_interval_s
        self._latest: deque[_Trial] = deque(maxlen=_TRIALS_KEPT)

    def make_one(self, others_cpu_s: Callable[[], float]) -> bool:
        """Tells whether it has met the threads whose clock that is.

        Blocks for up to `LONGEST_S`, and one wait for the GIL.
        """
        rivals = [self._training_thread.native_id, *_our_other_threads()]
        trial = _Trial()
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
            self._latest.append(trial)
        return has_met_them

    def _add_nap(self, trial: _Trial, nap: Stretches, rivals_ran_s: float) -> None:
        has_found_gil_taken = nap.sleeps > 1
        if has_found_gil_taken and rivals_ran_s > nap.asleep_s / 2:
            return  # It may have been the training thread, or one of ours, that had it.
        # While this thread waited for a core, which may have been theirs, it could not ask for the GIL.
        others_ran_s = max(0.0, nap.others_ran_s - (nap.wall_s - nap.asleep_s))
        trial.others_ran_s += others_ran_s
        did_await = trial.training_awaits_them
        trial.training_awaits_them = has_found_gil_taken and self._is_training_awaiting_a_thread()
        if has_found_gil_taken and not (did_await or trial.training_awaits_them):
            waited_s = min(nap.asleep_s, others_ran_s)
            sleeps = 1 + waited_s // self._switch_interval_s  # A thread that waits wakes after each interval.
            trial.waited_s += waited_s
            trial.waited_s_times_one_sleep += waited_s * waited_s / sleeps

    def _is_training_awaiting_a_thread(self) -> bool:
        """Tells whether it waits for a result or a queue, and so has no use for the GIL."""
        stack = stack_copy.of_thread(self._training_thread.ident or 0)
        if not stack or stack[0].module not in _MODULES_THAT_WAIT:
            return False
        # `Thread.start` waits too, but only for the new thread to let the GIL go.
        return all((frame.module, frame.function) != _THREAD_START for frame in stack[:3])

    def hindrance(self) -> Hindrance | None:
        """Returns None until a trial has met the other threads."""
        trials = self._latest.copy()
        if not trials:
            return None
        waited_s = sum(trial.waited_s for trial in trials)
        if not waited_s:
            return Hindrance(0.0, 0.0)
        return Hindrance(
            holding_share=waited_s / sum(trial.others_ran_s for trial in trials),
            one_sleep_s=sum(trial.waited_s_times_one_sleep for trial in trials) / waited_s,
        )


def _our_other_threads() -> list[int | None]:
    ours = [each for each in threading.enumerate() if each.name.startswith("gpustats-")]
    return [each.native_id for each in ours if each is not threading.current_thread()]
