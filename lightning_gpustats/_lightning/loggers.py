"""Lightning's file loggers, of either namespace."""

import functools
from typing import Any

from lightning.fabric.loggers.csv_logs import CSVLogger
from lightning.fabric.loggers.tensorboard import TensorBoardLogger
from lightning_fabric.loggers import csv_logs, tensorboard

from lightning_gpustats._base.patch import Around

TENSORBOARD_LOGGERS = (TensorBoardLogger, tensorboard.TensorBoardLogger)
CSV_LOGGERS = (CSVLogger, csv_logs.CSVLogger)
_STOCK_METHODS = tuple(logger.log_metrics for logger in TENSORBOARD_LOGGERS)


def log_metrics(logger: Any, values: dict[str, float], x: int) -> None:
    """As ``logger.log_metrics``, but TensorBoard gets one event for all the values, not a costly one each."""
    writer = _stock_file_writer(logger)
    if writer is None:
        logger.log_metrics(values, step=x)
        return
    event = _event_class()()
    add = event.summary.value.add
    for key, value in values.items():
        add(tag=key, simple_value=value)
    writer.add_event(event, x)


def _stock_file_writer(logger: Any) -> Any:
    """torch's writer of TensorBoard's file, where no subclass, patch or prefix could tell the difference."""
    method = logger.log_metrics
    if isinstance(method, Around):
        method = method.original
    if getattr(method, "__func__", None) not in _STOCK_METHODS or getattr(logger, "_prefix", True):
        return None
    experiment = logger.experiment
    is_torchs = type(experiment).__module__ == "torch.utils.tensorboard.writer"
    return experiment._get_file_writer() if is_torchs and hasattr(experiment, "_get_file_writer") else None


@functools.cache
def _event_class() -> Any:
    from tensorboard.compat.proto.event_pb2 import Event  # TensorBoard is optional.

    return Event
