"""The settings that explain a run's speed, and the job that it belongs to. Never the whole environment."""

import os
import re
import sys
from collections.abc import Mapping

import torch

from lightning_gpustats._base.ranges import ranges
from lightning_gpustats._base.signals import ignoring
from lightning_gpustats._probes import host
from lightning_gpustats._probes.loader_info import NO_LOADER
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.summary import Job, as_settings


class SettingsProbe(Probe):
    name = "the settings"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._report: dict[str, object] = {}

    def open(self) -> None:
        job = self.context.job
        loaders = job.loop.loaders()
        values = {
            "accelerator": job.device.type,
            "nodes": job.nodes,
            "world_size": job.world_size,
            **job.loop.settings(),
            **next(iter(loaders), NO_LOADER).settings,
            "loaders": len(loaders) or 1,
            "torch_threads": torch.get_num_threads(),
            "cpu_cores": host.usable_cores(),
            "cpu_affinity": ranges(host.affinity()),
            "matmul_precision": _matmul_precision(),
            "cudnn_benchmark": torch.backends.cudnn.benchmark,
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "python": sys.version.split()[0],
            "torch": torch.__version__,
            "torch_cuda": torch.version.cuda or (torch.version.hip and f"ROCm {torch.version.hip}"),
            "torch_architectures": " ".join(torch.cuda.get_arch_list())
            if job.device.type == "cuda"
            else None,
        }
        self._report = {
            "settings": as_settings(values),
            "jobs": tuple(filter(None, (_ray_tune(), _nni(), _slurm()))),
        }

    begin_loop = open  # Only now are the loaders known.

    def report(self) -> Mapping[str, object]:
        return self._report


def _matmul_precision() -> str | None:
    with ignoring(RuntimeError):  # torch refuses to say once its old and new TF32 switches have been mixed.
        return torch.get_float32_matmul_precision()
    return None


def _ray_tune() -> Job | None:
    tune = sys.modules.get("ray.tune")
    if tune is None or "TUNE_ORIG_WORKING_DIR" not in os.environ:
        return None
    with ignoring(AttributeError, RuntimeError):  # Outside a trial, or a Ray that words this otherwise.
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
