"""A walk through Python's objects, which gives each a name that the user can search for.

It runs none of their code: it reads only what is stored. It starts from named roots, and not from the
collector's list of all objects, which holds half-built tuples of other threads and lacks frozen objects.
"""

import functools
import gc
import io
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, GetSetDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy
from torch import Tensor

from lightning_gpustats._private_api import tensors
from lightning_gpustats._util import frames, safe_inspect

CONTAINERS: tuple[Any, ...] = (list, dict, deque, set, tuple)
ARRAYS = (Tensor, numpy.ndarray, bytearray, io.BytesIO)
_SIZED = CONTAINERS + ARRAYS
_UNTRACKED = (dict, *ARRAYS)
"""These may grow though the collector does not follow them, as a dict of arrays does."""
_PLAIN_KINDS = (int, float, bool, str, bytes, type(None), CodeType, BuiltinFunctionType, GetSetDescriptorType)
_PLAIN = frozenset(map(id, (*_PLAIN_KINDS, property)))
"""They hold nothing that can grow. By id, since to hash a class may run its metaclass's code."""

_MOST_ITEMS = 64
"""Of a longer container, only a few are looked into."""
_FEW = 4
_LONGEST_NAME = 5


class ReachedObject(NamedTuple):
    """An object, and the way to it."""

    value: Any
    key: int
    """A hash of the path from the root, which stays the same from walk to walk."""
    name: str = ""
    """Of the attribute or the variable. Empty for an item of its parent."""
    parent: "ReachedObject | None" = None
    scope: str | None = None
    """Where a root is defined, as in "a global of train.py". None for other objects."""


def root(value: object, name: str, scope: str = "") -> ReachedObject:
    return ReachedObject(value, hash((name, scope)), name, None, scope)


def named_spot(spot: ReachedObject) -> ReachedObject:
    """Returns the nearest on the way that has a name."""
    while not spot.name and spot.parent:
        spot = spot.parent
    return spot


def name_of(spot: ReachedObject) -> tuple[str, str]:
    """Returns its name, as in "module.outputs", and its scope.

    A long way is cut to its last class and attribute.
    """
    names = [spot.name]
    first = spot
    while first.scope is None and first.parent:
        first = first.parent
        names.append(first.name)
    names = [name for name in reversed(names) if name]
    holder = named_spot(spot).parent
    if len(names) <= _LONGEST_NAME or holder is None:
        return ".".join(names), first.scope or ""
    kind = type(holder.value)
    return f"{safe_inspect.name_of(kind)}.{names[-1]}", f"in {safe_inspect.module_of(kind)}"


def container_type(value: object) -> Any:
    """Returns the built-in container that it is, or None."""
    kind = type(value)
    if not issubclass(kind, CONTAINERS):
        return None
    return next(container for container in CONTAINERS if issubclass(kind, container))


def latest_items(value: Any, most: int) -> list[Any]:
    """Returns a container's, newest first.

    One call takes them, so that no other thread changes it meanwhile.
    """
    base = container_type(value)
    if base is dict:
        return list(itertools.islice(reversed(dict.values(value)), most))
    if base in (tuple, set):
        return list(itertools.islice(base.__iter__(value), most))
    return list(itertools.islice(base.__reversed__(value), most)) if base else []


