"""Questions to torch.cuda. For the training thread: from another, they could break a graph capture."""

import os

import torch

from lightning_gpustats._base.signals import pass_on_if_signalled
from lightning_gpustats._gpu.devices import CudaDevice
from lightning_gpustats._probes.probe import Context
from lightning_gpustats._records.keys import MIB


def cuda_device(device: torch.device) -> CudaDevice | None:
    """None for all but NVIDIA's GPUs. Initialises CUDA, so ask only where Lightning has done that."""
    if device.type != "cuda" or torch.version.hip:
        return None
    index = torch.cuda.current_device() if device.index is None else device.index
    card = torch.cuda.get_device_properties(index)
    mask = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return CudaDevice(
        index=index,
        uuid=str(card.uuid).removeprefix("GPU-").removeprefix("MIG-"),
        name=card.name,
        capability=f"{card.major}.{card.minor}",
        mask_entry=mask[index].strip() if index < len(mask) else "",
    )


def allocator_mib(context: Context) -> dict[str, float]:
    """One call, where memory_allocated and its kin each flatten all the statistics."""
    device, stats = context.job.device, None
    try:
        if device.type == "cuda" and not torch.version.hip:
            stats = torch.cuda.memory_stats_as_nested_dict(device)
    except RuntimeError as error:  # A pluggable allocator, such as RMM, keeps none.
        pass_on_if_signalled(error)
        text = f"torch's allocator gives no statistics: {error}"
        context.notices.warn_once("allocator", text, gap="torch's allocator", every_rank=False)
    if not stats:
        return {}
    allocated = stats["allocated_bytes"]["all"]
    return {
        "torch_allocated_mib": allocated["current"] / MIB,
        "torch_reserved_mib": stats["reserved_bytes"]["all"]["current"] / MIB,
        "torch_peak_mib": allocated["peak"] / MIB,
    }
