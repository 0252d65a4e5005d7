"""What TensorBoard gets beyond other loggers: one event for a point, a layout of charts, and the report."""

import re
import sys
import weakref
from types import FunctionType
from typing import Any

from lightning_gpustats._base.patch import MethodWrapper
from lightning_gpustats._probes.probe import Context
from lightning_gpustats._records.keys import METRICS
from lightning_gpustats._records.summary import Summary
from lightning_gpustats._views import text

Layout = dict[str, dict[str, list[Any]]]

# TensorBoard colours lines by run, so phases in one chart could not be told apart.
_CHARTS = {
    "Steps": {
        "Step (ms)": "time/step_ms",
        "Waiting for data (ms)": "time/data_ms",
        "Samples per second": "time/samples_per_s",
    },
    "GPUs": {
        metric.title: rf"(node\d+_)?(gpu\d+/{metric.key}|device_id: \d+/{re.escape(metric.legacy or '-')})"
        for metric in METRICS
    },
    "All GPUs": {metric.title: f"gpus/{metric.key}_(min|mean|max)" for metric in METRICS},
    "Other phases": {
        f"{phase.capitalize()} (ms)": f"time/{phase}_ms"
        for phase in ("transfer", "forward", "backward", "optimizer", "other")
    },
}
# TensorBoard shows only a folder's last layout, so a test's must hold the fit's too.
_layouts: weakref.WeakKeyDictionary[Any, Layout] = weakref.WeakKeyDictionary()


class Board:
    def __init__(self, logger: Any, context: Context) -> None:
        self._logger = logger
        self._timer = context.timer
        self._stage = "" if context.job.stage == "fit" else context.job.stage
        self._prefix = self._stage and f"{self._stage}/"
        self._keys: set[str] = set()

    def write(self, values: dict[str, float], step: int) -> bool:
        """One event for all the values, not a costly one each. False: call the logger instead."""
        if not self._keys.issuperset(values):
            self._keys.update(values)
            self._add_layout()
        if (writer := self._stock_file_writer()) is None:
            return False
        event = sys.modules["tensorboard.compat.proto.event_pb2"].Event()
        add = event.summary.value.add
        for key, value in values.items():
            add(tag=key, simple_value=value)
        writer.add_event(event, step)
        return True

    def _stock_file_writer(self) -> Any:
        """torch's writer of the file, where no subclass, patch or prefix could tell the difference."""
        method, experiment = self._logger.log_metrics, self._logger.experiment
        method = getattr(method.original if isinstance(method, MethodWrapper) else method, "__func__", None)
        is_stock = getattr(method, "__module__", "").endswith("fabric.loggers.tensorboard")
        if not is_stock or getattr(self._logger, "_prefix", True) or not _is_torchs(experiment, "add_scalar"):
            return None
        writer = experiment._get_file_writer()
        return writer if _is_torchs(writer, "add_summary") else None

    def _add_layout(self) -> None:
        """Custom Scalars: one chart for each quantity that has come, with a line for each GPU."""
        layout = _layouts.setdefault(self._logger, {})
        for title, charts in _CHARTS.items():
            # A logger's own prefix is joined to each key with a dash.
            tags = {name: f"(.*-)?{self._prefix}({pattern})$" for name, pattern in charts.items()}
            found = {
                n: ["Multiline", [tag]]
                for n, tag in tags.items()
                if any(re.match(tag, k) for k in self._keys)
            }
            if found:
                layout[f"{title} ({self._stage})" if self._stage else title] = found
        self._logger.experiment.add_custom_scalars(layout)

    def add_report(self, summary: Summary) -> None:
        # An indented block: nothing in a name can end it and become Markdown.
        block = "\n".join(f"    {line}" for line in text.render(summary).splitlines())
        self._logger.experiment.add_text(f"{self._prefix}gpustats", block, self._timer.step or 0)


def _is_torchs(owner: object, name: str) -> bool:
    """Comet and its kin see TensorBoard's values by patching these methods."""
    method = getattr(type(owner), name, None)
    is_function = type(method) is FunctionType and name not in vars(owner)
    return is_function and method.__globals__["__name__"] == "torch.utils.tensorboard.writer"  # type: ignore[union-attr]
