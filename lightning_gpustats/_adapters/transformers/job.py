"""From a Trainer to what the core asks of a job."""

import inspect
import sys
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_gpustats._adapters import accelerator, hyperparameters, launcher
from lightning_gpustats._adapters.transformers.framework import TRANSFORMERS
from lightning_gpustats._adapters.transformers.trackers import trackers_of
from lightning_gpustats._core import weights
from lightning_gpustats._core.job import JobInfo, Loop, Plan
from lightning_gpustats._core.loader_info import LoaderInfo, describe_loader
from lightning_gpustats._outputs import locations
from lightning_gpustats._private_api import dynamo
from lightning_gpustats._private_api.accelerate import INNER_LOADER
from lightning_gpustats._util import safe_inspect

Trainer = Any

STAGES = {"train": "fit", "evaluate": "validate", "predict": "predict"}
"""By the Trainer's method."""
_HYPERPARAMETERS = (
    "learning_rate",
    "weight_decay",
    "warmup_steps",
    "max_grad_norm",
    "seed",
    "lr_scheduler_type",
)
_WAYS_TO_SAVE_TIME = (
    *("packing", "train_sampling_strategy", "group_by_length"),
    *("ignore_data_skip", "gradient_checkpointing"),
    *("packing_strategy", "padding_free", "max_length", "use_liger_kernel"),
)
"""Arguments of which a release, or a kind of Trainer, has some."""
_DEEPEST_MODEL = 5
_UPLOADERS = ("CometCallback", "DagsHubCallback", "DVCLiveCallback")
"""They may upload all of `output_dir`, whatever a name begins with."""


def job_info(trainer: Trainer, method: str, log_dir: str | None) -> JobInfo:
    base = sys.modules["transformers.trainer"].Trainer
    device = torch.device(trainer.args.device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    job = JobInfo(
        framework=TRANSFORMERS,
        device=device,
        stage=STAGES[method],
        step_origin=int(method == "train"),
        log_dir=log_dir or _report_folder(trainer),
        entry=inspect.unwrap(getattr(base, method)).__code__,
        loop=TransformersLoop(trainer, is_training=method == "train"),
    )
    return launcher.with_ranks(job)


def _report_folder(trainer: Trainer) -> str:
    output_dir = str(trainer.args.output_dir)
    kinds = [
        kind for each in trainer.callback_handler.callbacks for kind in safe_inspect.bases_of(type(each))
    ]
    is_uploaded_whole = any(safe_inspect.name_of(kind) in _UPLOADERS for kind in kinds)
    return locations.beside(output_dir) if is_uploaded_whole else locations.hidden_in(output_dir)


def _pretrained_name(model: object) -> object:
    """Returns the name that the model was loaded by. PEFT keeps the loaded model two levels down."""
    layers = islice(weights.layers_in(model), _DEEPEST_MODEL)
    return next(filter(None, (safe_inspect.attributes(layer).get("name_or_path") for layer in layers)), None)


def _word(strategy: Any) -> str:
    return str(getattr(strategy, "value", strategy))


class TransformersLoop(Loop):
    def __init__(self, trainer: Trainer, *, is_training: bool) -> None:
        self._trainer = trainer
        self._is_training = is_training
        self.resumed_at_step = 0
        """Until training begins, the Trainer's state may be that of its last run."""

    def loaders(self) -> list[LoaderInfo]:
        handler = self._trainer.callback_handler
        loader = handler.train_dataloader if self._is_training else handler.eval_dataloader
        if loader is None:
            return []
        return [describe_loader(safe_inspect.attributes(loader).get(INNER_LOADER, loader))]

    def objects(self) -> Mapping[str, object]:
        trainer = self._trainer
        found = {
            "module": self._model(),
            # Accelerate wraps the optimizer, and keeps the real one under this name.
            "optimizer": safe_inspect.attributes(trainer.optimizer).get("optimizer", trainer.optimizer),
            **{type(callback).__name__: callback for callback in trainer.callback_handler.callbacks},
        }
        return {name: each for name, each in found.items() if each is not None}

    def _model(self) -> object:
        """Returns the model, with a wrapper only if that changes how it runs, as DataParallel does."""
        wrapped = self._trainer.model_wrapped
        is_plain = isinstance(wrapped, DistributedDataParallel) or dynamo.is_compiled(wrapped)
        return self._trainer.model if is_plain else wrapped

    def machinery(self) -> Mapping[str, object]:
        return {"trainer": self._trainer}

    def ddp_models(self) -> list[Any]:
        wrapped = dynamo.original_of(self._trainer.model_wrapped)
        return [wrapped] if isinstance(wrapped, DistributedDataParallel) else []

    def ranks_per_batch(self) -> int:
        is_split = accelerator.splits_a_batchs_work(self._trainer.accelerator)
        return 0 if is_split else 1

    def plan(self, steps_done: int) -> Plan:
        trainer = self._trainer
        callbacks = trainer.callback_handler.callbacks
        if not self._is_training or any("EarlyStopping" in type(each).__name__ for each in callbacks):
            return Plan()
        return Plan(trainer.state.max_steps, validates=_word(trainer.args.eval_strategy) != "no")

    def settings(self) -> Mapping[str, object]:
        trainer = self._trainer
        args = trainer.args
        state = trainer.state
        by_steps = _word(args.eval_strategy) == "steps"
        return {
            **accelerator.settings_of(trainer.accelerator),
            "max_epochs": args.num_train_epochs,
            "accumulate_grad_batches": args.gradient_accumulation_steps,
            "log_every_n_steps": state.logging_steps,
            "eval_strategy": None if by_steps else _word(args.eval_strategy),
            "eval_steps": state.eval_steps if by_steps else None,
            "save_strategy": _word(args.save_strategy),
            "save_steps": state.save_steps,
            "compiled": bool(args.torch_compile),
            "optim": _word(args.optim),
            "resumed_at_step": self.resumed_at_step or None,
            **{name: getattr(args, name) for name in _WAYS_TO_SAVE_TIME if hasattr(args, name)},
            "callbacks": ", ".join(type(each).__name__ for each in trainer.callback_handler.callbacks),
            "loggers": ", ".join(type(each).__name__ for each in trackers_of(trainer)),
            "transformers": sys.modules["transformers"].__version__,
            **hyperparameters.as_settings(
                "hparams", {name: getattr(args, name, None) for name in _HYPERPARAMETERS}
            ),
            **hyperparameters.as_settings("hparams.model_name", _pretrained_name(trainer.model)),
        }
