"""About how much memory an object keeps alive. It runs none of the object's code."""

import gc
import io
import sys
from collections import deque
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_gpustats._private_api import tensors
from lightning_gpustats._private_api.images import pixels_of_image
from lightning_gpustats._topics.memory import graphs, heap
from lightning_gpustats._util import frames, safe_inspect
from lightning_gpustats._util.signals import ignoring

_SAMPLED_ITEMS = 3
_ITEMS_IN_ALL = 20
"""One `ObjectSizer` visits at most this many times `most_parts_of_item` objects."""
_LONG = 1000
"""A longer container is weighed by a few of its items."""
_FAR_LARGER = 4
_BYTES_OF_NODE = 500
_BYTES_OF_PIXEL = 4
_SHARED = (type, ModuleType, nn.Parameter, Optimizer)


@dataclass
class Weight:
    gpu_bytes: float = 0.0
    host_bytes: float = 0.0
    holds_graph: bool = False
    holds_views: bool = False

    def add(self, other: "Weight", times: float) -> None:
        self.gpu_bytes += times * other.gpu_bytes
        self.host_bytes += times * other.host_bytes
        self.holds_graph |= other.holds_graph
        self.holds_views |= other.holds_views


def size_of(value: Any) -> int:
    """Returns what grows with it: a container's items, or an array's bytes."""
    if base := heap.container_type(value):
        return int(base.__len__(value))
    if issubclass(type(value), Tensor):
        return int(Tensor.numel(value) * Tensor.element_size(value))
    if issubclass(type(value), bytearray):
        return bytearray.__len__(value)
    if type(value) is io.BytesIO:
        return sys.getsizeof(value)
    return int(safe_inspect.stored(value, "nbytes") or 0)


class ObjectSizer:
    """Counts each object once. Use it under `tensors.hidden`."""

    def __init__(self, most_parts_of_item: int) -> None:
        self.parts_left = _ITEMS_IN_ALL * most_parts_of_item
        self._most_parts_of_item = most_parts_of_item
        self._without_buffer: set[int] = set()
        """The ids of types."""
        self._seen: dict[object, object] = {}

    def forget(self) -> None:
        self._seen.clear()

    def weigh(self, value: object) -> Weight:
        """Estimates an object's memory.

        A container is weighed by its latest few items, without what they share with an earlier one.
        """
        if not heap.container_type(value):
            return self._weigh_whole(value)
        self._seen[id(value)] = value
        items = heap.latest_items(value, _SAMPLED_ITEMS + 1)
        if len(items) > _SAMPLED_ITEMS:
            self._weigh_whole(items.pop())
        total = Weight()
        for item in items:
            total.add(self._weigh_whole(item), size_of(value) / len(items))
        return total

    def _weigh_whole(self, value: object) -> Weight:
        weight = Weight()
        waiting = deque([value])
        for _ in range(self._most_parts_of_item):
            if not (waiting and self.parts_left > 0):
                break
            self.parts_left -= 1
            part = waiting.popleft()
            if id(part) not in self._seen and not _is_shared(part):
                self._seen[id(part)] = part
                waiting.extend(self._add(part, weight))
        return weight

    def _add(self, part: Any, weight: Weight) -> list[Any]:
        """Adds the part's own bytes, and returns what it keeps alive."""
        kind = type(part)
        if issubclass(kind, Tensor):
            return self._add_tensor(part, weight)
        if issubclass(kind, numpy.ndarray):
            base = safe_inspect.stored(part, "base")
            weight.host_bytes += size_of(part) if base is None else 0
            return [base]
        if graphs.is_node(part):
            weight.host_bytes += _BYTES_OF_NODE
            return [*(parent for parent, _ in part.next_functions), *tensors.saved_by(part)]
        if heap.container_type(part) and size_of(part) > _LONG:
            del self._seen[id(part)]
            weight.add(self.weigh(part), 1)
            return []
        weight.host_bytes += self._own_bytes(part)
        if kind is FunctionType:  # Its globals are not its own.
            return [*(part.__closure__ or ()), part.__defaults__]
        return gc.get_referents(part)

    def _own_bytes(self, part: Any) -> int:
        kind = type(part)
        module = safe_inspect.module_of(kind)
        if module == "builtins" or kind is io.BytesIO:
            return sys.getsizeof(part)
        if module.startswith("PIL.") and (pixels := pixels_of_image(part)):
            return _BYTES_OF_PIXEL * pixels
        if id(kind) not in self._without_buffer:
            # A type that is written in C may tell of its memory as a buffer.
            if not any(
                type(safe_inspect.members_of(base).get("__buffer__")) is FunctionType
                for base in safe_inspect.bases_of(kind)
            ):
                with ignoring(TypeError, ValueError, BufferError), memoryview(part) as view:
                    return view.nbytes
            self._without_buffer.add(id(kind))
        return object.__sizeof__(part)

    def _add_tensor(self, tensor: Tensor, weight: Weight) -> list[Any]:
        """Counts a tensor's storage. A view keeps its whole storage alive."""
        storage = tensors.storage_of(tensor)
        if storage and storage.address not in self._seen:
            self._seen[storage.address] = tensor
            weight.holds_views |= storage.size >= _FAR_LARGER * max(1, size_of(tensor))
            if tensors.device_of(tensor).type == "cpu":
                weight.host_bytes += storage.size
            else:
                weight.gpu_bytes += storage.size
        node = graphs.node_of(tensor)
        weight.holds_graph |= node is not None
        return [node]


def _is_shared(part: object) -> bool:
    kind = type(part)
    return issubclass(kind, _SHARED) or safe_inspect.module_of(kind).startswith(frames.LIGHTNING_PACKAGES)
