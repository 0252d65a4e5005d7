"""Stacks as plain data, and the one line of a stack that a user would want to be shown."""

import functools
import inspect
import os
import sys
import sysconfig
import weakref
from collections.abc import Iterable, Sequence
from itertools import dropwhile, takewhile
from traceback import walk_tb
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from lightning_gpustats._util import safe_inspect

Line = tuple[str, int, str]
"""File, line number and function."""

USER = "user"
LIBRARY = "library"
PLUMBING = "plumbing"
FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities")
LIGHTNING_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
"""How the names of its modules begin."""
_STDLIB = os.path.dirname(sysconfig.__file__.removesuffix(f"{os.sep}__init__.py"))

address_of = object.__hash__
"""Tells live objects apart as `id` does. Unlike `id` it raises no audit event, so it never runs Python."""


class MethodOwner(NamedTuple):
    """The `self` of a running method. It does not keep that object alive."""

    address: int
    kind: type
    reference: "weakref.ref[Any]"
    """Call it only on the thread that owns the object, or the object may be freed on another."""
    variables: tuple[str, ...]
    """The names of the method's variables."""


class Frame(NamedTuple):
    """One call on a stack. Unlike Python's own frame, it keeps none of the call's variables alive."""

    file: str
    number: int
    """The line's, or 0 where it is not known."""
    function: str
    module: str
    receiver: MethodOwner | None = None
    instruction: tuple[CodeType, int] | None = None
    """Its code, and the offset that it stands at. Only a sampled stack's innermost frames have it."""

    @property
    def line(self) -> Line:
        return self.file, self.number, self.function


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_framework(module: str) -> bool:
    """Tells whether it is torch's, Lightning's or ours."""
    return package_of(module) in FRAMEWORKS or is_the_monitors(module)


def is_the_monitors(module: str) -> bool:
    """Tells whether a file is the monitor's own. The demo's model stands for a user's."""
    return package_of(module) == "lightning_gpustats" and "demo" not in module


@functools.lru_cache(maxsize=4096)
def imports_torch(module: str) -> bool:
    """Tells whether a library's module has torch, or one of its modules or classes, among its globals."""
    found = sys.modules.get(module)
    for value in safe_inspect.attributes(found).copy().values() if found else ():
        if issubclass(type(value), ModuleType):
            home = safe_inspect.attributes(value).get("__name__")
        else:
            home = safe_inspect.stored(value, "__module__") if issubclass(type(value), type) else None
        if type(home) is str and package_of(home) == "torch":
            return True
    return False


@functools.lru_cache(maxsize=4096)
def author_of(file: str, module: str) -> str:
    """Tells whose code this is: the USER's, a LIBRARY's, or PLUMBING (torch, Lightning, Python and us)."""
    if is_framework(module):
        return PLUMBING
    if "site-packages" in file or "dist-packages" in file:
        return LIBRARY
    is_generated = file.startswith("<") and module != "__main__"
    if is_generated or file.startswith(_STDLIB + os.sep):
        return PLUMBING
    return USER


def is_plumbing(frame: Frame) -> bool:
    return author_of(frame.file, frame.module) == PLUMBING


def inside(stack: Iterable[Frame], entry: CodeType | None) -> list[Frame]:
    """Returns the frames that were called from the innermost `entry`. Stacks are listed innermost first."""
    frames = []
    for frame in stack:
        if entry and frame.function == entry.co_name and frame.file == entry.co_filename:
            break
        frames.append(frame)
    return frames


def lines_of(function: Any) -> set[Line]:
    """Returns the lines of the Python function that a call of this enters. Empty for a built-in.

    It looks through a decorator such as `torch.no_grad`, whose lines other functions share.
    """
    while type(function) is functools.partial:
        function = function.func
    if type(function) is MethodType:
        function = function.__func__
    if type(function) is not FunctionType:
        function = safe_inspect.members_of(type(function)).get("__call__")
    if type(function) is not FunctionType:
        return set()
    code = inspect.unwrap(function, stop=lambda outer: not _is_shared_decorator(outer)).__code__
    return {(code.co_filename, number, code.co_name) for _, _, number in code.co_lines() if number}


def _is_shared_decorator(wrapper: Any) -> bool:
    author = author_of(wrapper.__code__.co_filename, str(wrapper.__globals__.get("__name__")))
    return author == PLUMBING and type(wrapper.__wrapped__) is FunctionType


def line_before(code: CodeType, offset: int) -> int:
    """Returns the line for an instruction that has none, such as the jump back to the top of a loop."""
    earlier = [line for start, _, line in code.co_lines() if line and start <= offset]
    return earlier[-1] if earlier else code.co_firstlineno


def of_error(error: BaseException, entry: CodeType | None = None) -> list[Frame]:
    """Returns the stack at which an error was raised."""
    stack = []
    for frame, number in walk_tb(error.__traceback__):
        code = frame.f_code
        number = number or line_before(code, frame.f_lasti)
        stack.append(Frame(code.co_filename, number, code.co_name, str(frame.f_globals.get("__name__", ""))))
    return inside(reversed(stack), entry)


def blame(stack: Sequence[Frame]) -> Line | None:
    """Returns the line that explains a stack: the innermost of the user's own, or else one of a library."""
    for frame in stack:
        if author_of(frame.file, frame.module) == USER:
            return frame.line if frame.number else None
    # The innermost calls that a framework has made, as of a library's sampler or data set.
    outward = dropwhile(lambda frame: author_of(frame.file, frame.module) != LIBRARY, stack)
    calls = takewhile(lambda frame: not is_framework(frame.module), outward)
    in_libraries = [
        frame for frame in calls if author_of(frame.file, frame.module) == LIBRARY and frame.number
    ]
    # Code that deals with torch is the one to change, and not the parser or the array that it calls.
    dealing_with_torch = [frame for frame in in_libraries if imports_torch(frame.module)]
    chosen = dealing_with_torch[:1] or in_libraries[-1:]
    return chosen[0].line if chosen else None


def shown(file: str) -> str:
    """Names a notebook's cell by its number, and a file under the working folder by its relative path."""
    if cell := _notebook_cell(file):
        return cell
    if not os.path.isabs(file):
        return file
    try:
        return os.path.abspath(file).removeprefix(os.getcwd() + os.sep)
    except FileNotFoundError:  # The working folder has been deleted.
        return file


def _notebook_cell(file: str) -> str:
    """Names a notebook's cell, as in "Cell In[3]". Empty for a real file."""
    ipython: Any = sys.modules.get("IPython")
    shell = ipython.get_ipython() if hasattr(ipython, "get_ipython") else None
    name_cell = getattr(getattr(shell, "compile", None), "format_code_name", None)
    return " ".join(name_cell(file) or ()) if name_cell else ""
