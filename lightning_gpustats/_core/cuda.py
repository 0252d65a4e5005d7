"""Questions to torch.cuda. For the training thread: from another, they could break a graph capture."""

import os
from typing import Any

import torch

from lightning_gpustats._records.gpu import CudaDevice
from lightning_gpustats._util.notices import Notices
from lightning_gpustats._util.signals import ignoring, pass_on_if_signalled
from lightning_gpustats._util.units import MIB


def is_nvidia(device: torch.device) -> bool:
    """Tells whether it is an NVIDIA GPU. ROCm's devices are called "cuda" too."""
    return device.type == "cuda" and not torch.version.hip


def describe(device: torch.device) -> CudaDevice | None:
    """Asks CUDA about a device.

    None for all but NVIDIA's GPUs. It initialises CUDA, so ask only where the loop has done that.
    """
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
    """Returns what torch's allocator holds, by the keys that it is charted under.

    Empty where it does not tell.
    """
    return as_charted(allocator_statistics(device, notices))


def allocator_statistics(device: torch.device, notices: Notices) -> dict[str, Any]:
    """Returns torch's own statistics, in bytes. Empty where it does not tell."""
    if not is_nvidia(device):
        return {}
    try:
        # One call, where memory_allocated and its kin would each flatten all the statistics.
        return torch.cuda.memory_stats_as_nested_dict(device)
    except RuntimeError as error:  # A pluggable allocator, such as RMM, keeps none.
        pass_on_if_signalled(error)
        text = f"torch's allocator gives no statistics: {error}"
        notices.warn_once("allocator", text, not_measured="torch's allocator", every_rank=False)
        return {}


def as_charted(stats: dict[str, Any]) -> dict[str, float]:
    if not stats:
        return {}
    allocated = stats["allocated_bytes"]["all"]
    return {
        "torch_allocated_mib": allocated["current"] / MIB,
        "torch_reserved_mib": stats["reserved_bytes"]["all"]["current"] / MIB,
        "torch_peak_mib": allocated["peak"] / MIB,
    }


def allocator_cap_mib(device: torch.device) -> float | None:
    """Returns what set_per_process_memory_fraction lets torch reserve.

    None without a cap, or before torch 2.6.
    """
    read_fraction = getattr(torch.cuda, "get_per_process_memory_fraction", None)
    if not (read_fraction and is_nvidia(device)):
        return None
    # Some releases make that device the current one, and leave it so.
    with ignoring(RuntimeError), torch.cuda.device(device):
        fraction: float = read_fraction(device)
        if fraction < 1:
            return fraction * float(torch.cuda.get_device_properties(device).total_memory) / MIB
    return None


def usable_mib(device: torch.device) -> float:
    """Returns the most that torch's allocator could ever hold: the card's memory, or its cap."""
    return allocator_cap_mib(device) or float(torch.cuda.get_device_properties(device).total_memory) / MIB
