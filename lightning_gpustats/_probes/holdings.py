"""A bounded look at what the user's objects hold. It calls no property or method of theirs."""

import heapq
import mmap
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice, repeat
from types import FunctionType, ModuleType
from typing import Any

import torch

from lightning_gpustats._base.signals import ignoring

_MAX_ATTRIBUTES, _MAX_NESTING, _FEW = 5000, 3, 8
_CONTAINERS: tuple[Any, ...] = (list, dict, deque, set, tuple)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) - {"_buffers"}
_FRAMEWORKS = ("lightning.", "pytorch_lightning.", "lightning_fabric.", "lightning_gpustats._callback")
_NOT_DATA = (type, ModuleType, FunctionType, torch.Tensor)


def container_type(value: object) -> Any:
    """Not isinstance, which asks a proxy for its `__class__`."""
    kind = type(value)
    return next(c for c in _CONTAINERS if issubclass(kind, c)) if issubclass(kind, _CONTAINERS) else None


def _own(value: object) -> dict[str, Any]:
    kind = type(value)
    if not kind.__dictoffset__ or issubclass(kind, _NOT_DATA):
        return {}
    own: dict[str, Any] = object.__getattribute__(value, "__dict__")
    return own


def graph_of(value: object) -> torch.autograd.graph.Node | None:
    """The autograd node behind a tensor."""
    if type(value) is torch.Tensor:
        with ignoring(RuntimeError):  # Some views refuse to tell, once their base has changed in place.
            return value.grad_fn
    return None


def is_metric(value: object) -> bool:
    return any(
        k.__name__ == "Metric" and k.__module__.startswith("torchmetrics") for k in type(value).__mro__
    )


def attributes(roots: Mapping[str, object]) -> Iterator[tuple[str, object, str, object]]:
    """Containers and tensors, nearest first: the holder's name, the holder, the attribute and its value."""
    queue = deque((name, root, 0) for name, root in roots.items())
    seen, left = {id(root) for root in roots.values()}, _MAX_ATTRIBUTES
    while queue and left > 0:
        name, holder, nesting = queue.popleft()
        own, kind = _own(holder), type(holder)
        if kind.__module__.startswith("lightning_gpustats._callback"):
            continue
        of_class = {} if kind.__module__.startswith(("torch", *_FRAMEWORKS)) else vars(kind)
        layers = own.get("_modules", {}) if issubclass(kind, torch.nn.Module) else {}
        for key, value in islice({**of_class, **own, **layers}.items(), left):
            if key in _OF_EVERY_MODULE or type(key) is not str or key[:2] == "__" or id(value) in seen:
                continue
            left -= 1
            if type(value) is torch.Tensor or container_type(value):
                seen.add(id(value))
                yield name, holder, key, value
            elif _own(value) and nesting < _MAX_NESTING:
                seen.add(id(value))
                is_layer = issubclass(type(value), torch.nn.Module)
                if is_layer or not type(value).__module__.startswith(_FRAMEWORKS):
                    queue.append((f"{name}.{key}", value, nesting + (not is_layer)))


def latest(value: object) -> list[Any]:
    """A few of a container's items. Taken in one call, so that no other thread changes it meanwhile."""
    if (base := container_type(value)) is None:
        return []
    if base in (tuple, set):
        return list(islice(base.__iter__(value), _FEW))
    return list(islice(reversed(dict.values(value)) if base is dict else base.__reversed__(value), _FEW))  # type: ignore[arg-type]


def length(value: object, depth: int = 2) -> int:
    """A short dict counts the items of the containers in it, such as a list for each output."""
    size: int = base.__len__(value) if (base := container_type(value)) else 1
    return (
        sum(map(length, latest(value), repeat(depth - 1)))
        if base is dict and depth and size <= _FEW
        else size
    )


def weigh(value: object, depth: int = 4) -> tuple[float, float, bool]:
    """About how many bytes it holds on the GPU and on the host, and whether it holds a graph."""
    kind = type(value)
    if type(value) is torch.Tensor:
        size, holds_graph = value.numel() * value.element_size(), graph_of(value) is not None
        return (0, size, holds_graph) if value.is_cpu else (size, 0, holds_graph)
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return 0, value.nbytes, False  # type: ignore[attr-defined]
    if kind in (bytes, bytearray, str, int, float) or (type(value) is mmap.mmap and not value.closed):
        return 0, len(value) if type(value) is mmap.mmap else sys.getsizeof(value), False
    if (base := container_type(value)) is None:
        return weigh(_own(value), depth) if _own(value) else (0, 0, False)
    parts = [weigh(item, depth - 1) for item in latest(value)[: 2 * depth]]
    scale = base.__len__(value) / max(len(parts), 1)
    return scale * sum(p[0] for p in parts), scale * sum(p[1] for p in parts), any(p[2] for p in parts)


def leads_back(node: Any, number: int, most: int) -> bool | None:
    """Whether an autograd node descends from the one of that number. None: `most` nodes did not tell."""
    oldest_first, seen = [(node._sequence_nr(), node)], set()
    for _ in range(most):
        if not oldest_first:
            return False
        for parent, _ in heapq.heappop(oldest_first)[1].next_functions:
            if parent is not None and (born := parent._sequence_nr()) >= number and born not in seen:
                if born == number:
                    return True
                seen.add(born)
                heapq.heappush(oldest_first, (born, parent))
    return None
