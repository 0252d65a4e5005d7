"""Tells what the global names in another thread's code stand for. Its variables cannot be read safely."""

import sys
from operator import methodcaller
from types import BuiltinFunctionType, ModuleType
from typing import NamedTuple

from lightning_gpustats._private_api import bytecode
from lightning_gpustats._util import frames, safe_inspect
from lightning_gpustats._util.frames import Frame


class Callee(NamedTuple):
    """The function that a frame calls. Both are empty where it is not known."""

    home: str = ""
    """The name of its module."""
    name: str = ""


def callee_of(frame: Frame) -> Callee:
    """Returns the function of an installed module that the frame calls, as far as its globals tell."""
    names = bytecode.global_callee(*frame.instruction) if frame.instruction else ()
    module = sys.modules.get(frame.module)
    if not (names and module):
        return Callee()
    for name in names[:-1]:
        if not issubclass(_type_of(module, name), ModuleType):
            return Callee()
        module = safe_inspect.attributes(module)[name]

    attributes = safe_inspect.attributes(module)
    if _type_of(module, names[-1]) is BuiltinFunctionType and attributes[names[-1]].__module__:
        function = attributes[names[-1]]
        return Callee(function.__module__, function.__name__)
    # A class or a ufunc, say. The user's own module may have imported it from anywhere.
    home = str(attributes.get("__name__"))
    is_users = frames.author_of(str(attributes.get("__file__") or "<built-in>"), home) == frames.USER
    return Callee() if is_users or len(names) == 1 else Callee(home, names[-1])


def home_of(frame: Frame, name: str) -> str:
    """Returns the module's name, for a global that is a module or a function in C. Empty for the rest."""
    kind = type_of(frame, name)
    attributes = safe_inspect.attributes(sys.modules.get(frame.module))
    if issubclass(kind, ModuleType):
        return str(safe_inspect.attributes(attributes[name]).get("__name__", ""))
    return (attributes[name].__module__ or "") if kind is BuiltinFunctionType else ""


def type_of(frame: Frame, name: str) -> type:
    """Returns the type of a global, or that of None where it is not known."""
    return _type_of(sys.modules.get(frame.module), name)


def _type_of(module: object, name: str) -> type:
    """Returns the type of a module's attribute.

    No bytecode runs while the value is held, so a tensor of the user's is never freed on this thread.
    """
    (kind,) = map(type, map(methodcaller("get", name), [safe_inspect.attributes(module)]))
    return kind
