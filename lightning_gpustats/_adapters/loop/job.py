"""From a Fabric, or from torch alone, to what the core asks of a job."""

import os
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from lightning_gpustats._adapters.loop import discovery
from lightning_gpustats._adapters.loop.framework import FABRIC, PLAIN_LOOP
from lightning_gpustats._adapters.loop.source import Source
from lightning_gpustats._core.job import JobInfo, Loop
from lightning_gpustats._core.loader_info import LoaderInfo
from lightning_gpustats._private_api import distributed, dynamo


def job_info(loop: "UsersLoop", device: Any, log_every_n_steps: int) -> JobInfo:
    fabric = loop.fabric
    job = JobInfo(
        framework=FABRIC if fabric else PLAIN_LOOP,
        device=_device_to_watch(device, fabric),
        log_every_n_steps=log_every_n_steps,
        store=distributed.default_store(),
        loop=loop,
    )
    if fabric:
        return replace(
            job,
            rank=fabric.global_rank,
            world_size=fabric.world_size,
            local_rank=fabric.local_rank,
            node=fabric.node_rank,
            nodes=getattr(fabric.strategy, "num_nodes", 1),
        )
    if distributed.is_up():
        return replace(
            job,
            rank=dist.get_rank(),
            world_size=dist.get_world_size(),
            local_rank=_from_launcher("LOCAL_RANK", "SLURM_LOCALID", default=dist.get_rank()),
            node=_from_launcher("GROUP_RANK", "NODE_RANK", "SLURM_NODEID", default=0),
            nodes=_from_launcher("GROUP_WORLD_SIZE", "SLURM_NNODES", default=1),
        )
    return job


def _device_to_watch(given: Any, fabric: Any) -> torch.device:
    if given is not None:
        device = torch.device(given)
    elif fabric:
        device = torch.device(fabric.device)
    else:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _from_launcher(*names: str, default: int) -> int:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), default)


class UsersLoop(Loop):
    """It keeps no model, optimizer or loader alive."""

    def __init__(self, fabric: Any, loggers: list[Any]) -> None:
        self.fabric = fabric
        self.source = Source()
        """The iterable that is being read."""
        self.has_optimizer = False
        self.expects_training = False
        """Whether an optimizer has stepped, or has yet to make its first step."""
        self.is_ddp = False
        self.has_stepped = False
        """Whether an optimizer has stepped since the run was last told of a step."""
        self._loggers = loggers
        self._epoch_length: int | None = None
        self._last_whole_pass = Source()
        """The last loader that was trained on to its end, with the batches that it gave."""
        self._objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._named_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._optimizer_count = 0
        self._unheard: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """The optimizers that have called no hook, with their weights' count of changes."""

    def look_around(self) -> None:
        """Without this, the first batches of accumulation, or an early validation, would look like steps."""
        found = discovery.look_around(self.fabric)
        self.has_optimizer = bool(found.optimizers)
        self.expects_training = any(map(discovery.is_untrained, found.optimizers))
        self.is_ddp = found.is_ddp
        for optimizer in found.optimizers:
            self._unheard[optimizer] = discovery.changes_of_weights(optimizer)
        if found.module is not None:
            self._objects["module"] = found.module

    def find_compiled_steps(self) -> None:
        """A compiled optimizer calls no hook, but its weights count their changes."""
        if not self._unheard or dynamo.compiled_graphs() == 0:
            return
        for optimizer, before in list(self._unheard.items()):
            changes = discovery.changes_of_weights(optimizer)
            if changes != before:
                self.stepped(optimizer)
                self._unheard[optimizer] = changes

    def stepped(self, optimizer: Any) -> None:
        self.has_optimizer = True
        self.expects_training = True
        self.has_stepped = True
        if self._unheard:
            self._unheard.pop(optimizer, None)
        if optimizer not in self._named_optimizers:
            self._named_optimizers.add(optimizer)
            self._optimizer_count += 1
            name = "optimizer" if self._optimizer_count == 1 else f"optimizer{self._optimizer_count}"
            self._objects[name] = optimizer

    def begin_epoch(self, source: Source) -> None:
        self._epoch_length = source.length
        if source.length is None and source.identity and source.identity is self._last_whole_pass.identity:
            self._epoch_length = self._last_whole_pass.length

    def count_epoch(self, source: Source, batches: int) -> None:
        self._last_whole_pass = source._replace(length=batches)
        self._epoch_length = batches

    def loaders(self) -> list[LoaderInfo]:
        return [self.source.loader] if self.source.loader else []

    def objects(self) -> Mapping[str, object]:
        return dict(self._objects)

    def steps_ahead(self) -> int:
        return int(self.has_stepped)

    def epoch_length(self) -> int | None:
        return self._epoch_length

    def settings(self) -> Mapping[str, object]:
        found = {"loggers": ", ".join(type(logger).__name__ for logger in self._loggers)}
        if self.fabric:
            strategy = self.fabric.strategy
            found |= {"strategy": type(strategy).__name__, "precision": strategy.precision.precision}
        return found
