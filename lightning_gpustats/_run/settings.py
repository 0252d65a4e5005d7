"""The settings that explain a run's speed, and the job that it belongs to. Never the whole environment."""

import os
import re
import sys
from contextlib import suppress
from itertools import groupby
from typing import Any

import torch

from lightning_gpustats._lightning import trainer as lightning
from lightning_gpustats._records.summary import Job, Setting
from lightning_gpustats._run import host
from lightning_gpustats._run.batches import declared_size

_OF_TRAINER = (
    "precision",
    "accumulate_grad_batches",
    "log_every_n_steps",
    "val_check_interval",
    "check_val_every_n_epoch",
    "limit_val_batches",
    "num_sanity_val_steps",
    "reload_dataloaders_every_n_epochs",
    "world_size",
)
_OF_LOADER = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")


def settings(trainer: lightning.Trainer) -> dict[str, Setting]:
    """Those of the loaders are known only once the loop has started."""
    device = trainer.strategy.root_device
    loader = next(iter(lightning.loaders(trainer)), None)
    namespace = type(trainer.fit_loop).__module__.partition(".")[0]
    values: dict[str, Any] = {
        "accelerator": device.type,
        "devices": ",".join(map(str, trainer.device_ids)),
        "nodes": trainer.num_nodes,
        "strategy": type(trainer.strategy).__name__,
        **{name: getattr(trainer, name, None) for name in _OF_TRAINER},
        "batch_size": declared_size(loader),
        **{name: getattr(loader, name, None) for name in _OF_LOADER},
        **lightning.private_settings(trainer),
        "callbacks": ", ".join(type(callback).__name__ for callback in trainer.callbacks),
        "loggers": ", ".join(type(logger).__name__ for logger in trainer.loggers),
        "profiler": type(trainer.profiler).__name__,
        "torch_threads": torch.get_num_threads(),
        "cpu_cores": host.usable_cores(),
        "cpu_affinity": _ranges(host.affinity()),
        "matmul_precision": _matmul_precision(),
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "python": sys.version.split()[0],
        "lightning": sys.modules[namespace].__version__,
        "torch": torch.__version__,
        "torch_cuda": torch.version.cuda or (torch.version.hip and f"ROCm {torch.version.hip}"),
        "torch_architectures": " ".join(torch.cuda.get_arch_list()) if device.type == "cuda" else None,
    }
    return {name: v if type(v) in (bool, int, float, type(None)) else str(v) for name, v in values.items()}


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # torch refuses to say once its old and new TF32 switches have been mixed.
        return None


def _ranges(numbers: list[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def jobs() -> tuple[Job, ...]:
    return tuple(job for job in (_ray_tune(), _nni(), _slurm()) if job)


def _ray_tune() -> Job | None:
    tune = sys.modules.get("ray.tune")
    if tune is None or "TUNE_ORIG_WORKING_DIR" not in os.environ:
        return None
    with suppress(AttributeError, RuntimeError):  # Outside a trial, or a Ray that words this otherwise.
        context = tune.get_context()
        if trial := context.get_trial_id():
            return Job(
                "ray_tune", str(trial), float(context.get_trial_resources().required_resources.get("GPU", 0))
            )
    return None


def _nni() -> Job | None:
    trial = os.environ.get("NNI_TRIAL_JOB_ID")
    return Job("nni", f"{os.environ.get('NNI_EXP_ID', '')}/{trial}") if trial else None


def _slurm() -> Job | None:
    if not (job_id := os.environ.get("SLURM_JOB_ID")):
        return None
    names = ("SLURM_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK")
    request = next(filter(None, map(os.environ.get, names)), "")
    counts = re.findall(r"(?:^|[:,])(\d{1,9})(?=,|$)", request)  # "4", or "a100:2,v100:1".
    return Job("slurm", job_id, float(sum(map(int, counts))) if counts else None)
