"""Finds backward, the optimizer, Fabric's copy and saves, without marks in the user's loop."""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_gpustats._adapters.loop.tracker import Tracker
from lightning_gpustats._private_api import dynamo, tensors
from lightning_gpustats._private_api import fabric as fabric_api
from lightning_gpustats._private_api.access import Site
from lightning_gpustats._records.labels import CHECKPOINT
from lightning_gpustats._util.notices import Notices
from lightning_gpustats._util.patch import FunctionWrapper

Function = Callable[..., Any]
Args = tuple[Any, ...]
Keywords = dict[str, Any]
Before = Callable[[Tracker, Args, Keywords], object]
After = Callable[[Tracker, Args, Keywords, bool], object]
"""Its last argument tells whether the call returned, and did not raise."""

_by_thread: dict[int, "Hooks"] = {}
_optimizer_hooks = ExitStack()
"""One pair serves all threads. To add or remove another while a thread runs the hooks would end its step."""
_changing = threading.RLock()


def _after_fork() -> None:
    """A DataLoader worker inherits the hooks, and must place no marks."""
    global _changing
    _changing = threading.RLock()
    _by_thread.clear()
    _optimizer_hooks.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Hooks:
    def __init__(self, tracker: Tracker, notices: Notices) -> None:
        self._tracker = tracker
        self._notices = notices
        self._undo = ExitStack()
        self._thread = threading.get_ident()
        self._switch_compiler = dynamo.compiler_switch()

    def tell(self, action: Function, *arguments: object) -> Any:
        """Calls `action(tracker, ...)`: guarded, uncompiled, on the training thread, until `remove`."""
        if is_dynamo_compiling() or _by_thread.get(threading.get_ident()) is not self:
            return None
        switch_compiler = self._switch_compiler
        if switch_compiler is None:
            action = torch.compiler.disable(action)
        compiler = switch_compiler(None) if switch_compiler else None
        try:
            return action(self._tracker, *arguments)
        except Exception as error:  # noqa: BLE001  (The guard is written out, since this runs often.)
            self._notices.failed("the monitor", error)
            return None
        finally:
            if switch_compiler:
                switch_compiler(compiler)

    def install(self, fabric: Any) -> None:
        for function in (Hooks.tell, _before_step, _after_step):
            dynamo.never_compile(function.__code__)
        with _changing:
            if not _by_thread:
                _optimizer_hooks.enter_context(register_optimizer_step_pre_hook(_before_step))
                _optimizer_hooks.enter_context(register_optimizer_step_post_hook(_after_step))
            _by_thread[self._thread] = self
        # A step that the scaler skips calls no hook of the optimizer's.
        self._wrap(Site(torch.amp.GradScaler, "step"), _begin_scaled_step, _end_scaled_step)
        self._wrap(tensors.backward_site(), _begin_backward, _end_backward)
        self._wrap(Site(torch.nn.Module, "train"), before=_note_mode)
        self._wrap(tensors.save_site(), after=_note_save)
        if fabric:
            self._wrap(fabric_api.copy_site(fabric), before=_begin_copy)
            self._wrap(Site(type(fabric), "save"), _beginning(CHECKPOINT), _end_phase)
            self._wrap(Site(type(fabric), "to_device"), _beginning("transfer"), _end_phase)

    def remove(self) -> None:
        with _changing:
            if _by_thread.get(self._thread) is self:
                del _by_thread[self._thread]
            if not _by_thread:
                _optimizer_hooks.close()
        self._undo.close()

    def _wrap(self, site: Site | None, before: Before | None = None, after: After | None = None) -> None:
        if site:
            patch = FunctionWrapper(site.owner, site.name, self.around(before, after))
            self._undo.callback(patch.remove)
            dynamo.never_compile(patch.code)

    def around(self, before: Before | None, after: After | None) -> Function:
        """A function that makes a call of `original` between those two."""
        tell = self.tell

        def wrapper(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if before:
                tell(before, args, kwargs)
            has_returned = False
            try:
                result = original(*args, **kwargs)
                has_returned = True
                return result
            finally:
                if after:
                    tell(after, args, kwargs, has_returned)

        dynamo.never_compile(wrapper.__code__)
        return wrapper


# The optimizers' two global hooks.


def _before_step(optimizer: object, args: Args, kwargs: Keywords) -> Any:
    hooks = None if is_dynamo_compiling() else _by_thread.get(threading.get_ident())
    return hooks.tell(_begin_optimizer, hooks, args, kwargs) if hooks else None


def _after_step(optimizer: object, args: Args, kwargs: Keywords) -> None:
    hooks = None if is_dynamo_compiling() else _by_thread.get(threading.get_ident())
    if hooks:
        hooks.tell(Tracker.end_optimizer, optimizer)


def _begin_optimizer(tracker: Tracker, hooks: Hooks, args: Args, kwargs: Keywords) -> Any:
    """Gives the step's new arguments, or None. `args` begins with the optimizer."""
    tracker.begin_optimizer()
    closure = kwargs.get("closure", args[1] if len(args) == 2 else None)
    if not callable(closure):
        return None
    if not _does_only_torch_see_closure(args[0]):
        tracker.expect_closure()
        return None
    timed = hooks.around(
        lambda tracker, *_: tracker.begin_closure(), lambda tracker, *_: tracker.end_closure()
    )
    return args[:1], {"closure": functools.partial(timed, closure)}


def _does_only_torch_see_closure(optimizer: object) -> bool:
    """Whether this is torch's LBFGS, which works between calls of its closure, and has no hook but ours."""
    step_hooks = tensors.step_hooks_of(optimizer) if type(optimizer) is torch.optim.LBFGS else None
    return step_hooks is not None and all(hook is _before_step or hook is _after_step for hook in step_hooks)


# What is done before and after each wrapped call.


def _begin_scaled_step(tracker: Tracker, args: Args, kwargs: Keywords) -> None:
    tracker.begin_optimizer()


def _end_scaled_step(tracker: Tracker, args: Args, kwargs: Keywords, has_returned: bool) -> None:
    tracker.end_optimizer(kwargs.get("optimizer") or args[1])


def _begin_backward(tracker: Tracker, args: Args, kwargs: Keywords) -> None:
    if kwargs.get("accumulate_grad"):  # Otherwise it is autograd.grad, which a forward may use.
        tracker.begin_backward(args[0])


def _end_backward(tracker: Tracker, args: Args, kwargs: Keywords, has_returned: bool) -> None:
    if kwargs.get("accumulate_grad"):
        tracker.end_backward()


def _note_mode(tracker: Tracker, args: Args, kwargs: Keywords) -> None:
    tracker.set_mode(is_training=kwargs.get("mode", all(args[1:])))


def _note_save(tracker: Tracker, args: Args, kwargs: Keywords, has_returned: bool) -> None:
    if has_returned:
        tracker.saved()


def _begin_copy(tracker: Tracker, args: Args, kwargs: Keywords) -> None:
    tracker.begin_copy(args[0])


def _beginning(phase: str) -> Before:
    return lambda tracker, args, kwargs: tracker.begin_phase(phase)


def _end_phase(tracker: Tracker, args: Args, kwargs: Keywords, has_returned: bool) -> None:
    tracker.end_phase(has_returned)