class Walk:
    """One walk through the objects.

    Its budget is a number of objects, so that a busy machine finds as much as an idle one.
    """

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        """By id. They are kept, so that no id is used again before the walk ends."""
        self._waiting: deque[ReachedObject] = deque()
        self._enters_libraries = False

    def through(
        self, roots: Iterable[ReachedObject], most_objects: int, *, enters_libraries: bool = False
    ) -> list[ReachedObject]:
        """Returns the containers and arrays behind these roots that it has not yet given, nearest first.

        Without `enters_libraries`, it stays out of the classes and functions that are not the user's.
        """
        self._enters_libraries = enters_libraries
        for spot in roots:
            if self._is_wanted(spot.value):
                self._waiting.append(spot)
        found = []
        for _ in range(most_objects):
            if not self._waiting:
                break
            spot = self._waiting.popleft()
            kind = type(spot.value)
            if issubclass(kind, _SIZED):
                found.append(spot)
            if kind is FunctionType:
                self._add_variables_of_function(spot.value)
            elif issubclass(kind, type):
                self._add_variables_of_class(spot.value)
            elif not issubclass(kind, ARRAYS):
                self._add_parts(spot)
        self._waiting.clear()
        return found

    def _is_wanted(self, value: Any) -> bool:
        """Tells whether it is new, and may lead to something that grows."""
        kind = type(value)
        if id(kind) in _PLAIN or id(value) in self._seen:
            return False
        if kind is FunctionType:
            keeps_something = value.__closure__ or value.__defaults__ or value.__dict__
            if not (keeps_something and self._may_enter(str(value.__module__))):
                return False
        elif issubclass(kind, type):
            if not self._may_enter(safe_inspect.module_of(value)):
                return False
        elif issubclass(kind, ModuleType) or not (gc.is_tracked(value) or issubclass(kind, _UNTRACKED)):
            return False
        self._seen[id(value)] = value
        return True

    def _may_enter(self, module: str) -> bool:
        return not frames.is_the_monitors(module) and (self._enters_libraries or _is_users(module))

    def _add_root(self, value: object, name: str, scope: str) -> None:
        if self._is_wanted(value):
            self._waiting.append(root(value, name, scope))

    def _add_variables_of_class(self, kind: type) -> None:
        for name, value in list(safe_inspect.members_of(kind).items()):
            if type(name) is str and not name.startswith("__") and self._is_wanted(value):
                owner = safe_inspect.full_name_of(kind)
                self._waiting.append(root(value, f"{owner}.{name}", f"in {safe_inspect.module_of(kind)}"))

    def _add_variables_of_function(self, function: FunctionType) -> None:
        name = function.__qualname__
        code = function.__code__
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            for contents in gc.get_referents(cell):  # An empty cell has none.
                self._add_root(contents, variable, f"in the closure of {name}")
        last_first = code.co_varnames[: code.co_argcount][::-1]
        for argument, default in zip(last_first, (function.__defaults__ or ())[::-1], strict=False):
            self._add_root(default, argument, f"a default argument of {name}")
        for attribute, value in list(function.__dict__.items()):
            self._add_root(value, f"{name}.{attribute}", "")

    def _add_parts(self, spot: ReachedObject) -> None:
        value = spot.value
        kind = type(value)
        attributes: dict[Any, Any] = {}
        if kind is not container_type(value):
            if frames.is_the_monitors(safe_inspect.module_of(kind)):
                return
            attributes = safe_inspect.attributes(value)
            for name, part in _named_parts(attributes):
                if type(name) is str and self._is_wanted(part):
                    self._waiting.append(ReachedObject(part, hash((spot.key, name)), name, spot))
        for place, part in _unnamed_parts(value, attributes):
            if self._is_wanted(part):
                self._waiting.append(ReachedObject(part, hash((spot.key, place)), "", spot))


def variables(namespace: dict[Any, Any], scope: str) -> Iterator[ReachedObject]:
    for name, value in list(dict.items(namespace)):
        if id(type(value)) not in _PLAIN and type(name) is str and not name.startswith("__"):
            yield root(value, name, scope)


@functools.lru_cache(maxsize=8192)
def _is_users(module: str) -> bool:
    file = safe_inspect.attributes(sys.modules.get(module)).get("__file__")
    return module == "__main__" or (type(file) is str and frames.author_of(file, module) == frames.USER)


def _named_parts(attributes: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """Returns the parts of an object that have names. A module's layers are named as its attributes are."""
    parts = list(dict.items(attributes))
    layers: Any = dict.get(attributes, tensors.LAYERS_ATTRIBUTE)
    if issubclass(type(layers), dict):
        return [*(part for part in parts if part[1] is not layers), *dict.items(layers)]
    return parts


def _unnamed_parts(value: Any, attributes: dict[Any, Any]) -> Iterable[tuple[object, object]]:
    """Returns each with something that tells it from the others."""
    base = container_type(value)
    if base is None:  # Such as an iterator, a bound method, or an object with slots.
        return enumerate([each for each in gc.get_referents(value) if each is not attributes][:_MOST_ITEMS])
    if base.__len__(value) > _MOST_ITEMS:
        return enumerate(latest_items(value, _FEW))
    if base is dict:
        entries = enumerate(list(dict.items(value)))
        return [
            (key if type(key) is str or type(key) is int else place, item) for place, (key, item) in entries
        ]
    return enumerate(list(base.__iter__(value)))
