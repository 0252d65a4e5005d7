"""One call of a Trainer's train, evaluate or predict, with the run that watches it."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_gpustats._adapters.block import Arguments
from lightning_gpustats._adapters.start import start_run
from lightning_gpustats._adapters.transformers.callbacks import TimedCallbacks
from lightning_gpustats._adapters.transformers.checkpoint_totals import CheckpointTotals
from lightning_gpustats._adapters.transformers.job import TransformersLoop, job_info
from lightning_gpustats._adapters.transformers.marks import Marks
from lightning_gpustats._adapters.transformers.trackers import TrackerLogger, trackers_of
from lightning_gpustats._core.run import Run
from lightning_gpustats._outputs.locations import is_remote
from lightning_gpustats._outputs.saver import ShortReports
from lightning_gpustats._records.options import Options
from lightning_gpustats._records.report import Summary

_UNCHARTED_EVERY_N_STEPS = 50
"""Without a tracker, the Trainer's default of 500 would only leave the verdict short of readings."""


class TransformersSession:
    def __init__(
        self, trainer: Any, method: str, given: Arguments, options: Options, short_reports: ShortReports
    ) -> None:
        """Begins to watch a run, or raises Refusal. Whatever it raises, it leaves nothing behind."""
        self._trainer = trainer
        self._options = options
        wants_trackers = given.loggers is None and method == "train" and trainer.args.logging_strategy != "no"
        self._trackers = [TrackerLogger(trainer, each) for each in trackers_of(trainer) if wants_trackers]
        loggers = given.loggers or self._trackers
        job = replace(
            job_info(trainer, method, given.log_dir),
            has_loggers=bool(loggers),
            log_every_n_steps=min(options.log_every_n_steps or _UNCHARTED_EVERY_N_STEPS, sys.maxsize),
        )
        self.run: Run = start_run(job, options, loggers, short_reports)
        folder = self.run.context.job.log_dir or ""
        keeps_totals = options.report and job.rank == 0 and not is_remote(folder)
        self._totals = CheckpointTotals(folder) if keeps_totals else None
        self._undo: list[Callable[[], object]] = []
        try:
            self.marks = Marks(trainer, self.run)
            for part in (self.marks, TimedCallbacks(trainer, self.run)):
                self._undo.append(part.remove)
                part.install()
        except BaseException as error:
            self.run.end(error, self._remove_patches, discard=True)
            raise

    def begin_training(self) -> None:
        """Begins the loop.

        Only now has the Trainer worked out logging_steps, from a ratio or a checkpoint.
        """
        loop = self.run.context.job.loop
        if isinstance(loop, TransformersLoop):
            loop.resumed_at_step = self._trainer.state.global_step
        if self._trainer.state.global_step and self._totals:
            self.run.resume(self._totals.find(self._trainer.state))
        elif self._trainer.state.global_step and self.run.context.job.rank == 0:
            self.run.notices.leave_out("the runs before this one")
        steps = self._trainer.state.logging_steps
        is_charted = self.run.context.job.has_loggers
        is_by_steps = self._trainer.args.logging_strategy == "steps" and steps >= 1
        if not self._options.log_every_n_steps and is_by_steps:
            self.run.points.every = int(steps if is_charted else min(steps, _UNCHARTED_EVERY_N_STEPS))
        for tracker in self._trackers:
            tracker.is_open = True
        self.marks.begin_training()

    def end_checkpoint(self) -> None:
        with self.run.notices.guard("keeping a checkpoint's totals"):
            if self._totals:
                self._totals.add(self._trainer.state, self.run.state())
        self.marks.end_checkpoint()

    def close(self, error: BaseException | None) -> Summary | None:
        return self.run.end(error, self._remove_patches)

    def _remove_patches(self) -> None:
        with self.run.notices.guard("the monitor"):
            while self._undo:
                self._undo.pop()()
