"""Looks at the training thread's stack from another thread: often while a large part lacks samples."""

import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise, takewhile
from typing import NamedTuple

from lightning_gpustats._core.context import Context
from lightning_gpustats._core.sampling import activities, arrays, bursts, known_calls, outside_torch
from lightning_gpustats._core.sampling.call_tree import CallTree, path_of
from lightning_gpustats._core.sampling.held_lines import HeldLines, may_follow_its_cause
from lightning_gpustats._core.sampling.long_calls import LATE_SAMPLES, Look
from lightning_gpustats._core.totals import Sums, new_sums
from lightning_gpustats._private_api import bytecode, stack_copy, stack_signs
from lightning_gpustats._records.findings import NOTABLE_SHARE
from lightning_gpustats._records.labels import COMPUTE, OTHER, WARMUP, line_of
from lightning_gpustats._records.stacks import (
    COLLECTIVE,
    COMMUNICATION_HOOK,
    OUTSIDE_TORCH,
    TRAINING_THREAD,
    UNCALLED_BY_MODEL,
)
from lightning_gpustats._topics.stacks.metrics import Metrics
from lightning_gpustats._util import background, clock, frames
from lightning_gpustats._util.background import BackgroundLoop
from lightning_gpustats._util.frames import Frame
from lightning_gpustats._util.notices import Guard
from lightning_gpustats._util.signals import ignoring

# The seconds for each sample. They begin at _OPENING_S, and in a calm run grow from _CALM_S to _CALMEST_S.
_OPENING_S = 0.02
_OPENING_SAMPLES = 60
_CALM_S = 0.08
_CALMEST_S = 1.0
_CALMING_PER_S = 0.02
_CALMING_UNDER_SATURATED_GPU_PER_S = 0.06

# A line of the budget that takes this share is sampled as fast as can be, while it lacks samples and the
# allowance of CPU time lasts.
_LARGE_SHARE = 0.12
_HURRIED_CPU_S = 1.0
_LASTING_CPU_SHARE = 0.005
"""Sampling holds the GIL, so its CPU time is lost to a step of pure Python."""
_ENOUGH_SAMPLES = 400
_ENOUGH_FOR_A_NOTABLE_LINE = 20
_ERROR_OF_NON_MODEL_WORK = 0.011
"""Only samples tell how much of the model's phases is not its work, as NumPy or a collective is not.

They are taken until that share would have this standard error, if those of a burst were independent.
"""
_LARGE_S_PER_STEP = 0.0009
"""Less is Lightning's own work in a toy, which needs no line."""
_IDLE_PCT = 75
"""Above this utilization, the host's lines in compute are only where it waits."""
_LONG_CALLS_SHARE = 0.25
_OVERLONG_S = 0.2
_STALL_S_PER_SAMPLE = 0.1
_LOOK_AT_STALL_S = 0.4
"""The time that a look at an overlong phase stands for: about that between two ticks."""
_JUST_NOW_S = 0.05
_MOST_UNPLACED = 8192
_MOST_OTHER_THREADS = 16


class StackSample(NamedTuple):
    at: float
    seen: activities.Sighting
    seconds: float
    """The time that it stands for."""
    samples: int
    is_for_stalls: bool
    """Whether it was taken because a phase was overlong, and so says nothing of the usual step."""


