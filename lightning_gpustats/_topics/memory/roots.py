"""Where a search for memory begins. For the training thread."""

import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from traceback import walk_stack, walk_tb
from types import FrameType, ModuleType
from typing import Any

from lightning_gpustats._core.job import Loop
from lightning_gpustats._topics.memory import heap
from lightning_gpustats._topics.memory.heap import ReachedObject
from lightning_gpustats._util import frames
from lightning_gpustats._util.frame_locals import variables_of


def near(loop: Loop, error: BaseException | None) -> list[list[ReachedObject]]:
    """Returns the roots near the loop in groups, of which the earlier give the better names."""
    stack = [frame for frame, _ in walk_stack(sys._getframe(1))]  # With its own frame, it would be a cycle.
    of_calls = [*(of_error(error) if error else ()), *_locals_in(stack, frames.USER)]
    return [
        [heap.root(value, name) for name, value in loop.objects().items()],
        [*_globals_of(frames.USER), *of_calls],
        [heap.root(value, name) for name, value in loop.machinery().items()],
        list(_locals_in(_inside_the_users(stack), frames.LIBRARY)),
    ]


def _inside_the_users(stack: list[FrameType]) -> list[FrameType]:
    """Drops the calls that only started the user's program, such as a launcher's or a notebook's."""
    authors = [_author_of(frame) for frame in stack]
    outermost = max(
        (depth for depth, author in enumerate(authors) if author == frames.USER), default=len(stack)
    )
    return stack[:outermost]


def _author_of(frame: FrameType) -> str:
    return frames.author_of(frame.f_code.co_filename, str(frame.f_globals.get("__name__")))


def of_error(error: BaseException) -> list[ReachedObject]:
    """Returns the variables of the calls that it has ended, outermost first."""
    return list(_locals_in((frame for frame, _ in walk_tb(error.__traceback__)), frames.USER, frames.LIBRARY))


def far() -> list[ReachedObject]:
    """Returns what libraries keep for themselves."""
    return [*_globals_of(frames.LIBRARY), *_globals_of(frames.PLUMBING)]


def _globals_of(author: str) -> Iterator[ReachedObject]:
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType) or name.startswith("lightning_gpustats"):
            continue
        namespace: dict[str, Any] = ModuleType.__getattribute__(module, "__dict__")
        file = namespace.get("__file__")
        is_script = name == "__main__"  # A notebook's has no file.
        if not (is_script or type(file) is str):
            continue
        if (frames.USER if is_script else frames.author_of(str(file), name)) != author:
            continue
        home = os.path.basename(file) if author == frames.USER and file else name
        yield from heap.variables(namespace, f"a global of {home}")


def _locals_in(stack: Iterable[FrameType], *authors: str) -> Iterator[ReachedObject]:
    for frame in stack:
        code = frame.f_code
        is_function = code.co_flags & inspect.CO_OPTIMIZED
        if _author_of(frame) not in authors:
            continue
        file = os.path.basename(code.co_filename)
        if not is_function:  # Such as a script that runpy or a notebook runs.
            yield from heap.variables(frame.f_globals, f"a global of {file}")
        else:
            yield from heap.variables(variables_of(frame), f"a local of {code.co_name}() in {file}")
