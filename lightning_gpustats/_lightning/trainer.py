"""From a Trainer of either namespace to what the core asks of a job."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from lightning_gpustats._lightning import loggers
from lightning_gpustats._lightning.namespaces import is_callback
from lightning_gpustats._probes.loader_info import describe_loader
from lightning_gpustats._ranks.group import default_store
from lightning_gpustats._records.job import JobInfo, LoaderInfo, Loop, Plan, ShortReports

Trainer = Any
"""Of lightning.pytorch or of pytorch_lightning, which share no base class."""

_SETTINGS = (
    "precision",
    "max_epochs",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "log_every_n_steps",
    "val_check_interval",
    "check_val_every_n_epoch",
    "limit_val_batches",
    "num_sanity_val_steps",
    "reload_dataloaders_every_n_epochs",
)


def job_info(loop: "TrainerLoop", log_every_n_steps: int, short_reports: ShortReports) -> JobInfo:
    trainer = loop.trainer
    return JobInfo(
        device=trainer.strategy.root_device,
        stage=loop.stage,
        log_every_n_steps=log_every_n_steps,
        has_loggers=bool(trainer.loggers),
        log_dir=loggers.log_dir(trainer.loggers)
        if trainer.is_global_zero
        else None,  # trainer's is a broadcast.
        root_dir=trainer.default_root_dir,
        rank=trainer.global_rank,
        local_rank=trainer.local_rank,
        node=trainer.node_rank,
        world_size=trainer.world_size,
        nodes=trainer.num_nodes,
        store=default_store(),
        entry=run_code(trainer),
        loop=loop,
        short_reports=short_reports,
    )


def run_code(trainer: Trainer) -> Any:
    """The code of the method that holds a whole fit, validate, test or predict."""
    owner = next(kind for kind in reversed(type(trainer).__mro__) if "_run" in vars(kind))
    return getattr(vars(owner)["_run"], "__code__", None)


def returns_to_parent(trainer: Trainer) -> bool:
    """Whether this is a worker of ddp_spawn or ddp_fork."""
    return hasattr(trainer.strategy.launcher, "_start_method")


class TrainerLoop(Loop):
    def __init__(self, trainer: Trainer, stage: str) -> None:
        self.trainer, self.stage = trainer, stage
        self.last_step: int | None = None
        self._own = getattr(trainer, f"{stage}_loop")
        self._fetched = 0

    def next_step(self) -> int:
        """Where ``self.log`` puts the values of the step under way."""
        if self.stage == "fit":
            return int(self._own.epoch_loop._batches_that_stepped)
        return 0 if self.last_step is None else self.last_step + 1

    def is_accumulating(self) -> bool:
        return (
            self.stage == "fit"
            and self.trainer.accumulate_grad_batches != 1
            and self._own._should_accumulate()
        )

    def took_one_batch(self) -> bool:
        """Ask once, as a batch ends. A step that takes dataloader_iter shows only the last of its batches."""
        fetcher = self._own._data_fetcher
        if type(fetcher).__name__ != "_DataLoaderIterDataFetcher":
            return True
        before, self._fetched = self._fetched, fetcher.fetched
        return self._fetched in (1, before + 1)

    def steps_ahead(self) -> int:
        """A callback ahead of ours may save, or stop the run, after a step that we have not heard of."""
        if self.stage != "fit":
            return 0
        batches = self._own.epoch_loop.batch_progress.current
        is_in_last_hooks = batches.started == batches.processed > batches.completed
        return int(is_in_last_hooks and not self.is_accumulating() and self.next_step() != self.last_step)

    def loaders(self) -> list[LoaderInfo]:
        combined = getattr(self.trainer._active_loop, "_combined_loader", None)
        combined = self._own._combined_loader if combined is None else combined
        return [] if combined is None else list(map(describe_loader, combined.flattened))

    def objects(self) -> Mapping[str, object]:
        trainer = self.trainer
        found = {"module": trainer.lightning_module, "datamodule": getattr(trainer, "datamodule", None)}
        found |= {type(callback).__name__: callback for callback in trainer.callbacks}
        found |= {f"optimizer{n if n > 1 else ''}": each for n, each in enumerate(trainer.optimizers, 1)}
        return {name: owner for name, owner in found.items() if owner is not None}

    def progress(self) -> object:
        epochs = self.trainer.fit_loop.epoch_loop
        return epochs.batch_progress.total.ready, epochs.val_loop.batch_progress.total.ready

    def batches(self) -> int | None:
        batches = self._own.max_batches
        total = sum(batches) if isinstance(batches, list) else batches
        return total if isinstance(total, int) else None

    def plan(self, steps_done: int) -> Plan:
        trainer, batches = self.trainer, self.batches()
        if self.stage != "fit":
            return Plan(batches)
        if any(is_callback(callback, "EarlyStopping") for callback in trainer.callbacks):
            return Plan()
        ends, accumulate = [], trainer.accumulate_grad_batches
        if trainer.max_steps > 0 and trainer.global_step:  # It counts the steps of every optimizer.
            ends.append(math.ceil(trainer.max_steps * steps_done / trainer.global_step))
        if batches and (trainer.max_epochs or -1) > 0:
            in_this_epoch = math.ceil((batches - self._own.epoch_loop.batch_idx - 1) / accumulate)
            later_epochs = trainer.max_epochs - trainer.current_epoch - 1
            ends.append(steps_done + in_this_epoch + later_epochs * math.ceil(batches / accumulate))
        timers = (c.time_remaining() for c in trainer.callbacks if is_callback(c, "Timer"))
        steps, seconds = min(ends, default=None), min((s for s in timers if s is not None), default=None)
        first_validation = (trainer.val_check_batch or 0) * (trainer.check_val_every_n_epoch or 1)
        return Plan(
            steps, seconds, trainer.enable_validation and first_validation <= (steps or 0) * accumulate
        )

    def ranks_per_batch(self) -> int:
        sampling = getattr(self.trainer.strategy, "distributed_sampler_kwargs", None) or {}
        return max(1, int(self.trainer.world_size // sampling.get("num_replicas", self.trainer.world_size)))

    def settings(self) -> Mapping[str, object]:
        trainer, saver = self.trainer, self.trainer.checkpoint_callback
        writer = trainer.strategy.checkpoint_io
        return {
            "devices": ",".join(map(str, trainer.device_ids)),
            "strategy": type(trainer.strategy).__name__,
            **{name: getattr(trainer, name, None) for name in _SETTINGS},
            "compiled": getattr(trainer.lightning_module, "_compiler_ctx", None) is not None,
            "detect_anomaly": getattr(trainer, "_detect_anomaly", None),
            "checkpoint_every_n_train_steps": getattr(saver, "_every_n_train_steps", 0) or None,
            "checkpoint_every_n_epochs": getattr(saver, "_every_n_epochs", 0) or None,
            "callbacks": ", ".join(type(callback).__name__ for callback in trainer.callbacks),
            "loggers": ", ".join(type(logger).__name__ for logger in trainer.loggers),
            "async_checkpoints": any(kind.__name__ == "AsyncCheckpointIO" for kind in type(writer).__mro__),
            "ddp_comm_hook": getattr(getattr(trainer.strategy, "_ddp_comm_hook", None), "__name__", None),
            "profiler": type(trainer.profiler).__name__,
            "lightning": sys.modules[type(trainer.predict_loop).__module__.partition(".")[0]].__version__,
        }
