"""Tells a stack that has left torch from one that does the model's work."""

import functools
import io
import re
import socket
import sys
import threading
from collections.abc import Sequence
from operator import methodcaller
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import NamedTuple

import numpy
import torch

from lightning_gpustats._private_api import bytecode, stack_signs
from lightning_gpustats._util import frames, safe_inspect
from lightning_gpustats._util.frames import Frame

_MAY_CALL_TORCH = ("builtins", "_operator", "_functools", "itertools")
"""As `sum(losses)` and `float(loss)` do."""
_BUILT_INS_OF_HOST_WORK = ("sorted", "set", "frozenset", "print", "open")


def is_outside(stack: Sequence[Frame]) -> bool:
    """Tells whether a stack has left torch. The stack is listed innermost first."""
    return _runs_other_code(stack) and not any(map(_is_in_custom_operation, stack))


def _runs_other_code(stack: Sequence[Frame]) -> bool:
    # Python's own library works for whoever has called it.
    caller = next((frame for frame in stack if not _is_pythons(frame)), None)
    if caller is None:
        return False
    author = frames.author_of(caller.file, caller.module)
    if caller.module == stack_signs.SERIALIZATION:
        return True
    if author == frames.PLUMBING:
        # As in self.log. Lightning's own loop around the step is the same for everyone.
        is_for_the_user = any(frames.author_of(frame.file, frame.module) == frames.USER for frame in stack)
        return is_for_the_user and caller.module.startswith(frames.LIGHTNING_PACKAGES)
    if author == frames.LIBRARY and not _deals_with_torch(frames.package_of(caller.module)):
        return True
    if caller is not stack[0]:
        return True
    if caller.instruction and bytecode.is_interpreting(*caller.instruction):
        return author == frames.USER  # A library of models has much Python between its operations.
    if _is_at_a_built_in_of_host_work(caller):
        return True
    package = frames.package_of(callee_of(caller).home)
    if not package and caller.instruction:
        return bytecode.method_called(*caller.instruction) in _methods_of_others()
    return bool(package) and package not in _MAY_CALL_TORCH and not _deals_with_torch(package)


def _is_at_a_built_in_of_host_work(frame: Frame) -> bool:
    if frame.instruction is None:
        return False
    callee = ".".join(bytecode.global_callee(*frame.instruction))
    if callee not in _BUILT_INS_OF_HOST_WORK:
        return False
    return "torch" not in bytecode.globals_in_call(*frame.instruction)  # As in `key=torch.logdet`.


def may_work_on_arrays(stack: Sequence[Frame]) -> bool:
    """Tells whether a stack stands at an operation that may be NumPy's as well as torch's.

    `a @ b` and `a.argsort()` look the same for both, and another thread's variables cannot be read safely.
    So the sign is that the function, or one of its nearest callers, is seen to have an array.
    """
    if not stack or not _suits_arrays(stack[0]):
        return False
    return any(map(_has_an_array, stack)) and not any(map(_is_in_custom_operation, stack))


def _suits_arrays(frame: Frame) -> bool:
    if frame.instruction is None or frames.author_of(frame.file, frame.module) == frames.PLUMBING:
        return False
    if bytecode.is_operator(*frame.instruction):
        return True
    is_a_modules_function = bool(callee_of(frame).home)  # As `torch.sum` is.
    return not is_a_modules_function and bytecode.method_called(*frame.instruction) in vars(numpy.ndarray)


def _has_an_array(frame: Frame) -> bool:
    """Tells whether the function calls `.numpy()` or reads a global array.

    To use NumPy is no such sign: healthy steps draw one number from it, as mixup does.
    """
    if frame.instruction is None or frames.author_of(frame.file, frame.module) == frames.PLUMBING:
        return False
    code, _ = frame.instruction
    if "numpy" in bytecode.attributes_read(code):
        return True
    module = sys.modules.get(frame.module)
    names = bytecode.globals_read(code) if module else ()
    return any(issubclass(_type_of(module, name), numpy.ndarray) for name in names)


def _is_in_custom_operation(frame: Frame) -> bool:
    if frame.module.startswith(stack_signs.CUSTOM_OPERATIONS):
        return True
    # From torch 2.16 on, a custom Function's forward has no frame of torch's above it.
    return frame.function == "forward" and _is_in_custom_forward(frame.file, frame.number)


@functools.lru_cache(maxsize=1024)
def _is_in_custom_forward(file: str, number: int) -> bool:
    kinds: list[type] = [torch.autograd.Function]
    while kinds:
        kind = kinds.pop()
        kinds += type.__subclasses__(kind)
        forward = safe_inspect.members_of(kind).get("forward")
        while type(forward) in (staticmethod, FunctionType):
            code = forward.__code__ if type(forward) is FunctionType else None
            if code and code.co_filename == file and any(line == number for _, _, line in code.co_lines()):
                return True
            forward = getattr(forward, "__wrapped__", None)  # As under torch.amp.custom_fwd.
    return False


def shows_tensors(stack: Sequence[Frame]) -> bool:
    """Tells whether it prints or charts tensors. On a GPU, that is mostly a wait for their values."""
    return any(frame.module.startswith(stack_signs.SHOWING_TENSORS) for frame in stack)


@functools.cache
def _methods_of_others() -> frozenset[str]:
    """Returns the names of the methods in C that files, sockets, texts and arrays have, and torch has not."""
    others = (io.BufferedRandom, socket.socket, type(threading.Lock()), re.Pattern, str, list, numpy.ndarray)
    torchs = (torch, torch.Tensor, torch.nn.functional, torch.nn.Module, torch.distributed)
    names = {name for kind in others for name in dir(kind)}
    return frozenset(names.difference(*map(dir, torchs)))


def _is_pythons(frame: Frame) -> bool:
    is_plumbing = frames.author_of(frame.file, frame.module) == frames.PLUMBING
    return is_plumbing and frames.package_of(frame.module) in sys.stdlib_module_names


def _deals_with_torch(package: str) -> bool:
    if package in sys.stdlib_module_names:
        return False
    # A package that is one compiled file cannot show it, and is most often an operation written in C++.
    is_compiled = str(safe_inspect.attributes(sys.modules.get(package)).get("__file__")).endswith(
        (".so", ".pyd")
    )
    return is_compiled or package in frames.FRAMEWORKS or _has_imported_torch(package, len(sys.modules))


@functools.lru_cache(maxsize=256)
def _has_imported_torch(package: str, modules_imported: int) -> bool:
    """Tells whether a package has imported torch.

    A package may import torch late, so the answer holds only until the next import.
    """
    submodules = filter(methodcaller("startswith", f"{package}."), list(sys.modules))
    return any(map(frames.imports_torch, [package, *submodules]))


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


def _type_of(module: object, name: str) -> type:
    """Returns the type of a module's attribute.

    No bytecode runs while the value is held, so a tensor of the user's is never freed on this thread.
    """
    (kind,) = map(type, map(methodcaller("get", name), [safe_inspect.attributes(module)]))
    return kind
