"""Lightning's and Fabric's loggers as a sink. They are known by name, so that none is imported."""

import locale
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lightning_gpustats._base.clock import Deadline
from lightning_gpustats._lightning import tensorboard
from lightning_gpustats._lightning.trackers import MlflowSink, WandbSink
from lightning_gpustats._probes.probe import Context
from lightning_gpustats._records.job import Point
from lightning_gpustats._records.phases import OWN_CALLS
from lightning_gpustats._records.summary import Summary
from lightning_gpustats._run.sink import Sink
from lightning_gpustats._run.summarize import is_short


def is_a(logger: object, *names: str) -> bool:
    return any(
        kind.__name__ in names and kind.__module__.startswith(("lightning", "pytorch_lightning"))
        for kind in type(logger).__mro__
    )


def log_dir(loggers: Sequence[Any]) -> str | None:
    return next(
        (str(logger.log_dir) for logger in loggers if is_a(logger, "TensorBoardLogger", "CSVLogger")), None
    )


def sinks(loggers: Sequence[Any], context: Context) -> list[Sink]:
    kinds = {"WandbLogger": WandbSink, "MLFlowLogger": MlflowSink} if context.options.report else {}
    trackers = [kind(logger, context) for logger in loggers for n, kind in kinds.items() if is_a(logger, n)]
    return [*(LoggerSink(logger, context) for logger in loggers), *trackers]


class LoggerSink(Sink):
    """One logger, or one function of the values and the step. CSVLogger loses rows on any other thread."""

    def __init__(self, logger: Any, context: Context) -> None:
        self.name = f"writing to {type(logger).__name__}"
        self.is_joining: Callable[[int], bool] = lambda step: False
        """Whether the loop is about to call the logger for this step itself."""
        self.logger = logger
        self._context = context
        stage = context.job.stage
        self._prefix = "" if stage == "fit" else f"{stage}/"
        self._board = tensorboard.Board(logger, context) if is_a(logger, "TensorBoardLogger") else None
        # CSVLogger writes in the locale's encoding, and a key outside it would fail the user's own save.
        has_degrees = "°".encode(locale.getpreferredencoding(False), errors="ignore")
        self._drops_degrees = not has_degrees and is_a(logger, "CSVLogger")
        # W&B has one trainer/global_step for all stages, and their own steps would wind it back.
        self._own_axis = f"{stage}/gpustats_step" if self._prefix and is_a(logger, "WandbLogger") else None
        self._keys_on_axis: set[str] = set()
        self._can_join = not self._own_axis
        self._held: Point | None = None

    def write(self, point: Point) -> None:
        self.flush()
        step, values = point.step, {self._prefix + key: float(value) for key, value in point.values.items()}
        if self._drops_degrees:
            values = {key.replace("°", ""): value for key, value in values.items()}
        if self._board and self._board.write(values, step):
            return
        self._held = Point(step, values)
        if not (self._can_join and self.is_joining(step)):
            self.flush()

    def flush(self) -> None:
        """A call of our own. No save(): the loop makes that after each of its own, and at the end."""
        if self._held is None:
            return
        (step, values), self._held = self._held, None
        timer = self._context.timer
        if timer.is_running:
            timer.enter(OWN_CALLS)
        try:
            if self._own_axis:
                for key in values.keys() - self._keys_on_axis:
                    self.logger.experiment.define_metric(key, step_metric=self._own_axis)
                self._keys_on_axis |= values.keys()
                self.logger.log_metrics({**values, self._own_axis: step})
            elif hasattr(self.logger, "log_metrics"):
                self.logger.log_metrics(values, step=step)
            else:
                self.logger(values, step)
        finally:
            timer.leave(OWN_CALLS)

    def join(
        self, log_metrics: Callable[..., object], metrics: Mapping[str, float], step: int | None
    ) -> object:
        """Make the loop's own call, with our values for that step added."""
        call = partial(log_metrics, step=step)
        if self._held and self._held.step == step:
            ours, self._held, self._can_join = self._held.values, None, False
            try:
                result = call(metrics={**ours, **metrics})
            except Exception as error:  # noqa: BLE001
                # Perhaps for our keys. If not, it fails again below, and that error is the user's.
                self._context.notices.failed(self.name, error)
            else:
                self._can_join = True
                return result
        return call(metrics=metrics)

    def finish(self, summary: Summary | None, deadline: Deadline) -> None:
        self.flush()
        if summary and not is_short(summary) and self._board and self._context.options.report:
            self._board.add_report(summary)
