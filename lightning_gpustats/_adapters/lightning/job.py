"""From a Trainer to what the core asks of a job."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_gpustats._adapters import hyperparameters
from lightning_gpustats._adapters.lightning.framework import TRAINER
from lightning_gpustats._adapters.lightning.namespaces import is_callback, namespace_of
from lightning_gpustats._core.job import JobInfo, Loop, Plan
from lightning_gpustats._core.loader_info import LoaderInfo, describe_loader
from lightning_gpustats._outputs import loggers
from lightning_gpustats._private_api import distributed, lightning
from lightning_gpustats._private_api.lightning import Trainer

_SETTINGS = (
    "precision",
    "max_epochs",
    "gradient_clip_val",
    "log_every_n_steps",
    "val_check_interval",
    "check_val_every_n_epoch",
    "limit_val_batches",
    "num_sanity_val_steps",
    "reload_dataloaders_every_n_epochs",
)


def job_info(loop: "TrainerLoop", log_every_n_steps: int) -> JobInfo:
    trainer = loop.trainer
    # Not trainer.log_dir, which is a broadcast.
    log_dir = loggers.log_dir(trainer.loggers) if trainer.is_global_zero else None
    return JobInfo(
        framework=TRAINER,
        device=trainer.strategy.root_device,
        stage=loop.stage,
        log_every_n_steps=log_every_n_steps,
        has_loggers=bool(trainer.loggers),
        log_dir=log_dir,
        root_dir=trainer.default_root_dir,
        rank=trainer.global_rank,
        local_rank=trainer.local_rank,
        node=trainer.node_rank,
        world_size=trainer.world_size,
        nodes=trainer.num_nodes,
        store=distributed.default_store(),
        entry=lightning.code_of_run(trainer),
        loop=loop,
    )


class TrainerLoop(Loop):
    def __init__(self, trainer: Trainer, stage: str) -> None:
        self.trainer = trainer
        self.stage = stage
        self.last_step: int | None = None
        """The last that the run was told of."""
        self._logged_step = lightning.logged_step_reader(trainer) if stage == "fit" else None
        self._global_step = 0
        """As that step ended. It tells of accumulation where Lightning no longer does."""

    def next_step(self) -> int:
        """Returns where `self.log` puts the values of the step under way."""
        if self._logged_step:
            return self._logged_step()
        return 0 if self.last_step is None else self.last_step + 1

    def take_step(self) -> int | None:
        """Returns the number of the step that has just ended, or None while gradients accumulate."""
        if self.trainer.accumulate_grad_batches != 1:
            if self.is_accumulating():
                return None
            self._global_step = self.trainer.global_step
        self.last_step = (self._logged_step or self.next_step)()
        return self.last_step

    def begin(self) -> int:
        """Returns the number of the first step. Only now has a checkpoint been restored."""
        self._global_step = self.trainer.global_step
        return self.next_step()

    def is_accumulating(self) -> bool:
        trainer = self.trainer
        if trainer.accumulate_grad_batches == 1 or self.stage != "fit":
            return False
        answer = lightning.is_accumulating(trainer)
        return trainer.global_step == self._global_step if answer is None else answer

    def steps_ahead(self) -> int:
        """Counts the steps that we have yet to hear of.

        A callback ahead of ours may save, or stop the run, after a step that we have not heard of.
        """
        if self.stage != "fit" or not lightning.is_in_last_hooks_of_batch(self.trainer):
            return 0
        is_unheard = self._logged_step is not None and self._logged_step() != self.last_step
        return int(is_unheard and not self.is_accumulating())

    def loaders(self) -> list[LoaderInfo]:
        return list(map(describe_loader, lightning.loaders_in_use(self.trainer, self.stage)))

    def objects(self) -> Mapping[str, object]:
        trainer = self.trainer
        found = {"module": trainer.lightning_module, "datamodule": getattr(trainer, "datamodule", None)}
        for callback in trainer.callbacks:
            found[type(callback).__name__] = callback
        for number, optimizer in enumerate(trainer.optimizers, 1):
            found["optimizer" if number == 1 else f"optimizer{number}"] = optimizer
        return {name: each for name, each in found.items() if each is not None}

    def machinery(self) -> Mapping[str, object]:
        return {"trainer": self.trainer}

    def progress(self) -> object:
        return lightning.batches_begun(self.trainer)

    def epoch_length(self) -> int | None:
        return lightning.epoch_length(self.trainer, self.stage)

    def plan(self, steps_done: int) -> Plan:
        trainer = self.trainer
        if self.stage != "fit":
            return Plan(steps=self.epoch_length())
        if any(is_callback(callback, "EarlyStopping") for callback in trainer.callbacks):
            return Plan()
        limits = [self._steps_by_max_steps(steps_done), self._steps_by_max_epochs(steps_done)]
        steps = min((limit for limit in limits if limit is not None), default=None)
        timers_s = [
            callback.time_remaining() for callback in trainer.callbacks if is_callback(callback, "Timer")
        ]
        seconds = min((left_s for left_s in timers_s if left_s is not None), default=None)
        batches_to_validation = (trainer.val_check_batch or 0) * (trainer.check_val_every_n_epoch or 1)
        batches_in_all = (steps or 0) * trainer.accumulate_grad_batches
        return Plan(
            steps, seconds, validates=trainer.enable_validation and batches_to_validation <= batches_in_all
        )

    def _steps_by_max_steps(self, steps_done: int) -> int | None:
        """Returns how many of our steps max_steps allows.

        max_steps and global_step count the steps of every optimizer.
        """
        trainer = self.trainer
        if trainer.max_steps <= 0 or not trainer.global_step:
            return None
        steps: float = trainer.max_steps * steps_done / trainer.global_step
        return math.ceil(steps)

    def _steps_by_max_epochs(self, steps_done: int) -> int | None:
        trainer = self.trainer
        length = self.epoch_length()
        index = lightning.batch_index(trainer)
        if not length or index is None or (trainer.max_epochs or -1) <= 0:
            return None
        in_this_epoch = math.ceil((length - index - 1) / trainer.accumulate_grad_batches)
        in_each_epoch = math.ceil(length / trainer.accumulate_grad_batches)
        later_epochs = trainer.max_epochs - trainer.current_epoch - 1
        return int(steps_done + in_this_epoch + later_epochs * in_each_epoch)

    def ranks_per_batch(self) -> int:
        world_size = self.trainer.world_size
        sampling = getattr(self.trainer.strategy, "distributed_sampler_kwargs", None) or {}
        return max(1, int(world_size // sampling.get("num_replicas", world_size)))

    def wrappers(self) -> list[Any]:
        model = self.trainer.strategy.model
        return [] if model is self.trainer.lightning_module or model is None else [model]

    def ddp_models(self) -> list[Any]:
        model = self.trainer.strategy.model
        return [model] if isinstance(model, DistributedDataParallel) else []

    def settings(self) -> Mapping[str, object]:
        trainer = self.trainer
        writers = type(trainer.strategy.checkpoint_io).__mro__
        top_package = namespace_of(trainer).__name__.partition(".")[0]
        # Under manual optimization the module accumulates by itself, and Lightning refuses the argument.
        is_automatic = trainer.lightning_module.automatic_optimization
        return {
            "devices": ",".join(map(str, trainer.device_ids)),
            "strategy": type(trainer.strategy).__name__,
            **{name: getattr(trainer, name, None) for name in _SETTINGS},
            "accumulate_grad_batches": trainer.accumulate_grad_batches if is_automatic else None,
            **lightning.hidden_settings(trainer)._asdict(),
            "callbacks": ", ".join(type(callback).__name__ for callback in trainer.callbacks),
            "loggers": ", ".join(type(logger).__name__ for logger in trainer.loggers),
            "async_checkpoints": any(kind.__name__ == "AsyncCheckpointIO" for kind in writers),
            "profiler": type(trainer.profiler).__name__,
            "lightning": sys.modules[top_package].__version__,
            **hyperparameters.as_settings("hparams", lightning.hyperparameters_of(trainer.lightning_module)),
            **hyperparameters.as_settings("data", lightning.hyperparameters_of(trainer.datamodule)),
        }
