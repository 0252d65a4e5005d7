"""One fit, validate, test or predict of a Trainer, with the run that watches it."""

import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from traceback import walk_stack
from typing import Any

from lightning_gpustats._adapters.lightning.actions import Actions
from lightning_gpustats._adapters.lightning.job import TrainerLoop, job_info
from lightning_gpustats._adapters.lightning.methods import MarkedMethods
from lightning_gpustats._adapters.lightning.profiler import ActionListener
from lightning_gpustats._adapters.start import start_run
from lightning_gpustats._core.backward import mark_the_wait
from lightning_gpustats._outputs.loggers import LoggerOutput
from lightning_gpustats._outputs.saver import ShortReports
from lightning_gpustats._private_api import lightning
from lightning_gpustats._private_api.lightning import Trainer
from lightning_gpustats._records.labels import VALIDATION
from lightning_gpustats._records.options import Options
from lightning_gpustats._records.report import Summary
from lightning_gpustats._util.patch import After, MethodWrapper, around

# Keys on the tape.
_INNER_RUN = "inner run"
_VALIDATION_HOOKS = "validation hooks"


class Session:
    def __init__(
        self,
        trainer: Trainer,
        stage: str,
        options: Options,
        every: int,
        short_reports: ShortReports,
        close: After,
    ) -> None:
        """Begins to watch a run, or raises Refusal. `close` asks the owner to close the session."""
        self.trainer = trainer
        self.stage = stage
        self.error: BaseException | None = None
        self.is_ddp = False
        self._options = options
        self._ask_to_close = close
        self._thread = threading.get_ident()
        self._loop = TrainerLoop(trainer, stage)
        self._inner_runs = 0
        self._has_stepped = False
        self._batches_taken: int | None = None
        """By steps that take `dataloader_iter`. None for the usual kind."""
        self._methods: MarkedMethods | None = None
        """None until the loop starts."""
        self._listener: ActionListener | None = None

        self.run = start_run(job_info(self._loop, every), options, trainer.loggers, short_reports)
        self.guard = self.run.notices.guard("the monitor")
        self._logger_outputs = [output for output in self.run.outputs if isinstance(output, LoggerOutput)]
        # The strategy hears of an error last, when a callback after ours may have saved a checkpoint.
        self._patches = [MethodWrapper(trainer.strategy, "on_exception", self._on_exception)]
        # Only in a spawned worker, since it adds a frame to the user's traceback.
        if lightning.returns_to_parent(trainer) and (site := lightning.stage_site(trainer)):
            self._patches.append(
                MethodWrapper(*site, around(self.run.notices, lambda: None, self._end_if_failed))
            )

    # A Trainer that is started inside our run is not watched.

    def is_running_this_setup(self) -> bool:
        """Tells whether this `setup` comes from inside our run, as when a callback starts a Trainer."""
        entry = self.run.context.job.entry
        if entry is None or threading.get_ident() != self._thread:
            return False
        # By name, since the inner Trainer may be of the other namespace.
        codes = [frame.f_code for frame, _ in walk_stack(sys._getframe())]
        return (
            sum(code.co_name == entry.co_name and code.co_filename.endswith("trainer.py") for code in codes)
            > 1
        )

    def enter_inner(self, trainer: Trainer) -> None:
        """Begins the run of an inner Trainer. Another Trainer's time is that of the hook that started it."""
        if trainer is self.trainer:  # Our profiler hears its steps, which are none of the fit's.
            self._inner_runs += 1
            self.run.tape.enter(VALIDATION if self._methods else None, _INNER_RUN)

    def is_about(self, trainer: Trainer) -> bool:
        self.run.tape.moves += 1
        return trainer is self.trainer and not self._inner_runs

    # The loop.

    def begin_loop(self) -> None:
        """Starts to mark phases.

        Only now are phases marked, so that the Tuner's trial runs are never seen.
        """
        if self._methods:
            return
        trainer = self.trainer
        self._methods = MarkedMethods(trainer, self.run)
        self.run.begin_loop(self._loop.begin())
        self._batches_taken = lightning.batches_taken_by_steps(trainer, self.stage)
        self._methods.install()
        if self._options.times_phases:
            self.run.tape.marks_all_users_code = True
            self.is_ddp = bool(self._loop.ddp_models())
        if self._options.times_phases or self._options.times_batches:
            self._listen_to_profiler()
        for output in self._logger_outputs:
            self._patches.append(MethodWrapper(output.logger, "log_metrics", partial(self._join, output)))

    def _listen_to_profiler(self) -> None:
        assert self._methods
        actions = Actions(self.trainer, self.run, self._methods)
        self._listener = ActionListener(self.trainer, actions.for_name, self.run.tape, self.run.notices)

    def begin_backward(self, loss: object) -> None:
        self.run.show_loss(loss)
        if self.is_ddp:
            mark_the_wait(loss, self.run.tape, self.guard)

    def begin_validation(self) -> None:
        """Begins a validation.

        The label is there already, unless Lightning has renamed the method that holds a validation.
        """
        if self._methods and self.run.tape.is_in_step:
            self.run.tape.enter(VALIDATION, _VALIDATION_HOOKS)

    def end_validation(self) -> None:
        self.run.tape.leave(_VALIDATION_HOOKS)

    def end_batch(self, trainer: Trainer, batch: object, loader: int | None) -> None:
        """Ends a batch.

        A training batch has no `loader`. The guard is written out, since this runs in every step.
        """
        run = self.run
        run.tape.moves += 1
        # The sanity check comes before the loop starts.
        if trainer is not self.trainer or self._inner_runs or not self._methods:
            return
        try:
            if self._listener and self._listener.profiler is not trainer.profiler:
                self._follow_new_profiler(self._listener)
            if loader is not None and self.stage == "fit":
                run.end_other_batch()
                return
            step = self._loop.take_step()
            self._has_stepped = step is not None
            size = run.measure(batch, loader)
            if self._batches_taken is not None and not self._took_one_batch():
                size = size.as_part()
            run.end_batch(size, step, stopping=loader is None and trainer.should_stop)
        except Exception as error:  # noqa: BLE001
            run.notices.failed("the monitor", error)

    def _follow_new_profiler(self, old: ActionListener) -> None:
        old.remove()
        self._listen_to_profiler()
        self.run.tape.skip_step()  # The step in which the Trainer got another profiler has lost its phases.

    def _took_one_batch(self) -> bool:
        """Tells whether the step took just one batch.

        A step that takes `dataloader_iter` shows only the last of its batches.
        """
        before = self._batches_taken or 0
        self._batches_taken = lightning.batches_taken_by_steps(self.trainer, self.stage) or 0
        return self._batches_taken in (1, before + 1)

    def end_epoch(self) -> None:
        self.run.end_epoch()

    def _join(
        self, output: LoggerOutput, log_metrics: Callable[..., object], *args: Any, **kwargs: Any
    ) -> object:
        """Adds our values to Lightning's own call of a logger, which passes just these two keywords."""
        metrics = kwargs.get("metrics")
        step = kwargs.get("step")
        if args or len(kwargs) != 2 or not isinstance(metrics, Mapping) or step is None:
            return log_metrics(*args, **kwargs)
        # Lightning logs the loss of the step that stops a run, and a callback after ours may be the one.
        if self.trainer.should_stop and self._has_stepped and step == self._loop.last_step:
            with self.guard:
                self.run.points.open(step)
        if step == self.run.points.open_step:
            self._publish_for_joining(step)
        return output.join(log_metrics, metrics, step)

    def _publish_for_joining(self, step: int) -> None:
        for output in self._logger_outputs:
            output.joining_step = step
        with self.guard:
            self.run.points.publish()
        for output in self._logger_outputs:
            output.joining_step = None

    # The end.

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.run.pause()

    def _on_exception(self, tell_strategy: Callable[[BaseException], object], error: BaseException) -> None:
        self.end(error)
        tell_strategy(error)

    def _end_if_failed(self, error: BaseException | None) -> None:
        if error:
            self.end(error)

    def end(self, error: BaseException | None) -> None:
        if not self._inner_runs:
            self._ask_to_close(error)
            return
        self._inner_runs -= 1
        with self.guard:
            self.run.tape.leave(_INNER_RUN)

    def close(self, error: BaseException | None, *, is_searching: bool) -> Summary | None:
        """Ends the run, and returns its report.

        None where the loop never started and there is nothing to tell, as under the Tuner.
        """
        self.error = None  # Its traceback holds the user's tensors.
        discard = self._methods is None and (error is None or is_searching)
        return self.run.end(error, self._remove_patches, discard=discard)

    def _remove_patches(self) -> None:
        with self.guard:
            for part in (*reversed(self._patches), self._listener, self._methods):
                if part:
                    part.remove()
