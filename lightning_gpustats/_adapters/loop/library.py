"""What a loop of the user's own runs on. This is bare torch, and each helper library overrides it."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_gpustats._adapters import launcher
from lightning_gpustats._adapters.hooks import Hooks
from lightning_gpustats._adapters.loop.framework import PLAIN_LOOP
from lightning_gpustats._core.job import JobInfo
from lightning_gpustats._private_api import distributed


class Library:
    framework = PLAIN_LOOP

    def refuse_unless_ready(self) -> None:
        """Raises the library's own error."""

    def device(self) -> torch.device | None:
        return None

    def place(self, job: JobInfo) -> JobInfo:
        """Returns the job with its ranks, and with any folders that the library has chosen."""
        return launcher.with_ranks(job)

    def loggers(self) -> list[Any]:
        return []

    def settings(self) -> dict[str, object]:
        return {}

    def model_wrapper(self) -> type | None:
        """Returns the class whose instances hold the loop's models."""
        return DistributedDataParallel if distributed.is_up() else None

    def owns(self, wrapped_model: object) -> bool:
        return True

    def replicas(self) -> int | None:
        """Returns into how many parts it splits the data."""
        return None

    def listen(self, hooks: Hooks) -> None:
        """Listens to its copies and saves. The listener of `hooks` is a Tracker."""
