"""A bounded walk over the attributes of the user's objects. It calls no property or method of theirs."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from lightning_gpustats._private_api import tensors
from lightning_gpustats._topics.memory.containers import container_type, own_attributes
from lightning_gpustats._util.frames import LIGHTNING_PACKAGES

_MOST_ATTRIBUTES = 5000
_DEEPEST = 3
"""Objects within objects. A model's layers do not count."""
_OF_EVERY_MODULE = tensors.bookkeeping_of_modules()


class Attribute(NamedTuple):
    path: str
    """Of its holder, as in "module.encoder"."""
    holder: object
    name: str
    value: object
    """A container or a tensor."""


def walk(roots: Mapping[str, object]) -> Iterator[Attribute]:
    """Nearest first."""
    queue = deque((path, root, 0) for path, root in roots.items() if not _is_ours(root))
    seen = {id(root) for root in roots.values()}
    budget = _MOST_ATTRIBUTES
    while queue:
        path, holder, depth = queue.popleft()
        for name, value in _candidates(holder).items():
            if name in _OF_EVERY_MODULE or type(name) is not str or name[:2] == "__" or id(value) in seen:
                continue
            budget -= 1
            if budget < 0:
                return
            if type(value) is torch.Tensor or container_type(value):
                seen.add(id(value))
                yield Attribute(path, holder, name, value)
            elif depth < _DEEPEST and own_attributes(value):
                seen.add(id(value))
                if issubclass(type(value), torch.nn.Module):
                    queue.append((f"{path}.{name}", value, depth))
                elif not (type(value).__module__.startswith(LIGHTNING_PACKAGES) or _is_ours(value)):
                    queue.append((f"{path}.{name}", value, depth + 1))


def _is_ours(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "lightning_gpustats"


def _candidates(holder: object) -> dict[Any, Any]:
    """The attributes of its class where that is the user's, its own, and its layers."""
    kind = type(holder)
    found = {} if kind.__module__.startswith(("torch", *LIGHTNING_PACKAGES)) else dict(vars(kind))
    found.update(own_attributes(holder))
    if issubclass(kind, torch.nn.Module):
        found.update(tensors.layers_of(holder) or {})
    return found
