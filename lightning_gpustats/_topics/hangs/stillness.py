"""Notices that this rank's loop has stopped moving, and describes where it stands."""

import math
import threading
import time
from collections.abc import Sequence

from lightning_gpustats._core.context import Context, StuckWorker
from lightning_gpustats._core.sampling import activities
from lightning_gpustats._core.step_stalls import MOST_LISTED
from lightning_gpustats._private_api import distributed, stack_copy, stack_signs
from lightning_gpustats._records import stacks
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.hangs import moment
from lightning_gpustats._records.labels import OTHER, UNSPLIT, WARMUP, line_of
from lightning_gpustats._topics.hangs import patience, signs_of_work
from lightning_gpustats._topics.hangs.full_pipes import PipeWatch
from lightning_gpustats._topics.hangs.gpu_watch import GpuState, GpuWatch
from lightning_gpustats._topics.hangs.history import History
from lightning_gpustats._topics.hangs.patience import LoopPosition, Patience
from lightning_gpustats._topics.hangs.standstill import BlockedGpu, Past, Standstill
from lightning_gpustats._util import frames
from lightning_gpustats._util.clock import Deadline

INTERRUPTED_AFTER_S = 5.0
_DESCRIBE_AFTER_S = 1.0
_LONGEST_TICK_S = 1.0
"""A tick that comes later was suspended with the rest of the process, and that time does not count."""
_MOST_FRAMES = 24
BEFORE_TIMEOUT = 0.75
"""The limit is at most this share of the process group's timeout, which ends the job without a word."""
_LONGEST_STAKEOUT_S = 3.0
_LOOKS_FOR_WORK = 4
"""Within the usual limit."""


