"""Finds the weights among a loop's objects. It calls none of the user's code, and keeps nothing."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gpustats._private_api import tensors
from lightning_gpustats._util import safe_inspect


class Count(NamedTuple):
    all: int
    trainable: int


def of_optimizer(optimizer: object) -> list[Any]:
    groups = safe_inspect.stored(optimizer, "param_groups") or ()
    return [weight for group in groups for weight in group["params"]]


def layers_in(module: object) -> Iterator[Any]:
    """Yields the module, and all inside it, each once."""
    seen = {id(module)}
    waiting = [module]
    while waiting:
        layer = waiting.pop()
        yield layer
        for inner in (tensors.layers_of(layer) or {}).values():
            if inner is not None and id(inner) not in seen:
                seen.add(id(inner))
                waiting.append(inner)


def models_among(objects: Mapping[str, object]) -> list[Any]:
    return [
        each
        for name, each in objects.items()
        if name.startswith("module") and safe_inspect.is_a(each, nn.Module)
    ]


def among(objects: Mapping[str, object]) -> list[Any]:
    """Returns the models' weights and the optimizers', each once."""
    found = []
    for each in objects.values():
        if safe_inspect.is_a(each, Optimizer):
            found += of_optimizer(each)
    for model in models_among(objects):
        for layer in layers_in(model):
            found += tensors.weights_of(layer)
    return _without_repeats(found)


def _without_repeats(weights: Iterable[Any]) -> list[Any]:
    return list({id(weight): weight for weight in weights}.values())


def count(weights: Iterable[Any]) -> Count:
    """Counts the weights, in elements."""
    with tensors.hidden():
        sizes = [(_whole_size(weight), weight.requires_grad) for weight in weights]
    return Count(sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains))


def _whole_size(weight: Any) -> int:
    """Returns a weight's number of elements.

    Between its uses, ZeRO-3 empties a weight, and keeps its size in an attribute.
    """
    return int(safe_inspect.attributes(weight).get("ds_numel") or Tensor.numel(weight))
