"""Questions to torch.cuda. For the training thread: from another, they could break a graph capture."""

import os

import torch

from lightning_gpustats._gpu.devices import CudaDevice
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


def allocator_mib(device: torch.device) -> dict[str, float]:
    """One call, where memory_allocated and its kin each flatten all the statistics."""
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    if not stats:
        return {}
    allocated = stats["allocated_bytes"]["all"]
    return {
        "torch_allocated_mib": allocated["current"] / MIB,
        "torch_reserved_mib": stats["reserved_bytes"]["all"]["current"] / MIB,
        "torch_peak_mib": allocated["peak"] / MIB,
    }
