"""One fit, validate, test or predict of a Trainer, with the run that watches it."""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import FrameType
from typing import Any

from lightning_gpustats._base.patch import After, MethodWrapper, around
from lightning_gpustats._lightning import loggers
from lightning_gpustats._lightning import trainer as lightning
from lightning_gpustats._lightning.hooks import PhaseHooks
from lightning_gpustats._lightning.loggers import LoggerSink
from lightning_gpustats._options import Options
from lightning_gpustats._probes.probe import Context
from lightning_gpustats._records.job import ShortReports, Work
from lightning_gpustats._records.phases import VALIDATION
from lightning_gpustats._records.summary import Summary
from lightning_gpustats._run.sink import Sink
from lightning_gpustats._run.start import start_run


class Session:
    def __init__(
        self,
        trainer: lightning.Trainer,
        stage: str,
        options: Options,
        every: int,
        short_reports: ShortReports,
        close: After,
    ) -> None:
        """Raises Refusal. `close` asks the owner to close the session."""
        self.trainer = trainer
        self.loop = lightning.TrainerLoop(trainer, stage)
        self.error: BaseException | None = None
        self._close = close
        self._thread = threading.get_ident()
        self._sinks: list[LoggerSink] = []
        self._joined_step: int | None = None
        self._inner_runs = 0
        self._has_stepped = False
        self.run = start_run(lightning.job_info(self.loop, every, short_reports), options, self._make_sinks)
        self.guard = self.run.notices.guard("the monitor")
        self._hooks: PhaseHooks | None = None
        # The strategy hears of an error last, when a callback after ours may have saved a checkpoint.
        self._patches = [MethodWrapper(trainer.strategy, "on_exception", self._on_exception)]
        # These workers hear of none. Only there: it adds a frame to the user's traceback.
        if lightning.returns_to_parent(trainer):
            on_end = around(self.run.notices, lambda: None, lambda error: self.end(error) if error else None)
            self._patches.append(MethodWrapper(trainer, "_run_stage", on_end))

    def _make_sinks(self, context: Context) -> list[Sink]:
        sinks = loggers.sinks(self.trainer.loggers, context)
        self._sinks = [sink for sink in sinks if isinstance(sink, LoggerSink)]
        for sink in self._sinks:
            sink.is_joining = lambda step: step == self._joined_step
        return sinks

    def encloses(self, stack: Iterable[FrameType]) -> bool:
        """From another `setup`: whether that is called by our own loop, as by a callback with a Trainer."""
        starts = sum(
            frame.f_code.co_name == "_run" and "trainer.py" in frame.f_code.co_filename for frame in stack
        )
        return starts > 1 and threading.get_ident() == self._thread

    def enter_inner(self, trainer: lightning.Trainer) -> None:
        """An inner run is not watched. Another Trainer's time is that of the hook that started it."""
        if trainer is self.trainer:  # Our profiler hears its steps, which are none of the fit's.
            self._inner_runs += 1
            self.run.timer.enter(VALIDATION if self._hooks else None, "inner run")

    def is_about(self, trainer: lightning.Trainer) -> bool:
        self.run.timer.moves += 1
        return trainer is self.trainer and not self._inner_runs

    def begin_loop(self) -> None:
        if self._hooks:
            return
        self._hooks = PhaseHooks(self.trainer, self.run, self._chart_if_stopping)
        self.run.begin_loop(self.loop.next_step())
        self._hooks.install()
        self._patches += [
            MethodWrapper(sink.logger, "log_metrics", partial(self._join, sink)) for sink in self._sinks
        ]

    def end_batch(self, batch: object, loader: int | None) -> None:
        """A training batch has no `loader`."""
        loop, run = self.loop, self.run
        if self._hooks is None:  # The sanity check.
            return
        self._hooks.follow_profiler()
        if loader is not None and loop.stage == "fit":
            run.end_validation_batch()
            return
        self._has_stepped = not loop.is_accumulating()
        step = loop.next_step() if self._has_stepped else None
        loop.last_step = loop.last_step if step is None else step
        work = Work(run.measure(batch, loader), loop.took_one_batch())
        run.end_batch(work, step, stopping=loader is None and self.trainer.should_stop)

    def _chart_if_stopping(self) -> None:
        """Lightning logs the loss of the step that stops a run, and a callback after ours may be the one."""
        if self.trainer.should_stop and self._has_stepped and self.loop.last_step is not None:
            self.run.points.open(self.loop.last_step)

    def _join(
        self, sink: LoggerSink, log_metrics: Callable[..., object], *args: Any, **kwargs: Any
    ) -> object:
        """Lightning's own call of a logger carries our values too. It passes just these two keywords."""
        metrics, step = kwargs.get("metrics"), kwargs.get("step")
        if args or len(kwargs) != 2 or not isinstance(metrics, Mapping) or step is None:
            return log_metrics(*args, **kwargs)
        if step == self.run.points.open_step:
            self._joined_step = step
            with self.guard:
                self.run.points.publish()
            self._joined_step = None
        return sink.join(log_metrics, metrics, step)

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.run.pause()

    def _on_exception(self, tell_strategy: Callable[[BaseException], object], error: BaseException) -> None:
        self.end(error)
        tell_strategy(error)

    def end(self, error: BaseException | None) -> None:
        if self._inner_runs:
            self._inner_runs -= 1
            with self.guard:
                self.run.timer.leave("inner run")
        else:
            self._close(error)

    def close(self, error: BaseException | None, *, is_searching: bool) -> Summary | None:
        """None where the loop never started and there is nothing to tell, as under the Tuner."""
        self.error = None  # Its traceback holds the user's tensors.
        discard = self._hooks is None and (error is None or is_searching)
        try:
            return self._undo(error, discard)
        except BaseException as signalled:  # Ctrl-C or an alarm, which must not leave our threads running.
            self._undo(error or signalled, discard)
            raise
        finally:
            self.run.release()

    def _undo(self, error: BaseException | None, discard: bool) -> Summary | None:
        with self.guard:
            for patch in reversed(self._patches):
                patch.remove()
            if self._hooks:
                self._hooks.remove()
        return self.run.close(error, discard=discard)
