"""One run from its start to its end. It knows no Trainer, no vendor and no particular measurement."""

import os
import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timezone

from lightning_gpustats import __version__
from lightning_gpustats._base import clock
from lightning_gpustats._probes.batches import BatchMeter, BatchProbe
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._ranks.channel import RankSummary
from lightning_gpustats._records.job import SHORT_RUN_S, BatchSize, Loop, Work
from lightning_gpustats._records.phases import BUDGET
from lightning_gpustats._records.summary import FORMAT, Rank, Summary
from lightning_gpustats._run import lineage, reports
from lightning_gpustats._run.parts import Each
from lightning_gpustats._run.points import LogPoints
from lightning_gpustats._run.sink import Sink
from lightning_gpustats._run.summarize import is_short, status, whole_job
from lightning_gpustats._timing.totals import by_line

# By how long into the end each wait must be over. The rest of the promised 2 s is for the process to exit.
DEVICE_END_S, PROBES_END_S, RANKS_END_S, SINKS_END_S = 0.3, 0.5, 1.4, 1.8
FIRST_TICKS_S, TICK_S = 0.25, 0.5


class Run:
    """For the training thread, but for `summary`. Only `close` blocks.

    A front end marks phases on `timer`, and guards its calls with `notices.guard`.
    """

    def __init__(self, context: Context, probes: Sequence[Probe], sinks: Sequence[Sink]) -> None:
        self.context, self.timer, self.notices = context, context.timer, context.notices
        started = datetime.now(timezone.utc)
        self._started = started.isoformat(timespec="seconds")
        self.lineage = lineage.LineageRecorder(
            f"{started:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:8]}", self.notices
        )
        self.points = LogPoints(context, probes, sinks)
        self._probes, self._sinks = probes, sinks
        self._owner = os.getpid(), threading.get_ident()
        self._begin_batch = Each(probes, "begin_batch", self.notices)
        self._refresh, self._end_batch = self._each("refresh"), self._each("end_batch")
        self.timer.on_timed = self._each("batch_timed")
        self._meter = BatchMeter(context)
        self._measuring = self.notices.guard(BatchProbe.name, BatchProbe.name)
        self._ended = threading.Event()
        self._ticker = threading.Thread(target=self._tick, name="gpustats-ticks", daemon=True)

    def _each(self, method: str) -> Callable[..., None]:
        return Each(self._probes, method, self.notices).tell

    def open(self) -> None:
        self._each("open")()
        self.context.channel.start(self._rank_summary)
        Each(self._sinks, "open", self.notices).tell(self.summary)
        self._ticker.start()

    def _tick(self) -> None:
        tick = self._each("tick")
        while not self._ended.wait(TICK_S if self.wall_s >= SHORT_RUN_S else FIRST_TICKS_S):
            tick()
            if self.wall_s >= SHORT_RUN_S:
                self.notices.release()

    def begin_loop(self, first_step: int = 0) -> None:
        self._each("begin_loop")()
        self.timer.start()
        self.points.look_ahead(first_step - 1)
        if self.context.job.stage == "fit":
            self.context.news.set()

    def begin_batch(self, batch: object) -> bool:
        """Tells whether any probe wants to see the next."""
        if self.timer.is_in_step:
            self._begin_batch.tell(batch)
        return bool(self._begin_batch.calls)

    def measure(self, batch: object, loader: int | None = 0) -> BatchSize:
        """`loader` is an index into `Loop.loaders`. None: the batch holds a part from each."""
        with self._measuring:
            return self._meter.measure(batch, loader)
        return BatchSize()

    def end_batch(self, work: Work, step: int | None, stopping: bool = False) -> None:
        """`step` is None while gradients accumulate. A log point then stays open until `points.publish`."""
        timer, points = self.timer, self.points
        points.publish()
        timer.batches += 1
        self._end_batch(work, step)
        if timer.steady_since is None:
            self._refresh(step)
        timer.end_batch(step)
        if step is not None:
            points.after_step(step, stopping)

    def end_validation_batch(self) -> None:
        """In the middle of a fit."""
        self.points.publish()
        self.timer.end_batch()

    def end_epoch(self) -> None:
        self._each("end_epoch")()
        self.timer.batches_before_epoch = self.timer.batches

    def pause(self) -> None:
        """The loop has ended, and `close` may never come."""
        self._ended.set()

    @property
    def wall_s(self) -> float:
        return clock.now() - self.timer.started_at

    @property
    def steps(self) -> int:
        return self.timer.steps + self.context.job.loop.steps_ahead()

    def saved(self) -> None:
        """A checkpoint has been written."""
        self.lineage.saved(self.steps, self.wall_s)

    def state(self) -> dict[str, object]:
        """For a checkpoint."""
        by_board = self.context.channel.energy_j.copy()
        energy_j = sum(by_board.values()) if by_board else None
        return lineage.to_state(self.lineage.totals(self.steps, self.wall_s, energy_j), self.lineage.run_id)

    def summary(self) -> Summary:
        """The report so far. Safe on any thread."""
        return whole_job(self._own_summary("running"), self.context, self.lineage)

    def _rank_summary(self) -> RankSummary:
        own = self._own_summary("running")
        return RankSummary(own.rank_zero, own.gpus)

    def _own_summary(self, how: str, error: BaseException | None = None) -> Summary:
        job, steps = self.context.job, self.timer.steps
        if (os.getpid(), threading.get_ident()) == self._owner:
            self.timer.read_marks()
            steps = self.steps
        of_rank, of_summary = reports.gather([*self._probes, *self._sinks], self.notices)
        budget = by_line(self.timer.seconds(), BUDGET)
        wall_s = sum(budget.values())
        rank = Rank(
            job.rank,
            checkpoints=self.lineage.checkpoints,
            error=None if error is None else type(error).__name__,
            not_measured=tuple(self.notices.not_measured),
            **of_rank,
        )
        return Summary(
            FORMAT,
            job.stage,
            how,
            steps,
            wall_s,
            budget,
            run_id=self.lineage.run_id,
            started=self._started,
            unsaved=self.lineage.unsaved(steps, wall_s) if job.stage == "fit" else None,
            ranks=(rank,),
            version=__version__,
            front_end=job.front_end,
            **of_summary,
        )

    def close(self, error: BaseException | None, *, discard: bool = False) -> Summary | None:
        """With `discard`, there is no report. Nor is there in a forked child, whose copy has no threads."""
        if os.getpid() != self._owner[0]:
            return None
        device, probes, ranks, sinks = map(
            clock.Deadline, (DEVICE_END_S, PROBES_END_S, RANKS_END_S, SINKS_END_S)
        )
        self._ended.set()
        guard = self.notices.guard("ending the monitor")
        own = summary = None
        try:
            with guard:
                self.timer.close(device)
        finally:
            if self._ticker.is_alive():
                self._ticker.join(probes.left_s)
            Each(self._probes[::-1], "close", self.notices).tell(probes, error)
            with guard:
                own = self._own_summary(status(error), error)
            rank, gpus = (own.rank_zero, own.gpus) if own else (Rank(self.context.job.rank), ())
            with guard:
                self.context.channel.close(RankSummary(rank, gpus, final=True), ranks)
            with guard:
                self.points.close()
            with guard:
                summary = whole_job(own, self.context, self.lineage) if own and not discard else None
            if summary and not is_short(summary):
                self.notices.release()
            Each(self._sinks, "finish", self.notices).tell(summary, sinks)
        return summary

    def release(self) -> None:
        """Call it last. Lets go of CUDA's events, and of the user's loop, loggers and store.

        The run's parts refer to each other, so they last until a collection, or while a stuck thread lives.
        """
        self.context.job = replace(self.context.job, loop=Loop(), store=None)
        self._sinks = ()
        self.points.forget_sinks()
        if os.getpid() == self._owner[0]:
            self.timer.marks.close()
