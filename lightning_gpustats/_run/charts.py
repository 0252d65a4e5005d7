"""Writes to the Trainer's loggers. For rank zero's training thread alone: CSVLogger loses rows otherwise."""

import locale
import math
import re
import weakref
from typing import Any

from lightning_gpustats._base import clock as _time
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._lightning.loggers import CSV_LOGGERS, TENSORBOARD_LOGGERS, log_metrics
from lightning_gpustats._options import Options
from lightning_gpustats._records.keys import METRICS

Layout = dict[str, dict[str, list[Any]]]

# Where points come faster than this, each waits for the next. It then goes out just before Lightning's own
# write, and the logger's thread is woken once for both.
RAPID_S = 0.25

_STEP_CHARTS = {
    "Step (ms)": "time/step_ms",
    "Waiting for data (ms)": "time/data_ms",
    "Samples per second": "time/samples_per_s",
}
_PHASE_CHARTS = {
    f"{phase.capitalize()} (ms)": f"time/{phase}_ms"
    for phase in ("transfer", "forward", "backward", "optimizer", "other")
}

# TensorBoard shows only a folder's last layout, so a test's must hold the fit's too.
_layouts: weakref.WeakKeyDictionary[Any, Layout] = weakref.WeakKeyDictionary()


class Charts:
    def __init__(self, loggers: list[Any], stage: str, notices: Notices) -> None:
        self._loggers = loggers
        self._tensorboards = [logger for logger in loggers if isinstance(logger, TENSORBOARD_LOGGERS)]
        self._stage = stage
        self._prefix = "" if stage == "fit" else f"{stage}/"
        self._notices = notices
        self._x: int | None = None
        self._held: dict[str, float] = {}
        self._parts_to_come = 0
        self._opened_at, self._is_rapid = -math.inf, False
        # CSVLogger writes in the locale's encoding, and a key outside it would fail the user's own save.
        self._csv_lacks_degrees = not "°".encode(locale.getpreferredencoding(False), errors="ignore")

    def open(self, x: int, values: dict[str, float], parts_to_come: int) -> None:
        """Begin a point. Its parts go out in one write if they come before the next point, else singly."""
        self.flush()
        last_opened_at, self._opened_at = self._opened_at, _time.now()
        self._is_rapid = self._opened_at - last_opened_at < RAPID_S
        self._x, self._held, self._parts_to_come = x, values, parts_to_come

    def add(self, x: int, values: dict[str, float]) -> None:
        if x != self._x:
            self._write(x, values)
            return
        self._held.update(values)
        self._parts_to_come -= 1
        if not (self._parts_to_come or self._is_rapid):
            self.flush()

    def flush(self) -> None:
        if self._x is not None:
            x, self._x = self._x, None
            self._write(x, self._held)

    def _write(self, x: int, values: dict[str, float]) -> None:
        # No save(): Lightning calls it after each of its own writes, and at the end.
        for logger in self._loggers if values else ():
            keyed = {self._prefix + key: float(value) for key, value in values.items()}
            if self._csv_lacks_degrees and isinstance(logger, CSV_LOGGERS):
                keyed = {key.replace("°", ""): value for key, value in keyed.items()}
            with self._notices.guard(f"writing to {type(logger).__name__}"):
                log_metrics(logger, keyed, x)

    def add_text(self, text: str, x: int) -> None:
        # An indented block: nothing in a name can end it and become Markdown.
        block = "\n".join(f"    {line}" for line in text.splitlines())
        for logger in self._tensorboards:
            with self._notices.guard(f"writing to {type(logger).__name__}"):
                logger.experiment.add_text(f"{self._prefix}gpustats", block, x)

    def add_layout(self, options: Options, gpu_keys: set[str], *, spreads: bool) -> None:
        """TensorBoard's Custom Scalars: one chart for each quantity, with a line for each GPU."""
        gpus = {}
        for metric in (metric for metric in METRICS if metric.key in gpu_keys):
            own = rf"gpu\d+/{metric.key}"
            if options.legacy_names and metric.legacy:
                own = rf"device_id: \d+/{re.escape(metric.legacy)}"
            spread = rf"|gpus/{metric.key}_(min|mean|max)" if spreads else ""
            gpus[metric.title] = rf"(node\d+_)?{own}{spread}"
        # TensorBoard colours lines by run, so phases in one chart could not be told apart.
        steps, phases = (_STEP_CHARTS, _PHASE_CHARTS) if "step_breakdown" in options.groups else ({}, {})
        suffix = f" ({self._stage})" if self._prefix else ""
        for logger in self._tensorboards:
            layout = _layouts.setdefault(logger, {})
            for title, charts in (("Steps", steps), ("GPUs", gpus), ("Other phases", phases)):
                if charts:  # A logger's own prefix is joined to each key with a dash.
                    layout[title + suffix] = {
                        name: ["Multiline", [f"(.*-)?{self._prefix}({tags})$"]]
                        for name, tags in charts.items()
                    }
            with self._notices.guard(f"writing to {type(logger).__name__}"):
                logger.experiment.add_custom_scalars(layout)
