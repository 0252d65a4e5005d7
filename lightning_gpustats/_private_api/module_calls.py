"""The method that every call of an nn.Module goes through."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from lightning_gpustats._private_api import dynamo
from lightning_gpustats._private_api.access import Site, private, site
from lightning_gpustats._util.patch import Patch, SelfAwarePatch

Listener = Callable[[Any, Callable[[], Any], object], Any]
"""Is given the module, a function that makes the call, and the call's arguments."""
COMPILED_CALL = "_compiled_call_impl"
"""Where `module.compile()` puts what it calls in place of that method. Copies and pickles leave it out."""
_NO_GRAPH_TASK = -1


@private(costs="time by module", otherwise=None)
def call_site() -> Site:
    return site(torch.nn.Module, "_call_impl")


@private(costs=None, otherwise=False)
def is_in_backward() -> bool:
    """Tells whether this thread is running a node of autograd's."""
    return bool(torch._C._current_graph_task_id() != _NO_GRAPH_TASK)


@private(costs=None, otherwise=None)
def _graph_task_reader() -> Callable[[], int] | None:
    """Returns the built-in behind `is_in_backward`, for code that must call no Python."""
    return torch._C._current_graph_task_id


def on_any_thread(
    place: Site, wrapper: Callable[..., Any], is_wanted: Callable[[], bool] = lambda: True
) -> Patch:
    """Has `wrapper(original, ...)` called on any thread that `is_wanted`. Autograd has threads of its own.

    Not inside a compiled function, even where that runs uncompiled. Dynamo would make a graph of the wrapper.
    """
    return SelfAwarePatch(*place, lambda patch: _stand_in_for(patch, wrapper, is_wanted))


def _stand_in_for(patch: Patch, wrapper: Callable[..., Any], is_wanted: Callable[[], bool]) -> Any:
    switch_compiler = dynamo.compiler_switch() if _is_dynamo_loaded() else None

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or patch.thread is None:
            return patch.original(*args, **kwargs)
        if switch_compiler and (compiler := switch_compiler(None)) is not None:
            switch_compiler(compiler)
            return patch.original(*args, **kwargs)
        if not is_wanted():
            return patch.original(*args, **kwargs)
        return wrapper(patch.original, *args, **kwargs)

    if switch_compiler:
        dynamo.never_compile(stand_in.__code__)
    return stand_in


def _is_dynamo_loaded() -> bool:
    return "torch._dynamo.eval_frame" in sys.modules


class _MethodOfTraining:
    """Is `stand_in` on the training thread and inside a backward, and the method that it replaces elsewhere.

    Modules nest, so a stand-in on another stack would add a frame at each level, and might overflow it.
    """

    # Slots, since `functools.wraps` copies the dict of another run's method over this one's.
    __slots__ = ("__dict__", "_graph_task", "_patch", "_stand_in", "_training_thread")

    __call__ = property(attrgetter("_stand_in"))
    """For whoever takes the method from the class, to wrap it."""

    def __init__(self, patch: Patch, stand_in: Any, training_thread: int) -> None:
        self._patch: Any = patch
        self._stand_in = stand_in
        self._training_thread = training_thread
        self._graph_task = _graph_task_reader()
        if _is_dynamo_loaded():
            dynamo.never_compile(_MethodOfTraining.__get__.__code__)

    def __get__(self, module: object, kind: type | None = None) -> Any:
        # It calls no Python function, since Dynamo would compile that after a graph break.
        if module is None:
            return self
        runs_a_node = self._graph_task is not None and self._graph_task() != _NO_GRAPH_TASK
        is_training = runs_a_node or threading.get_ident() == self._training_thread
        method = self._stand_in if is_training else self._patch.replaced
        return method.__get__(module, kind) if hasattr(type(method), "__get__") else method


class Interception:
    """Has a listener hear the calls of modules. Make it on the training thread."""

    def __init__(self, listener: Listener, is_thread_wanted: Callable[[], bool]) -> None:
        self._is_thread_wanted = is_thread_wanted
        self._listener = listener
        self._training_thread = threading.get_ident()
        self._of_all: Patch | None = None
        self._of_compiled = ExitStack()
        self._is_on = False

    def start(self, compiled: list[Any]) -> None:
        self._is_on = True
        self._intercept()
        for module in compiled:
            if module is not None and vars(module).get(COMPILED_CALL):
                stand_in = functools.partial(self._hear_compiled, vars(module)[COMPILED_CALL], module)
                self._of_compiled.callback(Patch(module, COMPILED_CALL, stand_in).remove)

    def stop(self) -> None:
        self._is_on = False
        self._release()
        self._of_compiled.close()

    def unseen(self, call: Callable[[], Any]) -> Any:
        """Makes the call with torch's own method in place, as a compiled module's guards need it."""
        self._release()
        try:
            return call()
        finally:
            if self._is_on:
                self._intercept()

    def _intercept(self) -> None:
        if self._of_all is None and (place := call_site()):
            self._of_all = SelfAwarePatch(*place, functools.partial(self._method_for, getattr(*place)))

    def _method_for(self, original: Callable[..., Any], patch: Patch) -> Any:
        stand_in = functools.wraps(original)(_stand_in_for(patch, self._hear, self._is_thread_wanted))
        return _MethodOfTraining(patch, stand_in, self._training_thread)

    def _release(self) -> None:
        if patch := self._of_all:  # Another thread may release it too.
            patch.remove()
            self._of_all = None

    def _hear(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._listener(
            module, functools.partial(original, module, *args, **kwargs), (*args, *kwargs.values())
        )

    def _hear_compiled(self, compiled: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._listener(module, functools.partial(compiled, *args, **kwargs), (*args, *kwargs.values()))
