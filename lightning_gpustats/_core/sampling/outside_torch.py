"""Tells a stack that has left torch from one that does the model's work."""

import functools
import io
import queue
import re
import socket
import sys
import threading
from collections.abc import Sequence
from operator import methodcaller
from types import FunctionType

import numpy
import torch

from lightning_gpustats._core.sampling.global_names import callee_of, home_of
from lightning_gpustats._private_api import bytecode, stack_signs
from lightning_gpustats._util import frames, safe_inspect
from lightning_gpustats._util.frames import Frame

_MAY_CALL_TORCH = ("builtins", "_operator", "_functools", "itertools")
"""As `sum(losses)` and `float(loss)` do."""
_BUILT_INS_OF_IO = ("print", "open")
_BUILT_INS_THAT_COLLECT = ("sorted", "set", "frozenset")
_MODULES_THAT_WAIT = ("threading", "selectors")
_KINDS_THAT_WAIT: tuple[type, ...] = (
    io.BufferedRandom,
    socket.socket,
    type(threading.Lock()),
    queue.SimpleQueue,
)
_KINDS_THAT_COMPUTE: tuple[type, ...] = (re.Pattern, str, list, numpy.ndarray)


def is_outside(stack: Sequence[Frame]) -> bool:
    """Tells whether a stack has left torch. The stack is listed innermost first."""
    return _runs_other_code(stack) and not any(map(is_in_custom_operation, stack))


def may_await_a_thread(stack: Sequence[Frame]) -> bool:
    """Tells whether a stack may wait or poll for another thread's result, for which Python has the means."""
    if any((frame.module, frame.function) == ("threading", "start") for frame in stack):
        return False  # A new thread answers before its work, so what follows is a wait for the GIL.
    frame = stack[0]
    if frame.module in _MODULES_THAT_WAIT:
        return True
    if frame.instruction is None or bytecode.is_interpreting(*frame.instruction) or not is_outside(stack):
        return False
    if package := frames.package_of(frame.module if _is_pythons(frame) else callee_of(frame).home):
        return package in sys.stdlib_module_names
    return bytecode.method_called(*frame.instruction) in _methods_of(_KINDS_THAT_WAIT)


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
        return bytecode.method_called(*caller.instruction) in _methods_of(
            _KINDS_THAT_WAIT + _KINDS_THAT_COMPUTE
        )
    return bool(package) and package not in _MAY_CALL_TORCH and not _deals_with_torch(package)


def _is_at_a_built_in_of_host_work(frame: Frame) -> bool:
    if frame.instruction is None:
        return False
    callee = ".".join(bytecode.global_callee(*frame.instruction))
    if callee not in _BUILT_INS_THAT_COLLECT:
        return callee in _BUILT_INS_OF_IO
    # It may only be calling what it was given, as in `key=torch.logdet`.
    homes = [home_of(frame, name) or name for name in bytecode.globals_in_call(*frame.instruction)]
    return "torch" not in map(frames.package_of, homes)


def is_in_custom_operation(frame: Frame) -> bool:
    """Tells whether the frame runs an operation that someone has added to torch, which may use anything."""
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
def _methods_of(kinds: tuple[type, ...]) -> frozenset[str]:
    """Returns the names of the methods in C that these kinds have, and torch has not."""
    torchs = (torch, torch.Tensor, torch.nn.functional, torch.nn.Module, torch.distributed)
    names = {name for kind in kinds for name in dir(kind)}
    return frozenset(names.difference(*map(dir, torchs)))


def _is_pythons(frame: Frame) -> bool:
    return frames.is_plumbing(frame) and frames.package_of(frame.module) in sys.stdlib_module_names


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
