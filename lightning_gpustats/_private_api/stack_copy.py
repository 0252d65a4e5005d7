"""Copies another thread's stack without changing when anything in it is freed.

A frame object keeps its function's variables alive after the function has returned. If the watched thread
ran while we held one, a file of the user's would stay open, or an activation alive, until we let go, and its
finalizer would run on our thread.

Python switches threads only between bytecodes. So the frames are taken, read and dropped by a list of
built-in calls that is itself run by a built-in, and no bytecode runs from the first call to the last.
"""

import ast
import functools
import gc
import operator
import os
import re
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, compress, islice, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any

from lightning_gpustats._private_api.access import private
from lightning_gpustats._private_api.frame_code import code_of
from lightning_gpustats._private_api.stack_signs import BACKWARD, DATA_LOADER
from lightning_gpustats._util import frames
from lightning_gpustats._util.frames import Frame, MethodOwner

Step = Callable[[], object]

# Reading `f_locals` leaves a copy of the variables on the frame, so a later `del` would free nothing. It is
# done only in these methods of torch's DataLoader and of torchmetrics, which keep theirs until they return.
_MODULES_WITH_RECEIVER = frozenset((DATA_LOADER, "torchmetrics.metric"))
_METHODS_WITH_RECEIVER = tuple(f" {name}>" for name in ("__iter__", "__next__", "wrapped_func", "forward"))

# A frame's repr gives its place. `f_code` would too, but it calls audit hooks, which are bytecode, and
# filelock installs one as soon as a model is downloaded.
_PLACE = re.compile(r"file (?P<file>.*), line (?P<number>-?\d+), code (?P<function>.*)>", re.DOTALL)

_FRAMES_WITH_INSTRUCTION = 4

# From Python 3.12 on, the collector too runs only between bytecodes.
_COLLECTS_AS_IT_ALLOCATES = sys.version_info < (3, 12)

NOT_PYTHONS_THREADS = ("Dummy-", "pt_autograd")
"""How the name begins of a thread that Python did not start, once it has been given one."""
_MOST_ABOVE_BACKWARD = 4

_one_at_a_time = threading.Lock()
_not_autograds: set[int] = set()


@private(costs="lines of code", otherwise=())
def of_thread(thread: int, entry: CodeType | None = None, first: Sequence[Step] = ()) -> list[Frame]:
    """Returns the calls that another thread has made from `entry` on, innermost first. Empty if it has ended.

    The built-in calls in `first` come right before the copy, and the other thread cannot run in between.
    """
    if not has_gil():  # The other thread would run on while we read its frames, and CPython may then crash.
        return []
    stack = frames.inside(_copy_of(thread, first), entry)
    is_in_backward = any(frame.function == BACKWARD for frame in stack[:_MOST_ABOVE_BACKWARD])
    if is_in_backward:
        return [*_of_backward(), *stack]
    return stack


def has_gil() -> bool:
    """Tells whether this Python has a GIL.

    Free-threaded Python has none, unless an extension has switched it on.
    """
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def _copy_of(thread: int, first: Sequence[Step] = ()) -> list[Frame]:
    copy = _Copy()
    _run_without_bytecode(*copy.steps(thread), first)
    return copy.frames()


def _of_backward() -> list[Frame]:
    """Returns the stack that runs a backward.

    On a GPU, hooks, custom Functions and recomputation run on a thread of autograd's.

    That thread is not Python's own, and has frames only while it runs one of those.
    """
    stacks = [_copy_of(thread) for thread in _foreign_threads() - _not_autograds]
    return next((stack for stack in stacks if frames.blame(stack)), [])


@private(costs=None, otherwise=None)
def note_foreign_threads() -> None:
    """Notes the threads that Python did not start.

    Call it outside any backward. A thread that has frames then is none of autograd's.
    """
    global _not_autograds
    if has_gil():  # An earlier run's may have ended, and autograd's thread may have been given its id.
        _not_autograds = _foreign_threads()


def _foreign_threads() -> set[int]:
    """Returns those that run Python now, though `threading` has not started them."""
    running: list[int] = []
    _run_without_bytecode([_fill(running, chain.from_iterable(starmap(sys._current_frames, [()])))], [])
    pythons_own = [each for each in threading.enumerate() if not each.name.startswith(NOT_PYTHONS_THREADS)]
    return set(running) - {each.ident for each in pythons_own}


