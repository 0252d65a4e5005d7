"""Stands in front of a method for the length of a run.

Runs on several threads may patch the same method, and end in any order. A patch that is removed from under
another is unlinked, so the last to go always leaves the original.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from lightning_gpustats._util.notices import Notices
from lightning_gpustats._util.pickled import call_class_method

Action = Callable[[], object]
After = Callable[[BaseException | None], object]
Wrapper = Callable[..., Any]
"""Is called as ``wrapper(original, *args, **kwargs)``."""

_installed: list["Patch"] = []
_changing = threading.RLock()  # Reentrant, since a signal handler or a finalizer may end a run.


class Patch:
    """Puts `stand_in` on an instance, a class or a module."""

    def __init__(self, owner: object, name: str, stand_in: object) -> None:
        self._owner = owner
        self._name = name
        self._stand_in = stand_in
        self.thread: int | None = threading.get_ident()
        """The only thread whose calls are wrapped. None after removal, and in a forked child."""
        with _changing:
            self.original = getattr(owner, name)
            self.replaced = vars(owner).get(name)
            """None where the owner only inherits the attribute."""
            _installed.append(self)
            self._put(stand_in)

    @property
    def is_outermost(self) -> bool:
        return self._stand_in is not None and vars(self._owner).get(self._name) is self._stand_in

    def remove(self) -> None:
        """Takes the patch off.

        Where another library has wrapped us in turn, its wrapper stays, and we only pass calls on.
        """
        self.thread = None
        with _changing:
            if self._stand_in is None:
                return
            if self.is_outermost:
                self._put(self.replaced)
            for later in _installed:
                if later.replaced is self._stand_in:
                    later.replaced = self.replaced
                    later.original = self.original
            self._stand_in = None
            _installed.remove(self)

    def _put(self, value: object) -> None:
        if isinstance(self._owner, type) and value is None:
            delattr(self._owner, self._name)
        elif isinstance(self._owner, type):
            setattr(self._owner, self._name, value)
        elif value is None:  # Not delattr: a Mock remembers that, and has no such method ever after.
            del vars(self._owner)[self._name]
        else:
            vars(self._owner)[self._name] = value


class SelfAwarePatch(Patch):
    """Makes its stand-in from the patch itself. Another thread may call that before the patch is returned."""

    def __init__(self, owner: object, name: str, make_stand_in: Callable[[Patch], Wrapper]) -> None:
        super().__init__(owner, name, functools.wraps(getattr(owner, name))(make_stand_in(self)))


def _pass_on(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


class _Wrapping(Patch):
    """Has `wrapper` called on the thread that made the patch, unless torch.compile is tracing."""

    def __init__(self, owner: object, name: str, wrapper: Wrapper, stand_in: object) -> None:
        self.wrapper = wrapper
        super().__init__(owner, name, stand_in)

    def remove(self) -> None:
        super().remove()
        self.wrapper = _pass_on  # A stand-in that has to stay must not keep the run, and its model, alive.


class FunctionWrapper(_Wrapping):
    """Wraps a class's method, or a module's function."""

    def __init__(self, owner: object, name: str, wrapper: Wrapper) -> None:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or threading.get_ident() != self.thread:
                return self.original(*args, **kwargs)
            return self.wrapper(self.original, *args, **kwargs)

        self.code = stand_in.__code__
        super().__init__(owner, name, wrapper, functools.wraps(getattr(owner, name))(stand_in))


class MethodWrapper(_Wrapping):
    """Wraps a method on one instance, which can still be copied and pickled."""

    original: Any = None

    def __init__(self, owner: object, name: str, wrapper: Wrapper) -> None:
        super().__init__(owner, name, wrapper, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or threading.get_ident() != self.thread:
            return self.original(*args, **kwargs)
        return self.wrapper(self.original, *args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        return self.original

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the bare method, so that a copy of the owner gets nothing of the run."""
        if self.replaced is not None or getattr(self.original, "__name__", None) == self._name:
            return functools.partial, (self.original,)
        # Methods are pickled by name, and one of Lightning's decorators loses it.
        return functools.partial, (call_class_method, self._owner, self._name)


def around(notices: Notices, before: Action, after: After) -> Wrapper:
    """Returns a wrapper that guards `before` and `after`, and not the method.

    `after` is given what that raised.
    """
    guard = notices.guard("the monitor")

    def wrapper(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with guard:
            before()
        try:
            result = method(*args, **kwargs)
        except BaseException as error:
            with guard:
                after(error)
            raise
        with guard:
            after(None)
        return result

    return wrapper


def _after_fork() -> None:
    """Switches the patches off in a forked child.

    A DataLoader worker inherits the patches, and its thread has the ident of the one that forked.
    """
    global _changing
    _changing = threading.RLock()
    for patch in _installed:
        patch.thread = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
