"""Hears torch's backward and optimizers on the training thread, where no loop announces them."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_gpustats._private_api import dynamo, tracing
from lightning_gpustats._private_api.access import Site
from lightning_gpustats._util.notices import Notices
from lightning_gpustats._util.patch import FunctionWrapper

Function = Callable[..., Any]
Args = tuple[Any, ...]
Keywords = dict[str, Any]
Before = Callable[[Any, Args, Keywords], object]
"""Is given the listener, and the call's arguments."""
After = Callable[[Any, Args, Keywords, bool], object]
"""Its last argument tells whether the call returned, and did not raise."""

_hearing_optimizers: dict["Hooks", tuple[Before, After]] = {}
"""It is replaced whole, so that any thread may read it."""
_optimizer_hooks = ExitStack()
"""One pair serves all threads. To add or remove another while a thread runs the hooks would end its step."""
_changing = threading.RLock()
_forks = 0


def _after_fork() -> None:
    """Silences the hooks in a forked child. A DataLoader worker inherits them, and must place no marks."""
    global _changing, _forks, _hearing_optimizers
    _changing = threading.RLock()
    _forks += 1
    _hearing_optimizers = {}
    _optimizer_hooks.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Hooks:
    def __init__(self, listener: object, notices: Notices) -> None:
        self._listener = listener
        self._notices = notices
        self._undo = ExitStack()
        self._thread: int | None = threading.get_ident()
        self._forks = _forks
        self._switch_compiler = dynamo.compiler_switch()
        for function in (Hooks.tell, _before_step, _after_step):
            dynamo.never_compile(function.__code__)

    def tell(self, action: Function, *arguments: object) -> Any:
        """Calls `action(listener, ...)`: guarded, uncompiled, on the training thread, until `remove`."""
        if is_dynamo_compiling() or threading.get_ident() != self._thread or _forks != self._forks:
            return None
        switch_compiler = self._switch_compiler
        if switch_compiler is None:
            action = torch.compiler.disable(action)
        compiler = switch_compiler(None) if switch_compiler else None
        try:
            # To compile a model, torch runs its backward and switches gradients, on tensors with no values.
            return None if tracing.is_making_a_graph() else action(self._listener, *arguments)
        except Exception as error:  # noqa: BLE001  (The guard is written out, since this runs often.)
            self._notices.failed("the monitor", error)
            return None
        finally:
            if switch_compiler:
                switch_compiler(compiler)

    def hear_optimizers(self, before: Before, after: After) -> None:
        """Has every optimizer's step call these.

        The arguments begin with the optimizer. `before` may return new ones, as torch's hooks may.
        """
        global _hearing_optimizers
        with _changing:
            if not _hearing_optimizers:
                _optimizer_hooks.enter_context(register_optimizer_step_pre_hook(_before_step))
                _optimizer_hooks.enter_context(register_optimizer_step_post_hook(_after_step))
            _hearing_optimizers = {**_hearing_optimizers, self: (before, after)}

    def wrap(self, site: Site | None, before: Before | None = None, after: After | None = None) -> None:
        if site:
            self.keep(FunctionWrapper(site.owner, site.name, self.around(before, after)))

    def keep(self, patch: FunctionWrapper) -> None:
        """Removes it with the others."""
        self._undo.callback(patch.remove)
        dynamo.never_compile(patch.code)

    def around(self, before: Before | None, after: After | None) -> Function:
        """Returns a function that makes a call of `original` between those two."""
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

    def remove(self) -> None:
        global _hearing_optimizers
        self._thread = None
        with _changing:
            _hearing_optimizers = {
                hooks: pair for hooks, pair in _hearing_optimizers.items() if hooks is not self
            }
            if not _hearing_optimizers:
                _optimizer_hooks.close()
        self._undo.close()


def _before_step(optimizer: object, args: Args, kwargs: Keywords) -> Any:
    if is_dynamo_compiling():
        return None
    new_arguments = None
    for hooks, (before, _) in _hearing_optimizers.items():
        new_arguments = hooks.tell(before, args, kwargs) or new_arguments
    return new_arguments


def _after_step(optimizer: object, args: Args, kwargs: Keywords) -> None:
    if is_dynamo_compiling():
        return
    for hooks, (_, after) in _hearing_optimizers.items():
        hooks.tell(after, args, kwargs, True)


def is_own_step_hook(hook: object) -> bool:
    return hook is _before_step or hook is _after_step


def closure_in(args: Args, kwargs: Keywords) -> Function | None:
    """Returns the closure among the arguments of an optimizer's step."""
    closure = kwargs.get("closure", args[1] if len(args) == 2 else None)
    return closure if callable(closure) else None


def is_backward(kwargs: Keywords) -> bool:
    """Tells a backward from `autograd.grad`, by the arguments of autograd's engine."""
    return bool(kwargs.get("accumulate_grad"))


def builds_a_graph(args: Args) -> bool:
    """Tells by the engine's arguments whether it has `create_graph`, as a gradient penalty does."""
    return bool(args[3])
