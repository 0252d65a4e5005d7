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
from typing import Any

import torch
from torch import Tensor
from torch.library import Library
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_gpustats._probes.flop_formulas import is_heavy

Listener = Callable[[str, str, tuple[Any, ...], Any], object]
"""Is given an operator's library and name, its arguments and its result, on the thread that ran it."""

# The guards learnt to leave our key out together with the second of these.
CAN_TAP = hasattr(torch.library, "get_kernel") and hasattr(TorchDispatchMode, "ignore_compile_internals")
_KEY = torch._C.DispatchKey.PythonTLSSnapshot

_in_use = threading.Lock()
_last_kernels: list[object] = []
"""A tensor subclass brings the key along on any thread. These keep a removed kernel in memory for it."""


class _Calls(threading.local):
    outer: str | None = None
    """The name of the operator that this thread is inside."""
    heard = 0
    """How many of this thread's operators the listener has been given."""


class OperatorTap:
    """Autograd's thread inherits the key for a backward, so it is heard too. A process has one at a time."""

    def __init__(self, listener: Listener) -> None:
        self._listener: Listener | None = listener
        self._thread = threading.get_ident()
        self._libraries: dict[str, Library] = {}
        self._calls = _Calls()
        self._is_open = False

    def open(self) -> None:
        """It stays deaf where another run's is open."""
        self._is_open = _in_use.acquire(blocking=False)
        if not self._is_open:
            return
        _last_kernels.clear()
        for qualified in torch._C._dispatch_get_all_op_names():
            library, _, overload = qualified.partition("::")
            if is_heavy(library, overload.partition(".")[0]) and _can_take_kernel(qualified):
                self._tap(library, overload)
        torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)

    def close(self) -> bool:
        """Tells whether it heard everything. To leave a dispatch mode switches the key off."""
        self._listener = None
        if not self._is_open:
            return False
        self._is_open = False
        try:
            was_on = torch._C._dispatch_tls_is_dispatch_key_included(_KEY)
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
        original = torch.library.get_kernel(qualified, _KEY)
        kernel = partial(self._run, original, library, overload.partition(".")[0])
        self._libraries[library].impl(overload, kernel, _KEY.name, with_keyset=True)
        _last_kernels.append(torch.library.get_kernel(qualified, _KEY))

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
        is_in_backward = torch._C._current_graph_task_id() != -1
        return is_in_backward and torch._C._dispatch_tls_is_dispatch_key_included(_KEY)


def switch_off() -> None:
    """Leaves the key as torch would have it: on while a dispatch mode is active."""
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, torch._C._len_torch_dispatch_stack() > 0)


def wraps_other_tensors(argument: object) -> bool:
    """Whether it is a subclass that runs its own operators, or one sample of a batch under vmap."""
    if not issubclass(type(argument), Tensor):
        return False
    tensor: Any = argument
    is_subclass = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return is_subclass or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _can_take_kernel(qualified: str) -> bool:
    """An operator that is made of others is heard through those."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
    return not (has_kernel("CompositeImplicitAutograd") or has_kernel(_KEY))
