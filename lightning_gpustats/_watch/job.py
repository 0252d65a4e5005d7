"""From a Fabric, or from torch alone, to what the core asks of a job. Lightning is never imported."""

import gc
import os
import sys
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_gpustats._base import passive
from lightning_gpustats._probes.loader_info import describe_loader
from lightning_gpustats._ranks.group import default_store, is_up
from lightning_gpustats._records.job import JobInfo, LoaderInfo, Loop

# Initialising and loading change a weight a few times. Training does so at every step.
_MOST_CHANGES_UNTRAINED = 8


def job_info(loop: "UsersLoop", device: Any, **fields: Any) -> JobInfo:
    fabric, cuda = loop.fabric, torch.cuda
    if device is None:
        device = fabric.device if fabric else "cuda" if cuda.is_available() else "cpu"
    if (device := torch.device(device)).type == "cuda" and device.index is None:
        device = torch.device("cuda", cuda.current_device())
    job = JobInfo(
        device, front_end="fabric" if fabric else "loop", store=default_store(), loop=loop, **fields
    )
    if fabric:
        rank, size, local, node = fabric.global_rank, fabric.world_size, fabric.local_rank, fabric.node_rank
        nodes = getattr(fabric.strategy, "num_nodes", 1)
    elif is_up():
        rank, size = dist.get_rank(), dist.get_world_size()
        local = _from_launcher("LOCAL_RANK", "SLURM_LOCALID", default=rank)
        node = _from_launcher("GROUP_RANK", "NODE_RANK", "SLURM_NODEID", default=0)
        nodes = _from_launcher("GROUP_WORLD_SIZE", "SLURM_NNODES", default=1)
    else:
        return job
    return replace(job, rank=rank, world_size=size, local_rank=local, node=node, nodes=nodes)


def _from_launcher(*names: str, default: int) -> int:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), default)


def fabric_wrappers(fabric: Any) -> Any:
    """The module of that name, in whichever of Lightning's two namespaces this Fabric is from."""
    home = next(kind.__module__ for kind in type(fabric).__mro__[::-1] if kind.__name__ == "Fabric")
    return sys.modules[f"{home.rpartition('.')[0]}.wrappers"]


def _instantiated(kind: type) -> set[type]:
    """Torch hooks the `step` of an optimizer's class when it makes the first one."""
    own = {kind} if getattr(getattr(kind, "step", None), "hooked", False) else set()
    return own.union(*map(_instantiated, type.__subclasses__(kind)))


def _weights(optimizer: Optimizer) -> list[torch.Tensor]:
    groups = getattr(optimizer, "param_groups", ())
    return [weight for group in groups for weight in group["params"] if weight.requires_grad]


def _is_untrained(optimizer: Optimizer) -> bool:
    return all(w.grad is None and w._version <= _MOST_CHANGES_UNTRAINED for w in _weights(optimizer))


def _changes(optimizer: Optimizer) -> int:
    """Of a few of its weights, since some may be unused."""
    groups = (group["params"] for group in getattr(optimizer, "param_groups", ()))
    return sum(weight._version for weights in groups for weight in weights[:: -1 - len(weights) // 8])


class Source(NamedTuple):
    """What is known of an iterable without asking it. It does not keep the iterable alive."""

    loader: LoaderInfo | None = None
    identity: "weakref.ref[Any] | None" = None
    """The loader's. An address may be that of a loader that has since been freed."""
    length: int | None = None


def source_of(iterable: Any, length: int | None) -> Source:
    """`length` is what the user was told, if they asked."""
    for name in ("iterable", "_dataloader"):  # tqdm's, and Fabric's.
        iterable = passive.attributes(iterable).get(name, iterable)
    if type(iterable) in (list, tuple):
        return Source(length=len(iterable))
    if DataLoader in type(iterable).__mro__:
        return Source(describe_loader(iterable), weakref.ref(iterable), length)
    return Source(length=length)


class UsersLoop(Loop):
    """It keeps no model, optimizer or loader alive."""

    def __init__(self, fabric: Any, loggers: list[Any]) -> None:
        self.fabric, self._loggers = fabric, loggers
        self.source = Source()
        """The iterable that is being read."""
        self._last_pass = Source()
        """The last loader that was trained on to its end, with the batches that it gave."""
        self.has_optimizer = self.expects_training = self.is_ddp = self.has_stepped = False
        self.epoch_batches: int | None = None
        self._objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._optimizers = 0
        self._named: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._unheard: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def look_around(self) -> None:
        """Blocks for one pass over Python's objects, since neither torch nor Fabric lists what it made.

        The first batches of accumulation, or of an early validation, look like a loop with no optimizer.
        """
        wrapper = fabric_wrappers(self.fabric)._FabricModule if self.fabric else DistributedDataParallel
        kinds = _instantiated(Optimizer) | ({wrapper} if self.fabric or is_up() else set())
        found = [item for item in gc.get_referrers(*kinds) if type(item) in kinds] if kinds else []
        optimizers = [item for item in found if type(item) is not wrapper]
        self.has_optimizer, self.expects_training = bool(optimizers), any(map(_is_untrained, optimizers))
        self._unheard.update({optimizer: _changes(optimizer) for optimizer in optimizers})
        models = [item for item in found if type(item) is wrapper]
        if self.fabric:
            own = self.fabric.strategy  # Fabric 2.2's wrappers do not know theirs.
            models = [model for model in models if vars(model).get("_strategy", own) is own]
        if len(models) == 1:
            self._objects["module"] = models[0].module
        parts = [part for model in models for part in model.modules()]
        is_sharded = any("FSDP" in type(p).__name__ or "FullySharded" in type(p).__name__ for p in parts)
        self.is_ddp = not is_sharded and any(isinstance(part, DistributedDataParallel) for part in parts)

    def find_compiled_steps(self) -> None:
        """A compiled optimizer calls no hook, but its weights count their changes."""
        if self._unheard and counters.get("stats"):
            for optimizer, before in list(self._unheard.items()):
                if (changes := _changes(optimizer)) != before:
                    self.stepped(optimizer)
                    self._unheard[optimizer] = changes

    def stepped(self, optimizer: Any) -> None:
        self.has_optimizer = self.expects_training = self.has_stepped = True
        if self._unheard:
            self._unheard.pop(optimizer, None)
        if optimizer not in self._named:
            self._named.add(optimizer)
            self._optimizers += 1
            self._objects[f"optimizer{self._optimizers if self._optimizers > 1 else ''}"] = optimizer

    def begin_epoch(self, source: Source) -> None:
        self.epoch_batches = source.length
        if source.length is None and source.identity and source.identity is self._last_pass.identity:
            self.epoch_batches = self._last_pass.length

    def count_epoch(self, source: Source, batches: int) -> None:
        self._last_pass = source._replace(length=batches)
        self.epoch_batches = batches

    def loaders(self) -> list[LoaderInfo]:
        return [self.source.loader] if self.source.loader else []

    def objects(self) -> Mapping[str, object]:
        return dict(self._objects)

    def steps_ahead(self) -> int:
        return int(self.has_stepped)

    def batches(self) -> int | None:
        return self.epoch_batches

    def settings(self) -> Mapping[str, object]:
        found = {"loggers": ", ".join(type(logger).__name__ for logger in self._loggers)}
        if strategy := self.fabric and self.fabric.strategy:
            found |= {"strategy": type(strategy).__name__, "precision": strategy.precision.precision}
        return found
