"""Questions to torch.cuda. For the training thread: from another, they could break a graph capture."""

import os

import torch

from lightning_gpustats._records.gpu import CudaDevice
from lightning_gpustats._util.notices import Notices
from lightning_gpustats._util.signals import pass_on_if_signalled
from lightning_gpustats._util.units import MIB


def is_nvidia(device: torch.device) -> bool:
    """ROCm's devices are called "cuda" too."""
    return device.type == "cuda" and not torch.version.hip


def describe(device: torch.device) -> CudaDevice | None:
    """None for all but NVIDIA's GPUs. It initialises CUDA, so ask only where the loop has done that."""
    if not is_nvidia(device):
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


def allocator_mib(device: torch.device, notices: Notices) -> dict[str, float]:
    """What torch's allocator holds, by the keys that it is charted under. Empty where it does not tell."""
    if not is_nvidia(device):
        return {}
    try:
        # One call, where memory_allocated and its kin would each flatten all the statistics.
        stats = torch.cuda.memory_stats_as_nested_dict(device)
    except RuntimeError as error:  # A pluggable allocator, such as RMM, keeps none.
        pass_on_if_signalled(error)
        text = f"torch's allocator gives no statistics: {error}"
        notices.warn_once("allocator", text, gap="torch's allocator", every_rank=False)
        return {}
    if not stats:
        return {}
    allocated = stats["allocated_bytes"]["all"]
    return {
        "torch_allocated_mib": allocated["current"] / MIB,
        "torch_reserved_mib": stats["reserved_bytes"]["all"]["current"] / MIB,
        "torch_peak_mib": allocated["peak"] / MIB,
    }
