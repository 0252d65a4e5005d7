"""Tells what the global names in another thread's code stand for. Its variables cannot be read safely."""

import sys
from operator import methodcaller
from types import BuiltinFunctionType, ModuleType
from typing import NamedTuple, TypeVar

from lightning_gpustats._private_api import bytecode
from lightning_gpustats._util import frames, safe_inspect
from lightning_gpustats._util.frames import Frame

T = TypeVar("T")


class Callee(NamedTuple):
    """The function that a frame calls. Its fields are empty where it is not known."""

    home: str = ""
    """The name of its module."""
    name: str = ""


def callee_of(frame: Frame) -> Callee:
    """Returns the function of an installed module that the frame calls, as far as its globals tell."""
    names = bytecode.global_callee(*frame.instruction) if frame.instruction else ()
    module = sys.modules.get(frame.module)
    if not names or module is None:
        return Callee()
    for name in names[:-1]:
        module = _attribute(module, name, ModuleType)
        if module is None:
            return Callee()

    function = _attribute(module, names[-1], BuiltinFunctionType)
    if function is not None and function.__module__:
        return Callee(function.__module__, function.__name__)
    attributes = safe_inspect.attributes(module)
    # A class or a ufunc, say. The user's own module may have imported it from anywhere.
    home = str(attributes.get("__name__"))
    is_users = frames.author_of(str(attributes.get("__file__") or "<built-in>"), home) == frames.USER
    return Callee() if is_users or len(names) == 1 else Callee(home, names[-1])


def home_of(frame: Frame, name: str) -> str:
    """Returns the module's name, for a global that is a module or a function in C. Empty for the rest."""
    module = sys.modules.get(frame.module)
    if (imported := _attribute(module, name, ModuleType)) is not None:
        return str(safe_inspect.attributes(imported).get("__name__", ""))
    function = _attribute(module, name, BuiltinFunctionType)
    return "" if function is None else function.__module__ or ""


def type_of(frame: Frame, name: str) -> type:
    """Returns the type of a global, or that of None where it is not known."""
    return _type_of(sys.modules.get(frame.module), name)


def _attribute(module: object, name: str, kind: type[T]) -> T | None:
    """Returns a module's attribute if it is of this kind."""
    if not issubclass(_type_of(module, name), kind):
        return None
    value = safe_inspect.attributes(module).get(name)
    return value if issubclass(type(value), kind) else None  # The watched thread may have just changed it.


def _type_of(module: object, name: str) -> type:
    """Returns the type of a module's attribute.

    No bytecode runs while the value is held, so a tensor of the user's is never freed on this thread.
    """
    (kind,) = map(type, map(methodcaller("get", name), [safe_inspect.attributes(module)]))
    return kind
