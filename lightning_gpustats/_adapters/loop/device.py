"""Finds the device that a loop trains on from its weights, and touches no other."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from lightning_gpustats._adapters.loop import discovery
from lightning_gpustats._core.run import Run
from lightning_gpustats._private_api import tensors

NOT_YET_KNOWN = torch.device("meta")


def with_index(device: Any) -> torch.device:
    named = torch.device(device)
    if named.type == "cuda" and named.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return named


def device_of(weights: Iterable[torch.Tensor]) -> torch.device | None:
    """Returns the accelerator that holds most of them. The CPU only where none is on one."""
    elements = Counter[torch.device]()
    for weight in weights:
        device = tensors.device_of(weight)
        if device != NOT_YET_KNOWN:
            with tensors.hidden():
                elements[device] += torch.Tensor.numel(weight)
    return max(elements, key=lambda device: (device.type != "cpu", elements[device]), default=None)


def device_in_use() -> torch.device:
    """Returns the GPU on which torch holds the most memory, if any. For where no weights are found."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    fullest = max(gpus, key=torch.cuda.memory_allocated, default=None)
    if fullest is None or not torch.cuda.memory_allocated(fullest):
        return torch.device("cpu")
    return torch.device("cuda", fullest)


class DeviceFinder:
    """Gives the run its device, or checks the one that the user gave."""

    def __init__(self, run: Run, *, is_settled: bool) -> None:
        self.is_settled = is_settled
        self._run = run

    def look_at(self, weights: Iterable[torch.Tensor]) -> None:
        """Settles the run's device by the weights that the loop is seen to train."""
        device = None if self.is_settled else device_of(weights)
        if device is None:
            return
        self.is_settled = True
        job = self._run.context.job
        if not job.is_device_known:
            self._run.use_device(device)
        elif device != job.device and not device.type == job.device.type == "cpu":
            text = (
                f"the model's weights are on {device}, but {job.device} is the device that is timed and "
                "read. Leave `device` out of watch() to follow the weights."
            )
            self._run.notices.warn_once("device", text, not_measured=f"{device}, which holds the weights")

    def look_around(self, *, is_last_chance: bool) -> None:
        """Settles the device for a loop that has shown no backward and no optimizer.

        Blocks for a pass over Python's objects.
        """
        if not self.is_settled:
            self.look_at(discovery.all_weights())
        if is_last_chance and not self.is_settled:
            self.is_settled = True
            if not self._run.context.job.is_device_known:
                self._run.use_device(device_in_use())
