"""What TensorBoard gets beyond other loggers: one event for a point, a layout of charts, and the report."""

import sys
import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from types import FunctionType
from typing import Any

from lightning_gpustats._core.context import Context
from lightning_gpustats._outputs import board_charts, board_files, text
from lightning_gpustats._outputs.board_charts import Layout
from lightning_gpustats._outputs.locations import is_remote
from lightning_gpustats._private_api import loggers
from lightning_gpustats._records.report import Summary
from lightning_gpustats._util.background import BackgroundLoop
from lightning_gpustats._util.notices import Notices
from lightning_gpustats._util.patch import MethodWrapper

_layouts: weakref.WeakKeyDictionary[Any, Layout] = weakref.WeakKeyDictionary()
"""By logger. TensorBoard shows only a folder's last layout, so a test's must hold the fit's too."""


class Charts:
    """Keeps our charts, and the user's own, in the layout of one run's folder."""

    def __init__(self, stage: str = "fit", layout: Layout | None = None) -> None:
        """Prepares a stage's charts.

        `layout` is ours from earlier stages, and gains this stage's categories.
        """
        self._stage = stage
        self._layout = {} if layout is None else layout
        self._keys: set[str] = set()
        self._own: Layout = {}

    def add_keys(self, writer: Any, keys: Iterable[str]) -> None:
        """Writes the layout where these keys, which have no stage's prefix, need a new chart."""
        known = len(self._keys)
        self._keys.update(keys)
        if len(self._keys) == known:
            return
        own = board_charts.layout_for(self._keys, self._stage)
        if own != self._own:
            self._own = own
            self._layout.update(own)
            if is_remote(board_files.folder_of(writer)):  # Training must not wait for a store.
                guard = Notices().guard("writing TensorBoard's layout")
                BackgroundLoop("layout", partial(self._write, writer), guard=guard).start()
            else:
                self._write(writer)

    def restore(self, writer: Any) -> None:
        """Brings our charts back, where the user has written a layout after them. Only on a disk."""
        if not is_remote(board_files.folder_of(writer)):
            self._write(writer)

    def _write(self, writer: Any) -> None:
        """Adds our charts to the folder's layout. One that cannot be read may be the user's, so it stays."""
        shown = board_files.last_layout(writer) if self._own else None
        if shown is None:
            return
        wanted = board_charts.merged(board_charts.users_part(shown), self._layout)
        if wanted != shown:
            writer.add_custom_scalars(wanted)


class Board:
    def __init__(self, logger: Any, context: Context) -> None:
        stage = context.job.stage
        self._logger = logger
        self._tape = context.tape
        self._prefix = "" if stage == "fit" else f"{stage}/"
        self._keys: set[str] = set()
        self._charts = Charts(stage, _layouts.setdefault(logger, {}))

    def write(self, values: dict[str, float], step: int) -> bool:
        """Writes the values as one event. Where it returns False, call the logger instead."""
        if not self._keys.issuperset(values):
            self._keys.update(values)
            self._charts.add_keys(self._logger.experiment, [key.removeprefix(self._prefix) for key in values])
        return self._is_stock() and write_as_one_event(self._logger.experiment, values, step)

    def _is_stock(self) -> bool:
        """Tells whether no subclass, patch or prefix of the logger's could tell the difference."""
        method = self._logger.log_metrics
        while isinstance(method, MethodWrapper):
            method = method.original
        home = getattr(getattr(method, "__func__", None), "__module__", "")
        return home.endswith("fabric.loggers.tensorboard") and loggers.has_no_prefix(self._logger)

    def finish(self) -> None:
        if self._keys:
            self._charts.restore(self._logger.experiment)

    def add_report(self, summary: Summary) -> None:
        self._logger.experiment.add_text(f"{self._prefix}gpustats", as_block(summary), self._tape.step or 0)


def as_block(summary: Summary) -> str:
    """Returns the report indented, so that nothing in a name can end it and become Markdown."""
    return "\n".join(f"    {line}" for line in text.render(summary).splitlines())


def write_as_one_event(summary_writer: Any, values: Mapping[str, float], step: int) -> bool:
    """Writes one event, which costs far less than one for each value.

    False where the writer is not torch's.
    """
    writer = (
        loggers.tensorboard_file_writer(summary_writer) if _is_torchs(summary_writer, "add_scalar") else None
    )
    if not _is_torchs(writer, "add_summary"):
        return False
    event = sys.modules["tensorboard.compat.proto.event_pb2"].Event()
    add = event.summary.value.add
    for key, value in values.items():
        add(tag=key, simple_value=value)
    writer.add_event(event, step)  # type: ignore[union-attr]
    return True


def _is_torchs(owner: object, name: str) -> bool:
    """Tells whether a method is torch's own.

    Comet and its kin see TensorBoard's values by patching these methods.
    """
    method = getattr(type(owner), name, None)
    if type(method) is not FunctionType or name in vars(owner):
        return False
    return bool(method.__globals__["__name__"] == "torch.utils.tensorboard.writer")
