"""Lightning's file loggers, of either namespace."""

from typing import Any

from lightning.fabric.loggers.csv_logs import CSVLogger
from lightning.fabric.loggers.tensorboard import TensorBoardLogger
from lightning_fabric.loggers import csv_logs, tensorboard

from lightning_gpustats._adapter.shadows import Around

TENSORBOARD_LOGGERS = (TensorBoardLogger, tensorboard.TensorBoardLogger)
CSV_LOGGERS = (CSVLogger, csv_logs.CSVLogger)
_STOCK_METHODS = tuple(logger.log_metrics for logger in TENSORBOARD_LOGGERS)


def log_metrics(logger: Any, values: dict[str, float], x: int) -> None:
    """As ``logger.log_metrics``, but TensorBoard gets one event for all the values, not a costly one each."""
    if not _is_stock_tensorboard(logger):
        logger.log_metrics(values, step=x)
        return
    from tensorboard.compat.proto.summary_pb2 import Summary

    summary = Summary()
    for key, value in values.items():
        summary.value.add(tag=key, simple_value=value)
    logger.experiment._get_file_writer().add_summary(summary, x)


def _is_stock_tensorboard(logger: Any) -> bool:
    """Whether no subclass, patch or prefix could tell the difference."""
    method = logger.log_metrics
    if isinstance(method, Around):
        method = method.original
    return (
        getattr(method, "__func__", None) in _STOCK_METHODS
        and not getattr(logger, "_prefix", True)
        and type(logger.experiment).__module__ == "torch.utils.tensorboard.writer"
        and hasattr(logger.experiment, "_get_file_writer")
    )
