"""How long a container is, and about how much it holds. It calls none of the container's own code."""

import mmap
import sys
from collections import deque
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy
import torch

from lightning_gpustats._topics.memory.graphs import node_of

_FEW = 8
_CONTAINERS: tuple[Any, ...] = (list, dict, deque, set, tuple)
_NOT_DATA = (type, ModuleType, FunctionType, torch.Tensor)


class Weight(NamedTuple):
    gpu_bytes: float = 0
    host_bytes: float = 0
    holds_graph: bool = False


def container_type(value: object) -> Any:
    """The built-in container that it is, or None. isinstance would ask a proxy for its `__class__`."""
    kind = type(value)
    if not issubclass(kind, _CONTAINERS):
        return None
    return next(container for container in _CONTAINERS if issubclass(kind, container))


def own_attributes(value: object) -> dict[str, Any]:
    """Empty for what is no object with data of its own."""
    kind = type(value)
    if not kind.__dictoffset__ or issubclass(kind, _NOT_DATA):
        return {}
    own: dict[str, Any] = object.__getattribute__(value, "__dict__")
    return own


def latest_items(value: Any) -> list[Any]:
    """A few of a container's. They are taken in one call, so that no other thread changes it meanwhile."""
    base = container_type(value)
    if base is None:
        return []
    if base is dict:
        return list(islice(reversed(dict.values(value)), _FEW))
    if base in (tuple, set):
        return list(islice(base.__iter__(value), _FEW))
    return list(islice(base.__reversed__(value), _FEW))


def length(value: object, depth: int = 2) -> int:
    """A short dict counts the items of the containers in it, such as a list for each output."""
    base = container_type(value)
    if base is None:
        return 1
    size: int = base.__len__(value)
    if base is dict and depth and 0 < size <= _FEW:
        return sum(length(item, depth - 1) for item in latest_items(value))
    return size


def weigh(value: Any, depth: int = 4) -> Weight:
    """An estimate from a few of its items."""
    kind = type(value)
    if kind is torch.Tensor:
        size = value.numel() * value.element_size()
        holds_graph = node_of(value) is not None
        return Weight(0, size, holds_graph) if value.is_cpu else Weight(size, 0, holds_graph)
    if kind is numpy.ndarray:
        return Weight(host_bytes=value.nbytes)
    if kind is mmap.mmap and not value.closed:
        return Weight(host_bytes=len(value))
    if kind in (bytes, bytearray, str, int, float):
        return Weight(host_bytes=sys.getsizeof(value))
    base = container_type(value)
    if base is None:
        attributes = own_attributes(value)
        return weigh(attributes, depth) if attributes else Weight()
    parts = [weigh(item, depth - 1) for item in latest_items(value)[: 2 * depth]]
    scale = base.__len__(value) / max(len(parts), 1)
    return Weight(
        gpu_bytes=scale * sum(part.gpu_bytes for part in parts),
        host_bytes=scale * sum(part.host_bytes for part in parts),
        holds_graph=any(part.holds_graph for part in parts),
    )
