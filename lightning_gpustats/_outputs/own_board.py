"""TensorBoard's charts for `run --log-dir`, through a writer of our own."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from lightning_gpustats._core.context import Context
from lightning_gpustats._core.output import Judged, Output, Point, is_short
from lightning_gpustats._outputs import tensorboard
from lightning_gpustats._records.labels import MEASURING
from lightning_gpustats._records.report import Summary
from lightning_gpustats._util.clock import Deadline


def is_installed() -> bool:
    return find_spec("tensorboard") is not None


class OwnBoard(Output):
    """The output that writes TensorBoard's files. It writes no file before the run's first step."""

    name = "writing to TensorBoard"

    def __init__(self, context: Context, folder: str) -> None:
        stage = context.job.stage
        self._context = context
        self._folder = folder
        self._prefix = "" if stage == "fit" else f"{stage}/"
        self._charts = tensorboard.Charts(stage)
        self._writer: Any = None

    def start(self, judge_so_far: Callable[[], Judged]) -> None:
        # A fit's only point may come as Python exits, when no thread starts.
        if self._context.job.stage == "fit":
            self._context.schedule.add(0, self._context.notices.guard(self.name), lambda step: self._open())

    def _open(self) -> None:
        if self._writer is None:
            with self._context.tape.under(MEASURING):  # The import takes a while.
                self._writer = import_module("torch.utils.tensorboard").SummaryWriter(self._folder)

    def write(self, point: Point) -> None:
        self._open()
        self._charts.add_keys(self._writer, point.values)
        values = {self._prefix + key: float(value) for key, value in point.values.items()}
        if not tensorboard.write_as_one_event(self._writer, values, point.step):
            for key, value in values.items():
                self._writer.add_scalar(key, value, point.step)

    def finish(self, summary: Summary | None, deadline: Deadline) -> None:
        if self._writer is None:
            return
        if summary and not is_short(summary) and self._context.options.report:
            self._writer.add_text(f"{self._prefix}gpustats", tensorboard.as_block(summary), summary.step or 0)
        self._writer.close()