class _Copy:
    """The columns of one stack. Each step fills one, from lazy iterators that are built beforehand."""

    def __init__(self) -> None:
        self._held: list[FrameType] = []
        self._held_variables: list[Any] = []
        self._held_selves: list[object] = []
        self._texts: list[str] = []
        self._modules: list[object] = []
        self._has_receiver: list[bool] = []
        self._receivers: list[tuple[Any, ...]] = []
        self._codes: list[CodeType] = []
        self._offsets: list[int] = []

    def steps(self, thread: int) -> tuple[list[Step], list[Step]]:
        """Returns those that read the stack, and those that let go of it."""
        held = self._held
        selves = self._held_selves
        variables = self._held_variables

        innermost = map(methodcaller("get", thread), starmap(sys._current_frames, [()]))
        links: Iterator[Any] = chain(innermost, repeat("f_back"))
        stack = takewhile(bool, accumulate(links, getattr))
        modules = map(methodcaller("get", "__name__"), map(attrgetter("f_globals"), held))
        has_receiver = map(
            operator.and_,
            map(_MODULES_WITH_RECEIVER.__contains__, self._modules),
            map(methodcaller("endswith", _METHODS_WITH_RECEIVER), self._texts),
        )
        receivers = zip(
            map(frames.address_of, selves),
            map(type, selves),
            map(weakref.ref, selves),
            map(tuple, variables),
            strict=True,
        )
        reading = [
            _fill(held, stack),
            _fill(self._texts, map(repr, held)),
            _fill(self._modules, modules),
            _fill(self._has_receiver, has_receiver),
            _fill(variables, map(attrgetter("f_locals"), compress(held, self._has_receiver))),
            _fill(selves, map(methodcaller("get", "self", _Copy), variables)),
            _fill(self._receivers, receivers),
            _fill(self._codes, map(code_of, islice(held, _FRAMES_WITH_INSTRUCTION))),
            _fill(self._offsets, map(attrgetter("f_lasti"), islice(held, _FRAMES_WITH_INSTRUCTION))),
        ]
        return reading, [selves.clear, variables.clear, held.clear]

    def frames(self) -> list[Frame]:
        places = [text.partition(", ")[2] for text in self._texts]
        modules = [module if type(module) is str else "" for module in self._modules]
        stack = list(map(_plain_frame, places, modules))
        for depth, instruction in enumerate(zip(self._codes, self._offsets, strict=True)):
            file, number, function, module, _, _ = stack[depth]
            # Threads often switch at a loop's jump back, which has no line before Python 3.13.
            number = number or frames.line_before(*instruction)
            stack[depth] = Frame(file, number, function, module, None, instruction)
        depths = compress(range(len(stack)), self._has_receiver)
        for depth, receiver in zip(depths, starmap(MethodOwner, self._receivers), strict=True):
            stack[depth] = stack[depth]._replace(receiver=receiver)
        return stack


def _fill(column: list[Any], values: Iterable[Any]) -> Step:
    return partial(column.extend, values)


def _run_without_bytecode(reading: list[Step], letting_go: list[Step], first: Sequence[Step] = ()) -> None:
    if _COLLECTS_AS_IT_ALLOCATES:
        # A collection runs finalizers, which are bytecode. A threshold of 0 holds it off.
        thresholds: list[tuple[int, int, int]] = []
        save = _fill(thresholds, starmap(gc.get_threshold, [()]))
        restore = _fill([], starmap(gc.set_threshold, thresholds))
        reading = [save, partial(gc.set_threshold, 0), *reading]
        letting_go = [*letting_go, restore]
    reading = [*first, _one_at_a_time.acquire, *reading]
    letting_go = [*letting_go, _one_at_a_time.release]
    call = methodcaller("__call__")
    last_steps = map(call, letting_go)
    try:
        deque(chain(map(call, reading), last_steps), maxlen=0)
    finally:
        deque(last_steps, maxlen=0)  # Some are left only after an error.


@functools.lru_cache(maxsize=4096)
def _plain_frame(place: str, module: str) -> Frame:
    found = _PLACE.fullmatch(place)
    if found is None:
        raise TypeError(f"this Python describes a frame in an unknown way: {place}")
    return Frame(_unquoted(found["file"]), max(0, int(found["number"])), found["function"], module)


_unquoted = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def _after_fork() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