class Sampler:
    def __init__(self, context: Context, metrics: Metrics, guard: Guard) -> None:
        """Prepares to sample the calling thread, which must be the training thread."""
        self.taken: deque[StackSample] = deque(maxlen=_MOST_UNPLACED)
        self.loop = BackgroundLoop("stacks", self._take_burst, at_end=self._end, guard=guard)
        self.paths = CallTree()
        self.held_lines = HeldLines()
        self.communication_lines: frozenset[frames.Line] = frozenset()
        """Those of the hooks that were given to DDP's `register_comm_hook`."""
        self._context = context
        self._metrics = metrics
        self._guard = guard
        self._sees_forward = context.job.framework.sees_forward
        self._models_lines = COMPUTE if self._sees_forward else (*COMPUTE, OTHER)
        self._watched_thread = threading.get_ident()
        stack_copy.note_foreign_threads()
        self._bursts = bursts.Bursts(self._watched_thread, context.job.entry, self._look, self.loop)
        self._allowance = clock.CpuAllowance(_HURRIED_CPU_S, _LASTING_CPU_SHARE)
        self._samples_of_non_model_work = 0
        """In forward, backward and the optimizer, while the device waited."""
        # These two are by line of the budget.
        self._samples = Counter[str]()
        self._long_calls_s = new_sums()
        # These two give `burst_s`.
        self._steady_s = 0.0
        self._steady_s_times_period = 0.0

    @property
    def burst_s(self) -> float:
        """As in `StacksOfRank`. A calm spell has few samples for its length, so the mean is by time."""
        period_s = self._steady_s_times_period / self._steady_s if self._steady_s else 0.0
        return bursts.SAMPLES_IN_BURST * period_s

    def start(self) -> None:
        self._context.shared.keep_switch_interval = self._bursts.keep_interval
        background.on_waking.append(self._look_if_first)
        self.loop.start()

    def ask_to_stop(self) -> None:
        self._stop_listening()
        self.loop.ask_to_stop()

    def _end(self) -> None:
        self._stop_listening()
        bursts.put_interval_back()

    def _stop_listening(self) -> None:
        with ignoring(ValueError):  # The other thread has done it.
            background.on_waking.remove(self._look_if_first)

    def look_if_overlong(self) -> None:
        """Looks at the stack if the phase has lasted too long, since a stall may fall between two bursts."""
        if self._is_overlong() and not self._bursts.long_calls.look_since(time.monotonic() - _JUST_NOW_S):
            seen = self._see(self._stack())
            self.taken.append(StackSample(clock.now(), seen, _LOOK_AT_STALL_S, 1, is_for_stalls=True))

    def _look_if_first(self, due_at: float) -> None:
        """Looks at a stall, if this thread is the first to run after it.

        Where a stall holds the GIL, the phase has moved on by the time that a tick gets to look.
        """
        with self._guard:
            look = self._bursts.look_if_first(due_at)
            if not (look and self._is_overlong()):
                return
            late_s = max(0.0, time.monotonic() - due_at)
            seconds = _LOOK_AT_STALL_S + late_s
            seen = self._sighting(look, seconds)
            samples = 1 + int(late_s / _STALL_S_PER_SAMPLE)
            self.taken.append(StackSample(look.at, seen, seconds, samples, is_for_stalls=True))

    def _is_overlong(self) -> bool:
        tape = self._context.tape
        lasted_s = clock.now() - tape.since
        if lasted_s <= _OVERLONG_S or not tape.is_in_step:
            return False
        steady = self._context.ledger.steady.copy()
        return steady.steps > 0 and lasted_s > 2 * steady.mean_step_s

    def count_if_non_model_work(self, sample: StackSample, label: str) -> None:
        """Counts a sample of a steady step that the device has waited for, on the training thread."""
        if sample.seen.activity and line_of(label) in self._models_lines:
            self._samples_of_non_model_work += sample.samples

    def _look(self, look: Look, seconds: float, samples: int) -> None:
        line = line_of(self._context.tape.label)
        stack = () if look.may_have_missed else look.stack
        self.paths.add(path_of(stack, TRAINING_THREAD, line), seconds)
        if self._bursts.keeps_interval:
            return
        seen = self._sighting(look, seconds)
        self._samples[line] += samples
        if self._context.tape.steady_since is not None:
            period_s = seconds / samples
            self._steady_s += seconds
            self._steady_s_times_period += seconds * period_s
        if samples >= LATE_SAMPLES:
            self._long_calls_s[line] += seconds
        self.taken.append(StackSample(look.at, seen, seconds, samples, is_for_stalls=False))

    def _sighting(self, look: Look, seconds: float) -> activities.Sighting:
        seen = self._see(look.stack)
        if look.may_have_missed:
            return seen._replace(line=None, call="")
        self.held_lines.add(seen.line, seconds, may_follow_cause=may_follow_its_cause(look, seen.line))
        return seen

    def _stack(self) -> Sequence[Frame]:
        return stack_copy.of_thread(self._watched_thread, self._context.job.entry)

    def _see(self, stack: Sequence[Frame]) -> activities.Sighting:
        seen = activities.describe(stack, self._context.shared.workers.index_of, self._metrics.name)
        seen = seen._replace(call=known_calls.call_at(seen.line, stack))
        if seen.activity:
            return seen
        if self.communication_lines and self._is_in_communication_hook(stack):
            return seen._replace(activity=COMMUNICATION_HOOK)
        if self._is_outside_torch(stack):
            return seen._replace(activity=OUTSIDE_TORCH)
        if self._context.job.world_size > 1 and _waits_for_a_collective(stack):
            return seen._replace(activity=COLLECTIVE)
        if _is_in_a_hook_of_backward(stack) or self._is_beside_the_model(stack):
            return seen._replace(activity=UNCALLED_BY_MODEL)
        return seen

    def _is_beside_the_model(self, stack: Sequence[Frame]) -> bool:
        """Tells whether it runs outside any module, with nothing else to show that it is the model's work."""
        label = self._context.tape.label
        if label == OTHER and not self._sees_forward:
            return not _is_in_a_model(stack)
        if label != "forward" or self._context.job.device.type != "cpu":
            return False
        return arrays.may_work_on_arrays(stack) and not _is_in_a_forward(stack)

    def _is_in_communication_hook(self, stack: Sequence[Frame]) -> bool:
        is_in_hook = any(frame.line in self.communication_lines for frame in stack)
        return is_in_hook and _called_by_autograd(stack) is not None

    def _is_outside_torch(self, stack: Sequence[Frame]) -> bool:
        if outside_torch.is_outside(stack) and not self._waits_for_a_model(stack):
            return True
        return self._context.job.device.type == "cpu" and outside_torch.shows_tensors(stack)

    def _waits_for_a_model(self, stack: Sequence[Frame]) -> bool:
        """Tells whether it waits for another thread, while one of those is inside a module's call."""
        if not stack or stack[0].module != "threading":
            return False
        others = [each.ident for each in threading.enumerate() if not background.is_ours(each)]
        return any(
            (frame.module, frame.function) == stack_signs.MODULE_CALL
            for thread in others[:_MOST_OTHER_THREADS]
            if thread and thread != self._watched_thread
            for frame in stack_copy.of_thread(thread)
        )

    def _take_burst(self) -> float:
        tape = self._context.tape
        calming = _CALMING_UNDER_SATURATED_GPU_PER_S if self._is_gpu_saturated else _CALMING_PER_S
        calm_s = min(max(_CALM_S, calming * (clock.now() - tape.started_at)), _CALMEST_S)
        if not (tape.is_running and tape.steps):
            self._bursts.take_one(calm_s)
            return 0.0

        seconds = self._seconds_by_line()
        large = self._lines_from(_LARGE_SHARE, seconds)
        notable = self._lines_from(NOTABLE_SHARE, seconds)
        self._context.shared.workers.sample_for(notable)
        is_hurried = self._allowance.is_left() and self._lacks_samples(large, notable)
        if is_hurried:
            period_s = bursts.FASTEST_S
        elif self._samples.total() - self._samples[WARMUP] < _OPENING_SAMPLES:
            period_s = _OPENING_S
        else:
            period_s = calm_s
        largest = max(large, key=seconds.__getitem__, default="")
        has_long_calls = self._long_calls_s[largest] > _LONG_CALLS_SHARE * seconds[largest]
        with self._allowance if is_hurried else nullcontext():
            self._bursts.take_one(period_s, has_long_calls=has_long_calls)
        return 0.0

    def _seconds_by_line(self) -> Sums:
        """Returns the seconds in each line of the budget, after warm-up."""
        seconds = new_sums()
        for label, span in self._context.ledger.seconds().items():
            if not label.startswith(WARMUP):
                seconds[line_of(label)] += span
        if not self._sees_forward:  # A sample is taken before that label is known.
            seconds[OTHER] += seconds.pop("forward", 0.0)
        return seconds

    def _lacks_samples(self, large: set[str], notable: set[str]) -> bool:
        return (
            any(self._samples[line] < _ENOUGH_SAMPLES for line in large)
            or any(self._samples[line] < _ENOUGH_FOR_A_NOTABLE_LINE for line in notable)
            or self._is_non_model_work_unsure()
        )

    def _is_non_model_work_unsure(self) -> bool:
        if self._context.job.device.type == "cuda" and self._is_gpu_busy:  # The GPU hides most of it.
            return False
        in_compute = sum(self._samples[line] for line in self._models_lines)
        if self._samples_of_non_model_work <= 1 + NOTABLE_SHARE * in_compute:
            return False
        # The two are counted at different times, so this can pass 1. A half needs the most samples.
        share = min(self._samples_of_non_model_work / max(1, in_compute), 0.5)
        return in_compute < share * (1 - share) / _ERROR_OF_NON_MODEL_WORK**2

    def _lines_from(self, least_share: float, seconds: Sums) -> set[str]:
        least_s = max(least_share * sum(seconds.values()), _LARGE_S_PER_STEP * self._context.tape.steps)
        large = {line for line, span in seconds.items() if span > least_s}
        return large - set(COMPUTE) if self._is_gpu_busy else large

    @property
    def _is_gpu_saturated(self) -> bool:
        """Whether its last reading leaves no notable share idle. One that waits for a rank reads so too."""
        idle_share = 1 - self._context.shared.gpu_reading.get("util_pct", 0) / 100
        return idle_share < NOTABLE_SHARE and self._context.job.world_size == 1

    @property
    def _is_gpu_busy(self) -> bool:
        """Whether the GPU is busy. It counts as busy until a reading says otherwise."""
        return self._context.shared.gpu_reading.get("util_pct", 100) > _IDLE_PCT


