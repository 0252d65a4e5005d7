"""Walks a batch of any type for its arrays. It calls none of the batch's own code, and keeps none of it.

Call these under `hiding_from_torch_function`, or a tensor subclass would hear of each read.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from lightning_gpustats._util import safe_inspect

_MAX_DEPTH = 4
_MAX_PARTS = 16
_MOST_VISITS = 96
"""In one batch, to size its fields."""


class Extent(NamedTuple):
    """The shape of an array, or the length of a list that may hold an entry for each sample."""

    shape: tuple[int, ...]
    is_list: bool = False


def parts_of(item: Any) -> list[Any]:
    """Returns the first few things that a list, a tuple, a dict or a dataclass holds."""
    if type(item) is list:
        return item[:_MAX_PARTS]
    if safe_inspect.is_a(item, list):
        return list(islice(list.__iter__(item), _MAX_PARTS))
    if safe_inspect.is_a(item, tuple):
        return list(islice(tuple.__iter__(item), _MAX_PARTS))
    if (entries := safe_inspect.entries(item)) is not None:
        return list(islice(dict.values(entries), _MAX_PARTS))
    names = safe_inspect.stored(item, "__dataclass_fields__") or ()
    return [safe_inspect.stored(item, name) for name in islice(names, _MAX_PARTS)]


def field_of(batch: object, name: str) -> Any:
    """Returns the entry or the attribute of that name, or None."""
    entries = safe_inspect.entries(batch)
    return safe_inspect.stored(batch, name) if entries is None else dict.get(entries, name)


def field_names(batch: object) -> list[object]:
    entries = safe_inspect.entries(batch)
    if entries is not None:
        return list(dict.keys(entries))
    declared = (
        safe_inspect.stored(batch, "_fields") or safe_inspect.stored(batch, "__dataclass_fields__") or ()
    )
    return [*declared, *safe_inspect.attributes(batch)]


def length_of(item: Any) -> int:
    """Returns the length of a list or a tuple. 0 for anything else."""
    if safe_inspect.is_a(item, list):
        return list.__len__(item)
    return tuple.__len__(item) if safe_inspect.is_a(item, tuple) else 0


def is_strings(item: Any) -> bool:
    """Tells whether it is a list or a tuple that begins with a string."""
    return bool(length_of(item)) and safe_inspect.is_a(parts_of(item)[0], str)


def shape_of(item: Any) -> tuple[int, ...] | None:
    """Returns the shape of a tensor or another library's array.

    Of a nested tensor, only the first dimension is known.
    """
    if safe_inspect.is_a(item, Tensor):
        shape = (Tensor.size(item, 0),) if safe_inspect.stored(item, "is_nested") else Tensor.size(item)
    else:
        shape = safe_inspect.stored(item, "shape")
    if not safe_inspect.is_a(shape, tuple):
        return None
    # To compare or hash a symbolic size would fix it in the graph that is being made.
    return shape if all(type(size) is int for size in tuple.__iter__(shape)) else None


def extents_in(item: Any, depth: int = 0) -> Iterator[Extent]:
    """Yields the shapes and lengths in a batch, outermost first.

    A list of strings counts as an array, and the batch's own list is left out.
    """
    if (shape := shape_of(item)) is not None:
        if shape:
            yield Extent(shape)
    elif is_strings(item):
        yield Extent((length_of(item),))
    elif depth < _MAX_DEPTH:
        if depth and (length := length_of(item)):
            yield Extent((length,), is_list=True)
        for part in parts_of(item):
            yield from extents_in(part, depth + 1)


def elements_by_field(batch: object) -> list[int]:
    """Returns how much each field holds, however deep it lies. A list of samples is one field."""
    return list(_Sizer().fields(batch, 0))


class _Sizer:
    def __init__(self) -> None:
        self._visits_left = _MOST_VISITS

    def fields(self, item: Any, depth: int) -> Iterator[int]:
        self._visits_left -= 1
        if item is None or type(item) in (int, float, bool):
            yield 1
        elif type(item) is Tensor or safe_inspect.is_a(item, Tensor):
            yield Tensor.numel(item)
        elif type(item) in (str, bytes):
            yield len(item)
        elif (shape := shape_of(item)) is not None:
            yield math.prod(size for size in shape if type(size) is int)
        elif depth <= _MAX_DEPTH and self._visits_left > 0:
            yield from self._fields_inside(item, depth + 1)

    def _fields_inside(self, item: Any, depth: int) -> Iterator[int]:
        parts = parts_of(item) or list(islice(safe_inspect.attributes(item).values(), _MAX_PARTS))
        length = length_of(item)
        # A batch's own short list holds its fields, and a list inside it holds samples.
        if not length or (depth == 1 and length <= _MAX_PARTS // 2):
            for part in parts:
                yield from self.fields(part, depth)
            return
        sizes = [sum(self.fields(part, depth)) for part in parts if self._visits_left > 0]
        yield sum(sizes) * length // max(1, len(sizes))
