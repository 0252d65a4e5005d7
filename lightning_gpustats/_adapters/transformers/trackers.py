"""The callbacks that `report_to` adds, as loggers."""

import copy
from collections.abc import Mapping
from typing import Any

from lightning_gpustats._outputs.tensorboard import Charts, write_as_one_event

_HOME = "transformers.integrations"
_COUNTING_CALLS = ("DVCLiveCallback",)
"""Each call is their next step, so one of our own would move the user's charts."""


def trackers_of(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callback_handler.callbacks if _is_tracker(callback)]


def _is_tracker(callback: object) -> bool:
    homes = [kind.__module__ for kind in type(callback).__mro__ if "on_log" in vars(kind)]
    return any(home.startswith(_HOME) for home in homes)


class TrackerLogger:
    """A tracker as a logger, for values that do not join the Trainer's own call, such as a late reading."""

    def __init__(self, trainer: Any, callback: Any) -> None:
        self.callback = callback
        self.is_open = False
        """Only between the start and the end of training. At any other time, some would begin a new run."""
        kind = type(callback)
        self.is_stock_board = kind.__name__ == "TensorBoardCallback" and kind.__module__.startswith(_HOME)
        """Its writer takes our values at less cost than its own call would."""
        self._counts_calls = any(base.__name__ in _COUNTING_CALLS for base in kind.__mro__)
        self._trainer = trainer
        self._charts = Charts()

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        if not self.is_open or self._counts_calls:
            return
        if self.is_stock_board:
            with_its_prefix = {f"train/{key}": value for key, value in metrics.items()}
            if write_as_one_event(self.callback.tb_writer, with_its_prefix, step):
                self._charts.add_keys(self.callback.tb_writer, metrics)
                return
        trainer = self._trainer
        state = copy.copy(trainer.state)
        state.global_step = step
        self.callback.on_log(
            trainer.args, state, copy.copy(trainer.control), model=trainer.model, logs=dict(metrics)
        )
