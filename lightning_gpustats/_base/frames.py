"""From a stack of frames to the one line that a user would want to be shown.

A frame keeps its locals alive, GPU tensors too, so nothing here keeps one.
"""

import functools
import gc
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, compress, repeat, starmap, takewhile, tee
from operator import attrgetter, methodcaller
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Any, TypeVar

T = TypeVar("T")
Line = tuple[str, int, str]
"""File, line number and function."""
Frames = Iterable[tuple[FrameType, int]]
"""Each with its line number, innermost first."""

USER, LIBRARY, PLUMBING = range(3)
FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities")
_STDLIB = os.path.dirname(sysconfig.__file__.removesuffix(f"{os.sep}__init__.py"))


@functools.lru_cache(maxsize=4096)
def _owner(file: str, module: str) -> int:
    package = module.partition(".")[0]
    if package in FRAMEWORKS or (package == "lightning_gpustats" and "demo" not in module):
        return PLUMBING
    if "site-packages" in file or "dist-packages" in file:
        return LIBRARY
    is_generated = file.startswith("<") and module != "__main__"
    return PLUMBING if is_generated or file.startswith(_STDLIB + os.sep) else USER


def module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if isinstance(name, str) else ""


def inside(frames: Frames, entry: CodeType | None) -> Iterator[tuple[FrameType, int]]:
    """Those that were called from the innermost `entry`."""
    for frame, number in frames:
        if frame.f_code is entry:
            return
        yield frame, number or _line_before(frame)


def _line_before(frame: FrameType) -> int:
    """The jump back to the top of a loop may have no line, and other threads often get the GIL just there."""
    lines = (line for start, _, line in frame.f_code.co_lines() if line and start <= frame.f_lasti)
    return [frame.f_code.co_firstlineno, *lines][-1]


def _in_one_go(items: Iterator[T]) -> list[T]:
    """Runs an iterator of built-ins with no bytecode and no collection, so no other thread runs meanwhile.

    Python 3.11 may collect garbage while it builds the object for another thread's frame. If that thread
    runs then, its frame is freed under our hands. And nobody else must ever see the collector switched off.
    """
    was_on, is_to_be_on = tee(starmap(gc.isenabled, [()]))
    off, on = starmap(gc.disable, [()]), starmap(gc.enable, compress([()], is_to_be_on))
    results: list[Any] = list(chain(was_on, off, items, on))
    return results[2 : len(results) - results[0]]


def of_thread(ident: int, entry: CodeType | None = None) -> list[tuple[FrameType, int]]:
    """Of another thread. A list of our own frames would be a cycle that keeps all their locals."""
    innermost = map(methodcaller("get", ident), starmap(sys._current_frames, [()]))
    links: Iterator[Any] = chain(innermost, repeat("f_back"))
    stack, same = tee(takewhile(bool, accumulate(links, getattr)))
    return list(inside(_in_one_go(zip(stack, map(attrgetter("f_lineno"), same), strict=True)), entry))


def local(frame: FrameType, name: str) -> object:
    """A variable in another thread's frame."""
    return _in_one_go(map(methodcaller("get", name), map(attrgetter("f_locals"), [frame])))[0]


def of_error(error: BaseException, entry: CodeType | None = None) -> list[tuple[FrameType, int]]:
    return list(inside(reversed(list(walk_tb(error.__traceback__))), entry))


def blame(frames: Frames) -> Line | None:
    """The innermost line of the user's own; failing that, of a library other than torch and Lightning."""
    library = None
    for frame, number in frames:
        code = frame.f_code
        owner = _owner(code.co_filename, module_of(frame))
        if owner == USER:
            return code.co_filename, number, code.co_name
        if owner == LIBRARY and library is None:
            library = code.co_filename, number, code.co_name
    return library


def shown(file: str) -> str:
    """A notebook's cell by its number, and a path relative to the working folder where it lies under that."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if cell := getattr(getattr(shell, "compile", None), "format_code_name", lambda file: None)(file):
        return " ".join(cell)
    try:
        return os.path.abspath(file).removeprefix(os.getcwd() + os.sep) if os.path.isabs(file) else file
    except FileNotFoundError:  # The working folder has been deleted.
        return file