def _waits_for_a_collective(stack: Sequence[Frame]) -> bool:
    """Tells whether it waits for one that began with `async_op=True`, which no frame of torch's shows."""
    instruction = stack[0].instruction if stack else None
    if instruction is None or stack_signs.WAIT_FOR_COLLECTIVE not in instruction[0].co_names:
        return False
    return bytecode.method_called(*instruction) == stack_signs.WAIT_FOR_COLLECTIVE


def _is_in_a_model(stack: Sequence[Frame]) -> bool:
    return any(
        (frame.module, frame.function) == stack_signs.MODULE_CALL
        or frame.module.startswith(stack_signs.COMPILED_CODE)
        for frame in stack
    )


def _is_in_a_forward(stack: Sequence[Frame]) -> bool:
    """Tells whether the step has called a module. Under DDP, Lightning's step is itself inside one's call."""
    in_the_step = list(takewhile(lambda frame: not frame.module.startswith(frames.LIGHTNING_PACKAGES), stack))
    is_called_by_name = any(frame.function == "forward" for frame in in_the_step)
    return is_called_by_name or _is_in_a_model(in_the_step)


def _called_by_autograd(stack: Sequence[Frame]) -> Frame | None:
    return next((frame for frame, caller in pairwise(stack) if caller.function == stack_signs.BACKWARD), None)


def _is_in_a_hook_of_backward(stack: Sequence[Frame]) -> bool:
    """Tells whether the stack is in a gradient's hook.

    Autograd calls a hook directly, and a custom Function or a recomputation through torch's frames.
    """
    called = _called_by_autograd(stack)
    if called is None or called.function in stack_signs.SUBCLASS_OPERATIONS:
        return False
    is_torchs = frames.is_plumbing(called)
    return not is_torchs or called.module == stack_signs.MODULE_HOOKS
