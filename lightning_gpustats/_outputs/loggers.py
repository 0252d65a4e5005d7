"""Lightning's and Fabric's loggers as outputs. They are known by name, so that none is imported."""

import locale
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning_gpustats._core.context import Context
from lightning_gpustats._core.output import Output, Point, is_short
from lightning_gpustats._outputs.tensorboard import Board
from lightning_gpustats._outputs.trackers import MlflowOutput, WandbOutput
from lightning_gpustats._records.labels import OWN_CALLS
from lightning_gpustats._records.report import Summary
from lightning_gpustats._util.clock import Deadline


def is_a(logger: object, *class_names: str) -> bool:
    return any(
        kind.__name__ in class_names and kind.__module__.startswith(("lightning", "pytorch_lightning"))
        for kind in type(logger).__mro__
    )


def log_dir(loggers: Sequence[Any]) -> str | None:
    """Returns the folder of the first logger that writes files."""
    return next(
        (str(logger.log_dir) for logger in loggers if is_a(logger, "TensorBoardLogger", "CSVLogger")), None
    )


def outputs_for(loggers: Sequence[Any], context: Context) -> list[Output]:
    outputs: list[Output] = [LoggerOutput(logger, context) for logger in loggers]
    for logger in loggers if context.options.report else ():
        if is_a(logger, "WandbLogger"):
            outputs.append(WandbOutput(logger, context))
        elif is_a(logger, "MLFlowLogger"):
            outputs.append(MlflowOutput(logger, context))
    return outputs


class LoggerOutput(Output):
    """One logger, or one function of the values and the step. CSVLogger loses rows on any other thread."""

    def __init__(self, logger: Any, context: Context) -> None:
        stage = context.job.stage
        self.name = f"writing to {type(logger).__name__}"
        self.logger = logger
        self.joining_step: int | None = None
        """The step for which the loop is about to call the logger itself. Our values then wait for `join`."""
        self._context = context
        self._prefix = "" if stage == "fit" else f"{stage}/"
        self._board = Board(logger, context) if is_a(logger, "TensorBoardLogger") else None
        # CSVLogger writes in the locale's encoding, and a key outside it would fail the user's own save.
        has_degrees = "°".encode(locale.getpreferredencoding(False), errors="ignore")
        self._drops_degrees = not has_degrees and is_a(logger, "CSVLogger")
        # W&B has one trainer/global_step for all stages, and their own steps would wind it back.
        self._own_axis = f"{stage}/gpustats_step" if self._prefix and is_a(logger, "WandbLogger") else None
        self._keys_on_axis: set[str] = set()
        self._can_join = not self._own_axis
        self._held: Point | None = None

    def write(self, point: Point) -> None:
        self._flush()
        values = {self._prefix + key: float(value) for key, value in point.values.items()}
        if self._drops_degrees:
            values = {key.replace("°", ""): value for key, value in values.items()}
        if self._board and self._board.write(values, point.step):
            return
        self._held = Point(point.step, values)
        if not (self._can_join and point.step == self.joining_step):
            self._flush()

    def _flush(self) -> None:
        """Logs in a call of our own.

        No save() follows, since the loop saves after its own calls and at the end.
        """
        held = self._held
        if held is None:
            return
        self._held = None
        tape = self._context.tape
        if tape.is_running:
            tape.enter(OWN_CALLS)
        try:
            self._call_logger(held.values, held.step)
        finally:
            tape.leave(OWN_CALLS)

    def _call_logger(self, values: dict[str, float], step: int) -> None:
        if self._own_axis:
            for key in values.keys() - self._keys_on_axis:
                self.logger.experiment.define_metric(key, step_metric=self._own_axis)
            self._keys_on_axis |= values.keys()
            self.logger.log_metrics({**values, self._own_axis: step})
        elif hasattr(self.logger, "log_metrics"):
            self.logger.log_metrics(values, step=step)
        else:
            self.logger(values, step)

    def join(self, log_metrics: Callable[..., object], metrics: Mapping[str, float], step: int) -> object:
        """Makes the loop's own call, with our values for that step added."""
        held = self._held
        if held and held.step == step:
            self._held = None
            self._can_join = False  # It stays so if the logger refuses.
            try:
                result = log_metrics(metrics={**held.values, **metrics}, step=step)
            except Exception as error:  # noqa: BLE001
                # Perhaps it refused our keys. If not, it fails again below, and that error is the user's.
                self._context.notices.failed(self.name, error)
            else:
                self._can_join = True
                return result
        return log_metrics(metrics=metrics, step=step)

    def finish(self, summary: Summary | None, deadline: Deadline) -> None:
        self._flush()
        if self._board:
            self._board.finish()
        if summary and not is_short(summary) and self._board and self._context.options.report:
            self._board.add_report(summary)
