"""What a stack is doing, read from the frames of torch, Lightning and torchmetrics in it."""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from lightning_gpustats._core.sampling.global_names import callee_of
from lightning_gpustats._private_api import stack_signs
from lightning_gpustats._records import stacks
from lightning_gpustats._util import frames
from lightning_gpustats._util.frames import Frame, MethodOwner

_BY_PRECEDENCE = tuple(dict.fromkeys(sign.activity for sign in stack_signs.ACTIVITIES))
_MOST_ABOVE_COLLECT = 4
"""Frames to search for gc.collect(). It gives up the GIL only in a finalizer, a few frames further in."""

Namer = Callable[[MethodOwner], str | None]


class Sighting(NamedTuple):
    activity: str
    """One of those in `_records.stacks`, or empty."""
    line: frames.Line | None
    """The one to blame."""
    call: str = ""
    """The known call that this line is inside."""


def describe(stack: Sequence[Frame], name_loader: Namer, name_metric: Namer = lambda _: None) -> Sighting:
    """Tells what a stack is doing, and at which line.

    `name_loader` is asked about a loader or its iterator.
    """
    for depth, frame in enumerate(stack[:_MOST_ABOVE_COLLECT]):
        if _calls_collect(frame):
            return Sighting(stacks.GC_COLLECT, frames.blame(stack[depth:]))
    depths = _outermost_depths(stack)
    activity = next((each for each in _BY_PRECEDENCE if each in depths), "")
    if not activity:
        return Sighting("", frames.blame(stack))
    depth = depths[activity]
    receiver = stack[depth].receiver
    if activity == stacks.SYNC_DIST:  # The call of self.log is to blame, and not what it calls.
        return Sighting(activity, frames.blame(stack[depth:]))
    if activity == stacks.METRIC and stacks.COLLECTIVE in depths:  # It may only wait for a later rank.
        return Sighting(stacks.COLLECTIVE, frames.blame(stack))
    if activity == stacks.METRIC and receiver:
        return _describe_metric(stack, depth, receiver, name_metric(receiver))
    if activity == stacks.LOADER:  # A loop's own `for batch in ...` is not what makes its loader slow.
        return _describe_loader(stack[:depth], name_loader(receiver) if receiver else None)
    return Sighting(activity, frames.blame(stack))


def _calls_collect(frame: Frame) -> bool:
    """Tells whether the frame calls `gc.collect`.

    Looking a callee up disassembles its caller. The frameworks are large, and use no alias for it.
    """
    if frames.is_plumbing(frame):
        names = frame.instruction[0].co_names if frame.instruction else ()
        if "collect" not in names:
            return False
    return callee_of(frame) == ("gc", "collect")


@functools.lru_cache(maxsize=4096)
def _activity_of(module: str, function: str) -> str | None:
    for sign in stack_signs.ACTIVITIES:
        if module.endswith(sign.module) and (not sign.functions or function in sign.functions):
            return sign.activity
    return None


def _outermost_depths(stack: Sequence[Frame]) -> dict[str, int]:
    """Returns the depth of the outermost frame of each activity that the stack shows."""
    depths = {}
    for depth, frame in enumerate(stack):
        activity = _activity_of(frame.module, frame.function)
        if activity and (activity != stacks.METRIC or _is_users_metric(frame.receiver)):
            depths[activity] = depth
    if stacks.COLLECTIVE not in depths:  # Without one, self.log only keeps its books.
        depths.pop(stacks.SYNC_DIST, None)
    return depths


def _is_users_metric(receiver: MethodOwner | None) -> bool:
    return receiver is not None and receiver.kind.__name__ != stack_signs.LOGGED_VALUE


def _describe_metric(stack: Sequence[Frame], depth: int, metric: MethodOwner, name: str | None) -> Sighting:
    call = next((method for method in ("compute", "update") if method in metric.variables), "forward")
    line = frames.blame(stack)
    if line and "torchmetrics" in line[0]:  # Show the line that calls the metric, and not its insides.
        line = frames.blame(stack[max(0, depth - 1) :])
    return Sighting(f"{stacks.METRIC}{name or metric.kind.__name__}.{call}()", line)


def _describe_loader(inside: Sequence[Frame], index: str | None) -> Sighting:
    line = frames.blame(inside)
    if _is_in_sampler(inside):
        return Sighting(stacks.SAMPLER, line)
    return Sighting(f"{stacks.LOADER}{index}" if index else "", line)


def _is_in_sampler(stack: Sequence[Frame]) -> bool:
    return any(
        frame.function in ("__iter__", "__next__")
        and caller.function in stack_signs.CALLERS_OF_SAMPLER
        and caller.module == stack_signs.DATA_LOADER
        for frame, caller in pairwise(stack)
    )
