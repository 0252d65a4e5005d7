"""Shows us the heavy operators that one thread runs, and changes none of them.

A TorchDispatchMode cannot serve. While one is active, torch takes every tensor for a subclass and picks other
formulas, as for the gradient of `prod`, so the run's numbers change. A TorchFunctionMode switches off the
fast path of attention, and makes compiled code compile again.

So each heavy operator gets a kernel of ours, which calls the one that it replaces. The dispatch key for it is
PythonTLSSnapshot, for three reasons:

- torch's own kernel there only notes the thread's state, and no formula asks for the key.
- A thread has to switch it on, so other threads never see our kernels come and go. At a key that all threads
  pass, removing a kernel fails any operator that is under way.
- torch.compile's guards leave it out, so nothing compiles again.
"""

import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch.library import Library

from lightning_gpustats._private_api.access import private
from lightning_gpustats._private_api.counted_operators import is_in_backward, wraps_other_tensors

Listener = Callable[[str, str, tuple[Any, ...], Any], object]
"""Is given an operator's library and name, its arguments and its result, on the thread that ran it."""

_KEY_NAME = "PythonTLSSnapshot"
_NEEDED = (
    f"_C.DispatchKey.{_KEY_NAME}",
    "_C.DispatchKey.Python",
    "_C.DisableTorchFunction",
    "_C._current_graph_task_id",
    "_C._dispatch_get_all_op_names",
    "_C._dispatch_has_kernel_for_dispatch_key",
    "_C._dispatch_keys",
    "_C._dispatch_tls_is_dispatch_key_included",
    "_C._dispatch_tls_set_dispatch_key_included",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._len_torch_dispatch_stack",
    "library.Library._destroy",
)
"""Of torch, for this file and for counted_operators.py. They are checked before any kernel is replaced."""

_in_use = threading.Lock()
_last_kernels: list[object] = []
"""Keeps removed kernels alive: with a tensor subclass, another thread may still be inside one."""


@private(costs="FLOPs", otherwise=False)
def can_tap() -> bool:
    """Tells whether this torch is new enough, which is from 2.9 on."""
    mode = import_module("torch.utils._python_dispatch").TorchDispatchMode
    # The guards learnt to leave our key out together with the second of these.
    if not (hasattr(torch.library, "get_kernel") and hasattr(mode, "ignore_compile_internals")):
        return False
    attrgetter(*_NEEDED)(torch)
    return True


def _key() -> Any:
    return getattr(torch._C.DispatchKey, _KEY_NAME)


class _Calls(threading.local):
    outer: str | None = None
    """The name of the operator that this thread is inside."""
    heard = 0
    """How many of this thread's operators the listener has been given."""


class OperatorTap:
    """Hears one thread's operators.

    Autograd's thread inherits the key for a backward, so it is heard too. A process has one at a time.
    """

    def __init__(self, listener: Listener, is_heavy: Callable[[str, str], bool]) -> None:
        """Makes a tap. `is_heavy` picks the operators to hear, by their library and name."""
        self._is_heavy = is_heavy
        self._listener: Listener | None = listener
        self._thread = threading.get_ident()
        self._libraries: dict[str, Library] = {}
        self._calls = _Calls()
        self._is_open = False

    def open(self) -> None:
        """Starts to hear operators. It stays deaf where another run's is open."""
        self._is_open = _in_use.acquire(blocking=False)
        if not self._is_open:
            return
        _last_kernels.clear()
        for qualified in torch._C._dispatch_get_all_op_names():
            library, _, overload = qualified.partition("::")
            if self._is_heavy(library, overload.partition(".")[0]) and _can_take_kernel(qualified):
                self._tap(library, overload)
        torch._C._dispatch_tls_set_dispatch_key_included(_key(), True)

    def close(self) -> bool:
        """Tells whether it heard everything. To leave a dispatch mode switches the key off."""
        self._listener = None
        if not self._is_open:
            return False
        self._is_open = False
        try:
            was_on = torch._C._dispatch_tls_is_dispatch_key_included(_key())
            switch_off()
            for library in self._libraries.values():
                library._destroy()
        finally:
            _in_use.release()
        return was_on

    def _tap(self, library: str, overload: str) -> None:
        if library not in self._libraries:
            self._libraries[library] = Library(library, "IMPL")
        qualified = f"{library}::{overload}"
        original = torch.library.get_kernel(qualified, _key())
        kernel = partial(self._run, original, library, overload.partition(".")[0])
        self._libraries[library].impl(overload, kernel, _KEY_NAME, with_keyset=True)
        _last_kernels.append(torch.library.get_kernel(qualified, _key()))

    def _run(self, original: Any, library: str, name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        calls = self._calls
        outer = calls.outer
        if outer not in (None, name) or not self._is_ours():  # A convolution's products are no more work.
            return original.call_boxed(keys, *args, **kwargs)
        heard_before = calls.heard
        calls.outer = None if any(map(wraps_other_tensors, args)) else name
        try:
            result = original.call_boxed(keys, *args, **kwargs)
        finally:
            calls.outer = outer
        # Autocast, vmap and subclasses call again, with the tensors that are really multiplied.
        if calls.heard == heard_before and (listener := self._listener):
            calls.heard += 1
            listener(library, name, args, result)
        return result

    def _is_ours(self) -> bool:
        if threading.get_ident() == self._thread:
            return True
        return is_in_backward() and torch._C._dispatch_tls_is_dispatch_key_included(_key())


def switch_off() -> None:
    """Leaves the key as torch would have it: on while a dispatch mode is active."""
    torch._C._dispatch_tls_set_dispatch_key_included(_key(), torch._C._len_torch_dispatch_stack() > 0)


def _can_take_kernel(qualified: str) -> bool:
    """Tells whether an operator can take a kernel of ours.

    An operator that is made of others is heard through those.
    """
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
    return not (has_kernel("CompositeImplicitAutograd") or has_kernel(_key()))
