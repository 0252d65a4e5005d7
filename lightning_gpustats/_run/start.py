"""What is missing at the start of a run: one line, or with `strict` an error."""

import torch

from lightning_gpustats._base.notices import Notices
from lightning_gpustats._gpu.devices import UnknownGpu
from lightning_gpustats._lightning.trainer import Misconfiguration, Trainer
from lightning_gpustats._options import Options
from lightning_gpustats._run.gpus import Gpus

# Just under the promised 2 s, which must also hold the rest of the start.
WAIT_S, STRICT_WAIT_S = 1.8, 30.0


def check(trainer: Trainer, options: Options, gpus: Gpus, notices: Notices) -> None:
    """Blocks until the driver's first answer, or the limit."""
    failure = gpus.first_answer(STRICT_WAIT_S if options.strict else WAIT_S)
    if isinstance(failure, UnknownGpu):
        raise Misconfiguration(f"GPUStatsMonitor: {failure}")
    device = trainer.strategy.root_device
    missing = []
    no_gpu = not (gpus.has_cards or options.devices)
    if no_gpu:
        missing.append(f"there is no NVIDIA GPU to read (training is on {_name(device)})")
    if not trainer.loggers:
        missing.append("the Trainer has no logger, so nothing is charted")
    if options.strict and (missing or failure):
        missing += [f"the GPU cannot be read: {failure}"] if failure else []
        raise Misconfiguration(f"GPUStatsMonitor(strict=True): {'; '.join(missing)}")
    if failure:
        gpus.complain(failure)
    if device.type not in ("cpu", "cuda"):
        missing.append(
            "times are on the host's clock, which runs ahead of this device, so phases may be wrong"
        )
    if missing:
        text = f"{'; '.join(missing)}. Timings and training go on."
        gap = f"GPU readings (training on {_name(device)})" if no_gpu else None
        notices.warn_once("start", text, gap=gap, every_rank=False)


def _name(device: torch.device) -> str:
    if device.type == "cuda":
        return "ROCm"
    return {"cpu": "the CPU", "mps": "Apple silicon"}.get(device.type, device.type)
