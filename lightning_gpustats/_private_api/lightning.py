"""The inside of Lightning's Trainer, in either namespace. Its loops are private as a whole."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import CodeType
from typing import Any, NamedTuple

from lightning_gpustats._private_api.access import Site, private, site
from lightning_gpustats._util import safe_inspect

Trainer = Any

_RESTARTS = "the loaders' restarts"


def _loop_of(trainer: Trainer, stage: str) -> Any:
    return getattr(trainer, f"{stage}_loop")


@private(costs="the loggers' own count of steps", otherwise=None)
def logged_step_reader(trainer: Trainer) -> Callable[[], int]:
    """Returns a built-in that tells where `self.log` puts the step under way.

    The public `global_step` counts every optimizer's steps.
    """
    read = partial(attrgetter("fit_loop.epoch_loop._batches_that_stepped"), trainer)
    read()
    return read


@private(costs=None, otherwise=None)
def is_accumulating(trainer: Trainer) -> bool:
    """Tells whether the batch under way leaves its gradients for a later one's step."""
    return bool(trainer.fit_loop._should_accumulate())


@private(costs="samples, tokens and FLOPs", otherwise=-1)
def batches_taken_by_steps(trainer: Trainer, stage: str) -> int | None:
    """Returns how many this epoch's steps have fetched themselves.

    None unless they take `dataloader_iter`.
    """
    fetcher = _loop_of(trainer, stage)._data_fetcher
    return int(fetcher.fetched) if type(fetcher).__name__ == "_DataLoaderIterDataFetcher" else None


@private(costs="the last step in a checkpoint's totals", otherwise=False)
def is_in_last_hooks_of_batch(trainer: Trainer) -> bool:
    batches = trainer.fit_loop.epoch_loop.batch_progress.current
    return bool(batches.started == batches.processed > batches.completed)


@private(costs="progress inside a long validation", otherwise=None)
def batches_begun(trainer: Trainer) -> tuple[int, int]:
    """Counts the batches begun, in training and in validation. Safe on any thread."""
    epoch_loop = trainer.fit_loop.epoch_loop
    return epoch_loop.batch_progress.total.ready, epoch_loop.val_loop.batch_progress.total.ready


@private(costs="the time left", otherwise=None)
def batch_index(trainer: Trainer) -> int:
    """Returns the index of the training batch under way, in its epoch."""
    return int(trainer.fit_loop.epoch_loop.batch_idx)


@private(costs="the time left", otherwise=None)
def epoch_length(trainer: Trainer, stage: str) -> int | None:
    """Returns an epoch's length in batches, where it is known. Safe on any thread."""
    batches = _loop_of(trainer, stage).max_batches
    total = sum(batches) if isinstance(batches, list) else batches
    return total if isinstance(total, int) else None


@private(costs="the loaders' settings", otherwise=())
def loaders_in_use(trainer: Trainer, stage: str) -> list[object]:
    """Returns the loaders as a flat list.

    The public properties give the user's own collection, for a stage that may be idle.
    """
    active = trainer._active_loop
    combined = None if active is None else active._combined_loader
    if combined is None:
        combined = _loop_of(trainer, stage)._combined_loader
    return [] if combined is None else list(combined.flattened)


@private(costs="where the user's own stack begins", otherwise=None)
def code_of_run(trainer: Trainer) -> CodeType:
    """Returns the code of the method that holds a whole fit, validate, test or predict."""
    definitions = [vars(kind)["_run"] for kind in type(trainer).__mro__ if "_run" in vars(kind)]
    code: CodeType = (definitions or [trainer._run])[-1].__code__
    return code


def returns_to_parent(trainer: Trainer) -> bool:
    """Tells whether this is a worker of ddp_spawn or ddp_fork. Only their launchers have a start method."""
    return hasattr(trainer.strategy.launcher, "_start_method")


class HiddenSettings(NamedTuple):
    compiled: bool | None = None
    detect_anomaly: bool | None = None
    checkpoint_every_n_train_steps: int | None = None
    checkpoint_every_n_epochs: int | None = None
    ddp_comm_hook: str | None = None


@private(costs="some of the Trainer's settings", otherwise=HiddenSettings())
def hidden_settings(trainer: Trainer) -> HiddenSettings:
    """Returns the arguments of the user's that Lightning keeps under private names."""
    saver = trainer.checkpoint_callback
    comm_hook = getattr(trainer.strategy, "_ddp_comm_hook", None)
    return HiddenSettings(
        compiled=trainer.lightning_module._compiler_ctx is not None,
        detect_anomaly=trainer._detect_anomaly,
        checkpoint_every_n_train_steps=getattr(saver, "_every_n_train_steps", 0) or None,
        checkpoint_every_n_epochs=getattr(saver, "_every_n_epochs", 0) or None,
        ddp_comm_hook=getattr(comm_hook, "__name__", None),
    )


def hyperparameters_of(owner: object) -> object:
    """Returns what `save_hyperparameters` has stored, or None.

    The public `hparams` would set an attribute.
    """
    return safe_inspect.stored(owner, "_hparams")


def omegaconf_content(node: object) -> object:
    """Returns a DictConfig's entries or a leaf's value, as stored.

    The public ways resolve them, which runs code.
    """
    own = safe_inspect.attributes(node)
    return own.get("_content", own.get("_val"))


def is_no_closure(closure: object) -> bool:
    """Tells whether this is what Lightning passes where the user gave `optimizer.step` none."""
    return bool(safe_inspect.stored(closure, "__name__") == "do_nothing_closure")


# Methods that hold time which no hook and no profiler action brackets.


@private(costs="the start of validation's loaders", otherwise=None)
def validation_site(trainer: Trainer) -> Site:
    return site(trainer.fit_loop.epoch_loop.val_loop, "run")


@private(costs=_RESTARTS, otherwise=None)
def reloading_site(trainer: Trainer) -> Site:
    """Makes the training loaders anew, where the Trainer is told to."""
    return site(trainer.fit_loop, "setup_data")


@private(costs=_RESTARTS, otherwise=())
def restarting_sites(trainer: Trainer) -> list[Site]:
    """Returns the methods that start the loaders' workers, for training and for validation."""
    epoch_loop = trainer.fit_loop.epoch_loop
    return [site(epoch_loop, "on_run_start"), site(epoch_loop.val_loop, "reset")]


@private(costs=None, otherwise=None)
def rank_wait_site(trainer: Trainer) -> Site:
    """Returns the broadcast before each step. Older Lightnings have none."""
    return site(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")


@private(costs="the wait in self.log(sync_dist=True)", otherwise=None)
def logged_values_site(trainer: Trainer) -> Site:
    """Takes each value that a training batch logs, by its key. torch.compile never looks inside."""
    return site(trainer.fit_loop.epoch_loop._results, "update_metrics")


@private(costs="the wait in self.log(sync_dist=True)", otherwise=False)
def is_reduced_at_once(results: Any, key: str) -> bool:
    """Tells whether the ranks meet to reduce the value under this key, each time that it is logged."""
    logged = results[key]
    sync = logged.meta.sync
    return bool(logged.is_tensor and logged.meta.on_step and sync.should and not sync.rank_zero_only)


@private(costs="a spawned worker's report after an error", otherwise=None)
def stage_site(trainer: Trainer) -> Site:
    """Returns the method that holds a stage. A spawned DDP worker's error is seen only as it leaves that."""
    return site(trainer, "_run_stage")
