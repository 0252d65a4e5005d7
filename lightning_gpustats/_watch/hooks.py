"""Finds backward, the optimizer, Fabric's copy and saves, without marks in the user's loop."""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_gpustats._base.notices import Guard
from lightning_gpustats._base.patch import Patch
from lightning_gpustats._records.phases import CHECKPOINT
from lightning_gpustats._watch.job import fabric_wrappers
from lightning_gpustats._watch.tracker import Tracker

Function = Callable[..., Any]

_listeners: dict[int, "Hooks"] = {}
"""By thread. A forked DataLoader worker inherits the patches, and must place no marks."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_listeners.clear)


def _uncompiled(function: Function) -> Function:
    """After a graph break Dynamo compiles each frame that it meets. This one it skips, but no callee."""
    skip_code(function.__code__)
    return function


class Hooks:
    def __init__(self, tracker: Tracker, guard: Guard) -> None:
        self._tracker, self._guard, self._undo = tracker, guard, ExitStack()
        _listeners[threading.get_ident()] = self

    @_uncompiled
    def tell(self, action: Function, *arguments: object) -> Any:
        """Calls the tracker: guarded, uncompiled, on the training thread alone, and only until `remove`."""
        if is_dynamo_compiling() or _listeners.get(threading.get_ident()) is not self:
            return None
        compiler = set_eval_frame(None)  # What torch.compiler.disable does, at a fraction of its cost.
        try:
            with self._guard:
                return action(*arguments)
        finally:
            set_eval_frame(compiler)

    def install(self, fabric: Any) -> None:
        tracker, tell = self._tracker, self.tell

        @_uncompiled
        def before_step(optimizer: object, args: Any, kwargs: Any) -> Any:
            return None if is_dynamo_compiling() else tell(self._begin_optimizer, args, kwargs)

        @_uncompiled
        def after_step(optimizer: object, args: Any, kwargs: Any) -> None:
            if not is_dynamo_compiling():
                tell(tracker.end_optimizer, optimizer)

        self._undo.enter_context(register_optimizer_step_pre_hook(before_step))
        self._undo.enter_context(register_optimizer_step_post_hook(after_step))
        # A step that the scaler skips calls no hook of the optimizer's.
        self._wrap(
            torch.amp.GradScaler,
            "step",
            lambda *_: tracker.begin_optimizer(),
            lambda _, args, kwargs: tracker.end_optimizer(kwargs.get("optimizer") or args[1]),
        )
        # Every way to call backward ends here, and so does autograd.grad, which a forward may use.
        self._wrap(
            torch.autograd,
            "_engine_run_backward",
            lambda args, kwargs: tracker.begin_backward(args[0]) if kwargs.get("accumulate_grad") else None,
            lambda _, args, kwargs: tracker.end_backward() if kwargs.get("accumulate_grad") else None,
        )
        self._wrap(
            torch.nn.Module, "train", lambda args, kw: tracker.set_mode(kw.get("mode", all(args[1:]))), None
        )
        self._wrap(
            torch.serialization, "_save", None, lambda is_done, *_: tracker.saved() if is_done else None
        )
        if fabric:
            self._wrap(
                fabric_wrappers(fabric), "move_data_to_device", lambda a, _: tracker.begin_copy(a[0]), None
            )
            self._phase(type(fabric), "save", CHECKPOINT)
            self._phase(type(fabric), "to_device", "transfer")

    def remove(self) -> None:
        _listeners.clear()
        self._undo.close()

    def _begin_optimizer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Gives the step's new arguments, where it has a closure to time."""
        tracker = self._tracker
        tracker.begin_optimizer()
        if not callable(closure := kwargs.get("closure", args[1] if len(args) == 2 else None)):
            return None
        timed = self._around(closure, lambda *_: tracker.begin_closure(), lambda *_: tracker.end_closure())
        return (args, {**kwargs, "closure": timed}) if "closure" in kwargs else ((args[0], timed), kwargs)

    def _phase(self, owner: object, name: str, phase: str) -> None:
        begin, end = self._tracker.begin_phase, self._tracker.end_phase
        self._wrap(owner, name, lambda *_: begin(phase), lambda is_done, *_: end(is_done))

    def _wrap(self, owner: object, name: str, before: Function | None, after: Function | None) -> None:
        self._undo.callback(Patch(owner, name, self._around(getattr(owner, name), before, after)).remove)

    def _around(self, original: Function, before: Function | None, after: Function | None) -> Function:
        """`before` gets the arguments and keywords. `after` gets whether the call returned, then those."""
        tell = self.tell

        @_uncompiled
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            if before:
                tell(before, args, kwargs)
            is_done = False
            try:
                result = original(*args, **kwargs)
                is_done = True
                return result
            finally:
                if after:
                    tell(after, is_done, args, kwargs)

        return functools.wraps(original)(stand_in)