class Stillness:
    """Watches this rank for a standstill.

    Make it on the training thread, and call `check` on the one that ticks.
    """

    def __init__(self, context: Context, history: History | None) -> None:
        self.now: Standstill | None = None
        self.just_ended: Standstill | None = None
        """Ctrl-C moves the loop too, as it unwinds. So a standstill is kept for one tick after it ends."""
        self.last_epoch_length: int | None = None
        self.gpu_was_busy: dict[str, bool] = {}
        """As in `HangsOfRank`."""
        self.gpu_watch = GpuWatch(context)
        self._gpu: GpuState | None = None
        """At the last look of this standstill."""
        self._context = context
        self._watched_thread = threading.get_ident()
        self._checked_at = time.monotonic()
        self._progress: object = None
        self._still_s = 0.0
        self._patience = Patience(context)
        self._position = LoopPosition(WARMUP, "", ())
        """At the last look of the latest standstill."""
        self._native_id = threading.get_native_id()
        self._pipes = PipeWatch(self._native_id)
        self._usage: tuple[float, signs_of_work.UsageSoFar] | None = None
        """How long it had stood still at the last reading, and that reading."""
        self._has_stack_moved = False
        """Since that reading, as is the next."""
        self._was_on_network = False
        self._worked_until_s = -math.inf
        """How long it had stood still at the last sign of work."""
        self._history = history
        self._call: list[frames.Frame] | None = None
        """What `_call_in` gave at the last look of this standstill."""
        self._has_staked_out = False
        self._most_s = math.inf
        self.learn_timeout()

    def learn_timeout(self) -> None:
        job = self._context.job
        if job.world_size > 1:
            self._most_s = BEFORE_TIMEOUT * (distributed.timeout_s(job.device) or math.inf)

    def check(self) -> None:
        passed_s = min(time.monotonic() - self._checked_at, _LONGEST_TICK_S)
        self._checked_at = time.monotonic()
        progress = self._read_progress()
        if progress != self._progress:
            self._progress = progress
            self.gpu_watch.forget()
            self._gpu = None
            self._note_movement()
            return
        self._still_s += passed_s
        self.just_ended = None
        if self._still_s < self._describe_after_s:
            return
        stack = self._stack()
        is_at_work = self._is_gpu_getting_on() or self._is_at_work(stack)
        if self._read_progress() != self._progress:
            return  # The next tick will note it.
        if is_at_work:
            self.now = None  # It was no standstill, so nothing is learnt from it.
            self._note_movement()
        else:
            self.now = self._describe(stack)
            self._note_gpu(self.now)

    def _read_progress(self) -> object:
        tape = self._context.tape
        return tape.since, tape.moves, self._context.job.loop.progress()

    def _stack(self) -> Sequence[frames.Frame]:
        return stack_copy.of_thread(self._watched_thread, self._context.job.entry)

    def _is_gpu_getting_on(self) -> bool:
        """Tells whether it has passed a mark since the last look, as in a wait for many queued steps."""
        before = self._gpu
        self._gpu = self.gpu_watch.look()
        if not (before and before.waits_at and self._gpu):
            return False
        return not before.is_where_host_is and self._gpu.waits_at is not before.waits_at

    def _blocked_gpu(self) -> BlockedGpu | None:
        """Returns where the GPU is blocked.

        None unless it has stood at one place for most of the standstill.
        """
        state = self._gpu
        if not (state and state.waits_at):
            return None
        watched_s = self._still_s - self._describe_after_s
        if time.monotonic() - state.since < max(watched_s, self._describe_after_s) / 2:
            return None
        batches, order, label, step = state.waits_at
        return BlockedGpu(label, step, (batches, order), state.is_where_host_is and label != UNSPLIT)

    def _note_gpu(self, standstill: Standstill) -> None:
        steady = self._context.ledger.steady.copy()
        is_usual = steady.steps and standstill.still_s <= steady.mean_step_s
        if is_usual or len(self.gpu_was_busy) >= MOST_LISTED:
            return
        if standstill.gpu:
            self.gpu_was_busy[moment(standstill.gpu.step, standstill.gpu.label)] = True
        elif self._gpu and not self._gpu.waits_at:
            self.gpu_was_busy.setdefault(moment(standstill.step, standstill.label), False)

    @property
    def _describe_after_s(self) -> float:
        return min(_DESCRIBE_AFTER_S, self._usual_limit_s / 4)

    def _is_at_work(self, stack: Sequence[frames.Frame]) -> bool:
        """Tells whether it calls a model or fetches batches where the tape does not see it, as in a hook.

        Other lines prove nothing, since a loop that polls or spins moves through lines too.
        """
        before = self._call
        self._call = _call_in(stack)
        if before is not None and self._call != before:
            return True
        limit_s = self._usual_limit_s
        if self._has_staked_out or self._still_s < limit_s / 2:
            return False
        self._has_staked_out = True
        return self._stake_out(min(_LONGEST_STAKEOUT_S, limit_s / 3))

    def _stake_out(self, seconds: float) -> bool:
        """Looks without a pause, for calls that are too brief for a tick to meet. Tells whether it saw one.

        A thread that always wants the GIL gets it as soon as an operator of torch's lets it go.
        """
        deadline = Deadline(seconds)
        while deadline.left_s:
            if _call_in(self._stack()) != self._call or self._read_progress() != self._progress:
                return True
        self._still_s += seconds
        self._checked_at = time.monotonic()
        return False

    def _note_movement(self) -> None:
        if self.now:
            self._patience.learn(self._position, self.now.still_s)
        self._patience.note_movement()
        self._still_s = 0.0
        self.just_ended = self.now
        self.now = None
        self._call = None
        self._has_staked_out = False
        self._pipes = PipeWatch(self._native_id)
        self._usage = None
        self._worked_until_s = -math.inf

    @property
    def _usual_limit_s(self) -> float:
        return self._context.options.hang_after_s or min(patience.LEAST_S, self._most_s)

    def _limit_s(self, *, is_long: bool) -> float:
        if given_s := self._context.options.hang_after_s:
            return given_s
        least_s = patience.FIRST_TIME_S if is_long else patience.LEAST_S
        return min(max(least_s, self._patience.learnt_s(self._position)), self._most_s)

    def _is_working(self, stack: Sequence[frames.Frame], *, has_moved: bool) -> bool:
        """Tells whether it has shown signs of work within the usual limit. A wait for other ranks is none."""
        self._has_stack_moved |= has_moved
        self._was_on_network |= bool(stack) and stack[0].module in signs_of_work.NETWORK_MODULES
        read_at_s = self._usage[0] if self._usage else 0.0
        is_due = self._still_s - read_at_s >= self._usual_limit_s / _LOOKS_FOR_WORK
        is_waiting = self._position.activity in (stacks.COLLECTIVE, stacks.SYNC_DIST) or self._blocked_gpu()
        if is_due and not is_waiting:
            self._look_for_work()
        return self._still_s - self._worked_until_s < self._usual_limit_s

    def _look_for_work(self) -> None:
        job = self._context.job
        is_on_cpu = job.device.type == "cpu"
        other_ranks = {pid for part in self._context.channel.summaries.values() for pid in part.rank.pids}
        usage = signs_of_work.read(
            self._native_id,
            other_ranks,
            with_native_threads=is_on_cpu or (job.world_size == 1 and self._is_gpu_idle),
        )
        if self._usage:
            before_s, before = self._usage
            may_spin = not (is_on_cpu or self._is_gpu_idle or self._has_stack_moved)
            seconds = self._still_s - before_s
            if signs_of_work.shows_work(
                before, usage, seconds, may_spin=may_spin, is_on_network=self._was_on_network
            ):
                self._worked_until_s = self._still_s
        self._usage = (self._still_s, usage)
        self._has_stack_moved = False
        self._was_on_network = False

    @property
    def _is_gpu_idle(self) -> bool:
        return self._gpu is not None and not self._gpu.waits_at

    def _describe(self, stack: Sequence[frames.Frame]) -> Standstill:
        job = self._context.job
        tape = self._context.tape
        workers = self._context.shared.workers
        activity, line, _ = activities.describe(stack, workers.index_of)
        if activity == stacks.COLLECTIVE and any(each.function in stack_signs.PICKLING for each in stack):
            activity = ""  # It waits for nobody yet.
        worker = StuckWorker()
        if activity.startswith(stacks.LOADER):
            worker = workers.stuck_worker(int(activity.removeprefix(stacks.LOADER)))
        place = None
        if blamed := worker.line or line:
            file, number, function = blamed
            place = Place(frames.shown(file), number, function, rank=job.rank, workers=int(bool(worker.line)))
        has_moved = (
            self.now is not None
            and self._position.calls != LoopPosition.of(tape.label, activity, stack).calls
        )
        self._position = LoopPosition.of(tape.label, activity, stack)
        is_first_time = (
            self._patience.is_first_time(self._position) and not self._context.options.hang_after_s
        )
        is_working = self._is_working(stack, has_moved=has_moved)
        return Standstill(
            still_s=self._still_s,
            limit_s=self._limit_s(is_long=is_first_time or is_working),
            usual_limit_s=self._usual_limit_s,
            is_working=is_working,
            collective=_collective_in(stack),
            label=tape.label,
            activity=activity,
            step=None if tape.step is None else tape.step + 1,
            place=place,
            stack=tuple(
                Place(frames.shown(each.file), each.number, each.function) for each in stack[:_MOST_FRAMES]
            ),
            is_first_time=is_first_time,
            worker_died=worker.has_died,
            worker_spins=worker.is_spinning,
            # To search the children takes some milliseconds, so a brief standstill does without it.
            child_is_blocked=self._has_staked_out and self._pipes.sees_deadlock(),
            collectives=distributed.collectives_so_far() if self._history else None,
            past=self._past(),
            batches=job.loop.epoch_length() or self.last_epoch_length,
            batches_so_far=tape.batches_in_epoch,
            gpu=self._blocked_gpu(),
        )

    def _past(self) -> Past:
        if self._history is None:
            return Past()
        if self.now and self.now.past.operations:
            return self.now.past
        # The flight recorder takes some milliseconds to read, so a brief standstill does without it.
        return self._history.past(with_operations=self._has_staked_out)

    def was_worth_interrupting(self, standstill: Standstill) -> bool:
        """Tells whether to report a hang where the user pressed Ctrl-C before our limit was reached."""
        line = line_of(standstill.label)
        # A hook that runs once in an epoch has no usual time.
        has_usual_time = line != OTHER and not standstill.is_first_time
        is_in_collective = line == OTHER and standstill.activity == stacks.COLLECTIVE
        least_s = max(INTERRUPTED_AFTER_S, self._patience.learnt_s(self._position))
        return (has_usual_time or is_in_collective) and standstill.still_s >= least_s


def _collective_in(stack: Sequence[frames.Frame]) -> str:
    """Returns the name of the collective that it waits in. Empty for none, and for a send or a receive."""
    names = [frame.function for frame in stack if frame.module == stack_signs.COLLECTIVES_MODULE]
    return next((name for name in names if name in stack_signs.COLLECTIVES), "")


def _call_in(stack: Sequence[frames.Frame]) -> list[frames.Frame]:
    """Returns the frames that lead to the innermost call of a module, or fetch of a batch.

    Empty outside those.
    """
    for depth, frame in enumerate(stack):
        if (frame.module, frame.function) in stack_signs.UNITS_OF_WORK:
            return [each._replace(receiver=None) for each in stack[depth + 1 :]]
    return []
