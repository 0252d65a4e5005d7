"""Finds a loop's optimizers and model among Python's objects, since neither torch nor Fabric lists them."""

import gc
from itertools import chain, compress, starmap
from typing import Any, NamedTuple

from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_gpustats._adapters.loop.library import Library
from lightning_gpustats._core import weights
from lightning_gpustats._private_api import tensors
from lightning_gpustats._util import safe_inspect

_MOST_CHANGES_UNTRAINED = 8
"""Initialising and loading change a weight a few times. Training does so at every step."""
_SAMPLED_WEIGHTS = 8
_FROZEN_BY_PYTHON_ITSELF = 10_000
"""Some releases begin with a few hundred objects frozen. torch alone makes far more."""


class LoopObjects(NamedTuple):
    optimizers: list[Optimizer]
    module: object
    """None unless there is just one that Fabric or DDP has wrapped."""
    wrappers: list[Any]
    ddp_models: list[Any]
    """Empty where a model is sharded."""
    may_hide_optimizers: bool
    """Whether one may exist that was not found, since gc.freeze() hides all that was made before it."""


def look_around(library: Library) -> LoopObjects:
    """Blocks for one pass over Python's objects."""
    kinds = _optimizer_classes_in_use(Optimizer)
    may_hide_optimizers = bool(kinds) and gc.get_freeze_count() > _FROZEN_BY_PYTHON_ITSELF
    wrapper = library.model_wrapper()
    if wrapper:
        kinds.add(wrapper)
    instances = safe_inspect.instances_of(kinds)
    models: list[Any] = [each for each in instances if type(each) is wrapper and library.owns(each)]

    layers = [layer for model in models for layer in model.modules()]
    is_sharded = any(
        "FSDP" in type(layer).__name__ or "FullySharded" in type(layer).__name__ for layer in layers
    )
    ddp_models = [each for each in layers if isinstance(each, DistributedDataParallel)]
    return LoopObjects(
        optimizers=[each for each in instances if type(each) is not wrapper],
        module=models[0].module if len(models) == 1 else None,
        wrappers=models,
        ddp_models=[] if is_sharded else ddp_models,
        may_hide_optimizers=may_hide_optimizers,
    )


def all_weights() -> list[Parameter]:
    """Blocks for one pass over Python's objects."""
    return safe_inspect.instances_of({Parameter})


def models_that_hold(trained: list[Any]) -> list[Any]:
    """Returns the outermost modules that hold any of these weights.

    Blocks for one pass over Python's objects.
    """
    modules = _instances_of(_with_subclasses(Module))
    inner = {id(layer) for module in modules for layer in (tensors.layers_of(module) or {}).values()}
    wanted = set(map(id, trained))
    return [
        module
        for module in modules
        if id(module) not in inner and not wanted.isdisjoint(map(id, weights.among({"module": module})))
    ]


def _with_subclasses(kind: type) -> set[int]:
    """Returns the ids of this class and its subclasses."""
    return {id(kind)}.union(*map(_with_subclasses, type.__subclasses__(kind)))


def _instances_of(kinds: set[int]) -> list[Any]:
    """Scans all objects without running bytecode, so that the GIL stays held.

    Another thread would fail if it woke while we held a tuple that it was still building.
    """
    everything: list[Any] = []
    gathering = map(everything.extend, starmap(gc.get_objects, [()]))
    choosing = compress(everything, map(kinds.__contains__, map(id, map(type, everything))))
    letting_go = starmap(everything.clear, [()])
    _, *found, _ = chain(gathering, choosing, letting_go)
    return [each for each in found if tensors.LAYERS_ATTRIBUTE in vars(each)]  # Another may be half-built.


def _optimizer_classes_in_use(kind: type) -> set[type]:
    """Returns those that have had an instance, of this class and its subclasses."""
    found = {kind} if tensors.has_had_an_instance(kind) else set()
    return found.union(*map(_optimizer_classes_in_use, type.__subclasses__(kind)))


def is_untrained(optimizer: Optimizer) -> bool:
    trained = [weight for group in _groups(optimizer) for weight in group if weight.requires_grad]
    return all(
        weight.grad is None and tensors.changes_of(weight) <= _MOST_CHANGES_UNTRAINED for weight in trained
    )


def changes_of_weights(optimizer: Optimizer) -> int:
    """Returns a count that grows with each of its steps.

    It takes several weights, since some may be unused.
    """
    changes = 0
    for group in _groups(optimizer):
        stride = 1 + len(group) // _SAMPLED_WEIGHTS
        changes += sum(map(tensors.changes_of, group[::-stride]))
    return changes


def _groups(optimizer: Optimizer) -> list[list[Any]]:
    return [group["params"] for group in getattr(optimizer, "param_groups", ())]
