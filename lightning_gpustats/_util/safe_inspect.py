"""Reads the user's objects without running the user's code.

A property, a `__getattr__` or a Mapping's `__getitem__` may load a file or draw random numbers. So only what
is stored is read, and what would have to be computed counts as absent.
"""

import gc
from collections import UserDict, namedtuple
from collections.abc import Callable, Mapping
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

_NAMED_TUPLE_FIELD = type(vars(namedtuple("Probe", "field"))["field"])
_BUILT_IN_READERS = (GetSetDescriptorType, MemberDescriptorType, _NAMED_TUPLE_FIELD)
# Their batches tell their size by a property that only looks a number up.
_TRUSTED_LIBRARIES = ("torch_geometric", "tensordict")
_NOTHING: dict[Any, Any] = {}

# These read a class past its metaclass, whose code even `kind.__name__` or `kind in kinds` would run.
bases_of: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
members_of: Callable[[type], Mapping[str, Any]] = vars(type)["__dict__"].__get__
name_of: Callable[[type], str] = vars(type)["__name__"].__get__
full_name_of: Callable[[type], str] = vars(type)["__qualname__"].__get__
_module_of = vars(type)["__module__"].__get__


def module_of(kind: type) -> str:
    try:
        module = _module_of(kind)
    except AttributeError:  # A class that was made outside any module.
        return ""
    return module if type(module) is str else ""


def declares(kind: type, name: str) -> bool:
    """Tells whether it or a base has a member of that name."""
    return any(name in members_of(base) for base in bases_of(kind))


def is_a(value: object, kinds: Any) -> bool:
    """Does what isinstance does, which would ask a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def instances_of(kinds: set[Any]) -> list[Any]:
    """Returns the instances of exactly these classes.

    Blocks for one pass over Python's objects, of which it misses the frozen.
    """
    wanted = set(map(id, kinds))
    return [each for each in gc.get_referrers(*kinds) if id(type(each)) in wanted] if kinds else []


def stored(owner: object, name: str) -> Any:
    """Returns the attribute of that name. None where there is none, or where only code could give it."""
    kind: type = type(owner)
    declared = _in_class(kind, name)
    if is_a(declared, _BUILT_IN_READERS) or _is_trusted_property(declared):
        try:
            return declared.__get__(owner, kind)
        except AttributeError:  # An empty slot.
            return None
    # A property comes before the instance's own value.
    if declared is not None and declares(type(declared), "__set__"):
        return None
    own = attributes(owner)
    if dict.__contains__(own, name):  # An object may be its own __dict__.
        return dict.__getitem__(own, name)
    return None if declared is None or declares(type(declared), "__get__") else declared


def attributes(owner: object) -> dict[str, Any]:
    """Returns the instance's own. Do not change them."""
    kind: type = type(owner)
    reader = _in_class(kind, "__dict__")
    own = reader.__get__(owner, kind) if is_a(reader, _BUILT_IN_READERS) else None
    return own if is_a(own, dict) else _NOTHING  # type: ignore[return-value]


def entries(container: object) -> dict[Any, Any] | None:
    """Returns the dict in a dict, a UserDict or a BatchEncoding. Read it through `dict`'s own methods."""
    if is_a(container, dict):
        return container  # type: ignore[return-value]
    if type.__subclasscheck__(UserDict, type(container)) and is_a(data := stored(container, "data"), dict):
        return data  # type: ignore[no-any-return]
    return None


def _in_class(kind: type, name: str) -> Any:
    for base in bases_of(kind):
        members = members_of(base)
        if name in members:
            return members[name]
    return None


def _is_trusted_property(declared: object) -> bool:
    return type(declared) is property and str(getattr(declared.fget, "__module__", "")).startswith(
        _TRUSTED_LIBRARIES
    )
