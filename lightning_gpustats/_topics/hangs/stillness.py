"""Notices that this rank's loop has stopped moving, and describes where it stands."""

import threading
import time

from lightning_gpustats._core.context import Context
from lightning_gpustats._core.sampling import activities
from lightning_gpustats._core.tape import WARMUP_STEPS
from lightning_gpustats._private_api import distributed, stack_copy
from lightning_gpustats._records import stacks
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.labels import CHECKPOINT, OTHER, VALIDATION, WARMUP, line_of
from lightning_gpustats._topics.hangs.grouping import Standstill
from lightning_gpustats._util import frames

LEAST_S = 60.0
FIRST_TIME_S = 600.0
"""For warm-up, compiling, and the first validation or checkpoint."""
GAP_FACTOR = 10.0
"""The limit is at least this many times the longest standstill that the same line of the budget has had."""
INTERRUPTED_AFTER_S = 5.0
_DESCRIBE_AFTER_S = 1.0
_LONGEST_TICK_S = 1.0
"""A tick that comes later was suspended with the rest of the process, and that time does not count."""
_MOST_FRAMES = 24


class Stillness:
    """Make it on the training thread, and call `check` on the one that ticks."""

    def __init__(self, context: Context) -> None:
        self.now: Standstill | None = None
        self.just_ended: Standstill | None = None
        """Ctrl-C moves the loop too, as it unwinds. So a standstill is kept for one tick after it ends."""
        self.last_epoch_length: int | None = None
        self._context = context
        self._watched_thread = threading.get_ident()
        self._checked_at = time.monotonic()
        self._progress: object = None
        self._still_s = 0.0
        self._longest_s: dict[str, float] = {}
        """By line of the budget."""
        self._lines_passed: set[str] = set()

    def check(self) -> None:
        tape = self._context.tape
        passed_s = min(time.monotonic() - self._checked_at, _LONGEST_TICK_S)
        self._checked_at = time.monotonic()
        progress = (tape.since, tape.moves, self._context.job.loop.progress())
        if progress != self._progress:
            self._progress = progress
            self._note_movement()
            return
        self._still_s += passed_s
        self.just_ended = None
        if self._still_s >= min(_DESCRIBE_AFTER_S, self._limit_s("") / 4):
            self.now = self._describe()

    def _note_movement(self) -> None:
        if self.now:
            line = line_of(self.now.label)
            self._longest_s[line] = max(self._longest_s.get(line, 0.0), self.now.still_s)
        paused_in = set(map(line_of, self._context.ledger.outside.copy()))
        self._lines_passed |= paused_in - {line_of(self._context.tape.label)}
        self._still_s = 0.0
        self.just_ended = self.now
        self.now = None

    def _limit_s(self, activity: str) -> float:
        if given_s := self._context.options.hang_after_s:
            return given_s
        tape = self._context.tape
        line = line_of(tape.label)
        is_first_pause = line in (VALIDATION, CHECKPOINT) and line not in self._lines_passed
        is_starting = line == WARMUP or tape.steps < WARMUP_STEPS or activity == stacks.COMPILE
        least_s = FIRST_TIME_S if is_first_pause or is_starting else LEAST_S
        return max(least_s, GAP_FACTOR * self._longest_s.get(line, 0.0))

    def _describe(self) -> Standstill:
        job = self._context.job
        tape = self._context.tape
        workers = self._context.bulletin.workers
        stack = stack_copy.of_thread(self._watched_thread, job.entry)
        activity, line = activities.describe(stack, workers.index_of)
        line_in_worker = None
        has_worker_died = False
        if activity.startswith(stacks.LOADER):
            line_in_worker, has_worker_died = workers.stuck_worker(int(activity.removeprefix(stacks.LOADER)))
        place = None
        if blamed := line_in_worker or line:
            file, number, function = blamed
            place = Place(
                frames.shown(file), number, function, rank=job.rank, workers=int(bool(line_in_worker))
            )
        return Standstill(
            still_s=self._still_s,
            limit_s=self._limit_s(activity),
            label=tape.label,
            activity=activity,
            step=None if tape.step is None else tape.step + 1,
            place=place,
            stack=tuple(
                Place(frames.shown(each.file), each.number, each.function) for each in stack[:_MOST_FRAMES]
            ),
            worker_died=has_worker_died,
            collectives=distributed.collectives_so_far() if job.world_size > 1 else None,
            batches=job.loop.epoch_length() or self.last_epoch_length,
            batches_so_far=tape.batches_in_epoch,
        )

    def was_worth_interrupting(self, standstill: Standstill) -> bool:
        """Whether to report a hang where the user pressed Ctrl-C before our limit was reached."""
        line = line_of(standstill.label)
        # A hook that runs once in an epoch has no usual time.
        has_usual_time = line != OTHER or standstill.activity == stacks.COLLECTIVE
        least_s = max(INTERRUPTED_AFTER_S, GAP_FACTOR * self._longest_s.get(line, 0.0))
        return standstill.limit_s < FIRST_TIME_S and has_usual_time and standstill.still_s >= least_s
