"""The inside of Lightning's loggers, and of the writers and trackers behind them."""

import sys
from typing import Any

from lightning_gpustats._private_api.access import private

_TRACKER = "the tracker's run"


@private(costs=None, otherwise=None)
def tensorboard_file_writer(summary_writer: Any) -> Any:
    """Returns the writer that takes many values as one event."""
    return summary_writer._get_file_writer()


@private(costs=None, otherwise=False)
def has_open_bar() -> bool:
    """Tells whether tqdm shows one. rich makes room for other output by itself."""
    module = sys.modules.get("tqdm.std")
    return module is not None and len(module.tqdm._instances) > 0


@private(costs=None, otherwise=False)
def has_no_prefix(logger: Any) -> bool:
    return not logger._prefix


@private(costs=_TRACKER, otherwise=None)
def wandb_run_id(logger: Any) -> str | None:
    """Returns the run's id, or None while there is no run. The public `experiment` would start one."""
    return getattr(logger._experiment, "id", None)


@private(costs=None, otherwise=False)
def has_wandb_run_finished(run: Any) -> bool:
    """Tells whether the logger's run has ended. A hook of the user's may have called `wandb.finish`."""
    return bool(run._is_finished)


@private(costs=_TRACKER, otherwise=None)
def mlflow_run_id(logger: Any) -> str | None:
    """Returns the run's id, or None while there is no run. The public `run_id` would start one."""
    run_id: str | None = logger._run_id
    return run_id
