"""The settings that explain a run's speed, and the job that it belongs to. Never the whole environment."""

import functools
import os
import re
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from lightning_gpustats._core import sharding, weights
from lightning_gpustats._core.collector import DONE, Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.loader_info import NO_LOADER
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._private_api import distributed, tensors
from lightning_gpustats._records.host import Job, SecretText, Settings, SettingsOfRun, as_settings
from lightning_gpustats._topics.host import commit, fingerprints, model_settings
from lightning_gpustats._util import host, safe_inspect
from lightning_gpustats._util.signals import ignoring
from lightning_gpustats._util.units import ranges

_LINES_OF_FIRST_CORE = 10


class SettingsCollector(Collector):
    name = "the settings"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._record = SettingsOfRun()
        self._of_weights: Settings = {}
        self._commit: str | None = None

    def start(self) -> None:
        if self.context.job.rank == 0:
            self._commit = commit.checked_out()
        self._note()

    def probe(self, probe: Probe) -> bool:
        self._note()  # Only now are the loaders known.
        if self.context.job.stage == "fit" and self.context.job.rank == 0:
            probe.at_end(self.guard, self._count_weights)
        return DONE

    def meet_device(self) -> None:
        self._note()

    def _count_weights(self, step: int) -> None:
        """Counts the model's weights.

        Only after a step has a loop of the user's own shown its optimizers, and a lazy layer its size.
        """
        self._note()  # A search for the batch size has settled by now.
        objects = self.context.job.loop.objects()
        count = sharding.count_weights(self.context.job.loop)
        if count is None:
            self.context.notices.leave_out("the number of parameters (the model is sharded)")
        elif count.all:
            # An optimizer is often given only the weights that train.
            found = {"parameters": count.all} if "module" in objects else {}
            self._of_weights = {**found, "trainable_parameters": count.trainable}
        layers = [layer for model in weights.models_among(objects) for layer in weights.layers_in(model)]
        self._of_weights = self._of_weights | model_settings.of(objects, layers)
        wrappers: list[Any] = [*layers, *self.context.job.loop.machinery().values()]
        gpus = [len(each.device_ids) for each in wrappers if safe_inspect.is_a(each, torch.nn.DataParallel)]
        if max(gpus, default=0) > 1:
            self._of_weights["data_parallel_gpus"] = max(gpus)
        cards = {device for device in map(tensors.device_of, weights.among(objects)) if device.type == "cuda"}
        if len(cards) > 1:
            self._of_weights["gpus_with_weights"] = len(cards)

    def _note(self) -> None:
        job = self.context.job
        loaders = job.loop.loaders() or [NO_LOADER]
        architectures = torch.cuda.get_arch_list() if job.device.type == "cuda" else []
        of_loop = job.loop.settings()
        texts = {name: value.text for name, value in of_loop.items() if type(value) is SecretText}
        settings = {
            "accelerator": job.device.type if job.is_device_known else None,
            "gpu_collectives": distributed.backend_for_gpus() if job.device.type == "cuda" else None,
            "nodes": job.nodes,
            **({} if self.context.options.stacks else {"stacks": False}),
            "world_size": job.world_size,
            **{name: value for name, value in of_loop.items() if name not in texts},
            **loaders[0].settings,
            "loaders": len(loaders),
            "torch_threads": torch.get_num_threads(),
            "cpu": _cpu_name(),
            "cpu_cores": host.usable_cores(),
            "cpu_affinity": ranges(host.affinity()),
            "matmul_precision": _matmul_precision(),
            "cudnn_benchmark": torch.backends.cudnn.benchmark,
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "python": sys.version.split()[0],
            "torch": torch.__version__,
            "torch_cuda": torch.version.cuda or (torch.version.hip and f"ROCm {torch.version.hip}"),
            "torch_architectures": " ".join(architectures) or None,
            "git_commit": self._commit,
        }
        jobs = tuple(filter(None, (_ray_tune_trial(), _nni_trial(), _slurm_job())))
        prints, key_id = self._fingerprints(texts if job.rank == 0 else {})
        self._record = SettingsOfRun(
            settings=as_settings(settings), fingerprints=prints, fingerprint_key_id=key_id, jobs=jobs
        )

    def _fingerprints(self, texts: dict[str, str]) -> tuple[dict[str, str], str]:
        if texts and fingerprints.is_given_key_too_short():
            text = (
                f"{fingerprints.KEY_VARIABLE} is not used: it needs {fingerprints.SHORTEST_KEY} characters."
            )
            self.context.notices.warn_once("key", text)
        return fingerprints.of(texts)

    def evidence(self) -> Iterator[SettingsOfRun]:
        yield self._record
        yield SettingsOfRun(settings=dict(self._of_weights))


@functools.cache
def _cpu_name() -> str | None:
    """Returns the processor's model on Linux. Elsewhere only a subprocess would tell more than its kind."""
    with ignoring(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
        for line in islice(file, _LINES_OF_FIRST_CORE):
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return os.uname().machine if hasattr(os, "uname") else None


def _matmul_precision() -> str | None:
    with ignoring(RuntimeError):  # torch refuses to say once its old and new TF32 switches have been mixed.
        return torch.get_float32_matmul_precision()
    return None


def _ray_tune_trial() -> Job | None:
    tune = sys.modules.get("ray.tune")
    if tune is None or "TUNE_ORIG_WORKING_DIR" not in os.environ:
        return None
    with ignoring(AttributeError, RuntimeError):  # Outside a trial, or a Ray that words this otherwise.
        context = tune.get_context()
        if trial := context.get_trial_id():
            gpus = context.get_trial_resources().required_resources.get("GPU", 0)
            return Job("ray_tune", str(trial), float(gpus))
    return None


def _nni_trial() -> Job | None:
    trial = os.environ.get("NNI_TRIAL_JOB_ID")
    return Job("nni", f"{os.environ.get('NNI_EXP_ID', '')}/{trial}") if trial else None


def _slurm_job() -> Job | None:
    job_id = os.environ.get("SLURM_JOB_ID")
    if not job_id:
        return None
    names = ("SLURM_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK")
    request = next(filter(None, map(os.environ.get, names)), "")
    counts = re.findall(r"(?:^|[:,])(\d{1,9})(?=,|$)", request)  # As in "4", or "a100:2,v100:1".
    return Job("slurm", job_id, float(sum(map(int, counts))) if counts else None)
