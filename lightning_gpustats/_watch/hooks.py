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
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from lightning_gpustats._base.notices import Guard
from lightning_gpustats._base.patch import FunctionWrapper
from lightning_gpustats._records.phases import CHECKPOINT
from lightning_gpustats._watch.job import fabric_wrappers
from lightning_gpustats._watch.tracker import Tracker

Function = Callable[..., Any]

_listeners: dict[int, "Hooks"] = {}
"""By thread."""
_optimizer_hooks = ExitStack()
"""One pair serves all threads. To add or remove another while a thread runs the hooks would end its step."""
_changing = threading.RLock()


def _after_fork() -> None:
    """A DataLoader worker inherits the hooks, and must place no marks."""
    global _changing
    _changing = threading.RLock()
    _listeners.clear()
    _optimizer_hooks.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _uncompiled(function: Function) -> Function:
    """After a graph break Dynamo compiles each frame that it meets. This one it skips, but no callee."""
    skip_code(function.__code__)
    return function


@_uncompiled
def _before_step(optimizer: object, args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling() or (hooks := _listeners.get(threading.get_ident())) is None:
        return None
    return hooks.tell(hooks.begin_optimizer, optimizer, args, kwargs)


@_uncompiled
def _after_step(optimizer: object, args: Any, kwargs: Any) -> None:
    if not is_dynamo_compiling() and (hooks := _listeners.get(threading.get_ident())):
        hooks.tell(hooks.tracker.end_optimizer, optimizer)


def _only_torch_sees_closure(optimizer: Any) -> bool:
    """Whether this is torch's LBFGS, which works between calls of its closure, and has no hook but ours."""
    if type(optimizer) is not torch.optim.LBFGS:
        return False
    hooks = [
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
        *_global_optimizer_pre_hooks.values(),
        *_global_optimizer_post_hooks.values(),
    ]
    return all(hook is _before_step or hook is _after_step for hook in hooks)


class Hooks:
    def __init__(self, tracker: Tracker, guard: Guard) -> None:
        self.tracker = tracker
        self._guard = guard
        self._undo = ExitStack()
        self._thread = threading.get_ident()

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
        tracker = self.tracker
        with _changing:
            if not _listeners:
                _optimizer_hooks.enter_context(register_optimizer_step_pre_hook(_before_step))
                _optimizer_hooks.enter_context(register_optimizer_step_post_hook(_after_step))
            _listeners[self._thread] = self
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
        with _changing:
            if _listeners.get(self._thread) is self:
                del _listeners[self._thread]
            if not _listeners:
                _optimizer_hooks.close()
        self._undo.close()

    def begin_optimizer(self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Gives the step's new arguments, or None. `args` begins with the optimizer."""
        tracker = self.tracker
        tracker.begin_optimizer()
        closure = kwargs.get("closure", args[1] if len(args) == 2 else None)
        if not callable(closure):
            return None
        if not _only_torch_sees_closure(optimizer):
            tracker.expect_closure()
            return None
        timing = self._around(lambda *_: tracker.begin_closure(), lambda *_: tracker.end_closure())
        return (optimizer,), {"closure": functools.partial(timing, closure)}

    def _phase(self, owner: object, name: str, phase: str) -> None:
        begin = self.tracker.begin_phase
        end = self.tracker.end_phase
        self._wrap(owner, name, lambda *_: begin(phase), lambda is_done, *_: end(is_done))

    def _wrap(self, owner: object, name: str, before: Function | None, after: Function | None) -> None:
        patch = FunctionWrapper(owner, name, self._around(before, after))
        self._undo.callback(patch.remove)
        skip_code(patch.code)

    def _around(self, before: Function | None, after: Function | None) -> Function:
        """`before` gets the arguments and keywords. `after` gets whether the call returned, then those."""
        tell = self.tell

        @_uncompiled
        def wrapper(original: Function, /, *args: Any, **kwargs: Any) -> Any:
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

        return wrapper
