"""Tells which of the user's numbers can be read without changing the run, or waiting for the GPU."""

from typing import TypeGuard

import torch
from torch import Tensor

from lightning_gpustats._core.clocks import CudaClock, HostClock
from lightning_gpustats._private_api import tensors, tracing


def can_read_unseen(value: object) -> TypeGuard[Tensor]:
    """Tells whether it is a tensor of one float, whose reading would run none of the user's code."""
    if not isinstance(value, Tensor) or tensors.has_own_dispatch(value):
        return False
    if tracing.is_tracing_or_transforming() or tracing.are_operators_overheard():
        return False
    return value.layout == torch.strided and Tensor.is_floating_point(value) and Tensor.numel(value) == 1


def can_follow_copy(device: torch.device, device_clock: HostClock) -> bool:
    """Tells whether the clock's marks will show that a copy from this GPU has arrived.

    No copy may be queued in a capture.
    """
    if not (device.type == "cuda" and isinstance(device_clock, CudaClock)):
        return False
    return device_clock.index == device.index and device_clock.is_readable()
