"""Questions to a Trainer of either namespace, and to torch."""

import sys
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning_fabric.utilities import exceptions as standalone_exceptions

Trainer = Any
"""Of lightning.pytorch or of pytorch_lightning, which share no base class."""


class Misconfiguration(MisconfigurationException, standalone_exceptions.MisconfigurationException):
    """Lightning's MisconfigurationException, from whichever namespace the user catches it."""


def is_callback(callback: object, *class_names: str) -> bool:
    namespaces = (lightning.pytorch.callbacks, pytorch_lightning.callbacks)
    return any(isinstance(callback, getattr(space, name)) for space in namespaces for name in class_names)


def x_if_step_ends(trainer: Trainer) -> int | None:
    """In on_train_batch_end: where ``self.log`` puts this batch's values. None while gradients accumulate."""
    loop = trainer.fit_loop
    if trainer.accumulate_grad_batches != 1 and loop._should_accumulate():
        return None
    x: int = loop.epoch_loop._batches_that_stepped
    return x


def is_after_training_step(trainer: Trainer) -> bool:
    """Whether a batch has been trained on, and its on_train_batch_end hooks are not yet all done."""
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    return bool(progress.started == progress.processed > progress.completed)


def loaders(trainer: Trainer) -> list[Any]:
    combined = getattr(trainer._active_loop, "_combined_loader", None)
    if combined is None and trainer.state.fn == "fit":
        combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def step_fetches_itself(trainer: Trainer) -> bool:
    """Whether the step takes ``dataloader_iter``."""
    return type(getattr(trainer._active_loop, "_data_fetcher", None)).__name__ == "_DataLoaderIterDataFetcher"


def batches_fetched(trainer: Trainer) -> int:
    """So far in this epoch."""
    return int(trainer._active_loop._data_fetcher.fetched)


def returns_to_parent(trainer: Trainer) -> bool:
    """Whether this is a worker of ddp_spawn or ddp_fork."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def private_settings(trainer: Trainer) -> dict[str, Any]:
    callback = trainer.checkpoint_callback
    every_n_steps = getattr(callback, "_every_n_train_steps", 0)
    return {
        "compiled": getattr(trainer.lightning_module, "_compiler_ctx", None) is not None,
        "detect_anomaly": getattr(trainer, "_detect_anomaly", None),
        "checkpoint_every_n_train_steps": every_n_steps or None,
        "checkpoint_every_n_epochs": getattr(callback, "_every_n_epochs", 0) or None,
    }


def compiled_graphs() -> int:
    """A count that grows whenever torch.compile builds a graph."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    stats = getattr(dynamo, "counters", {}).get("stats")
    return int(stats.get("unique_graphs", 0)) if stats else 0


def process_group_store() -> Any:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    return torch.distributed.distributed_c10d._get_default_store()
