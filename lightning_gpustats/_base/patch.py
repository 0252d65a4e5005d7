"""Stands in front of a method for the length of a run."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from lightning_gpustats._base.notices import Notices

Action = Callable[[], object]
After = Callable[[BaseException | None], object]


class Patch:
    """On an instance, a class or a module."""

    def __init__(self, owner: object, name: str, stand_in: object) -> None:
        self._owner = owner
        self._name = name
        self._stand_in = stand_in
        self.original = getattr(owner, name)
        self._own = vars(owner).get(name)
        self._put(stand_in)

    @property
    def is_outermost(self) -> bool:
        return self._stand_in is not None and vars(self._owner).get(self._name) is self._stand_in

    def remove(self) -> None:
        """Where someone has wrapped us in turn, their wrapper stays."""
        if self.is_outermost:
            self._put(self._own)
        self._stand_in = None

    def _put(self, value: object) -> None:
        owner, name = self._owner, self._name
        if isinstance(owner, type):
            delattr(owner, name) if value is None else setattr(owner, name, value)
        elif value is None:  # Not delattr: a Mock remembers that, and has no such method ever after.
            del vars(owner)[name]
        else:
            vars(owner)[name] = value


class MethodWrapper(Patch):
    """Has a method called as ``wrapper(method, *args, **kwargs)``, on our thread and uncompiled."""

    original: Any = None

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._wrapper = wrapper
        self._thread = threading.get_ident()
        super().__init__(owner, name, self)
        self.__wrapped__ = self.original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or self._stand_in is None or threading.get_ident() != self._thread:
            return self.original(*args, **kwargs)
        return self._wrapper(self.original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner gets the bare method, and nothing of the run."""
        if self._own is not None or getattr(self.original, "__name__", None) == self._name:
            return functools.partial, (self.original,)
        # Methods are pickled by name, and one of Lightning's decorators loses it.
        return functools.partial, (_call_class_method, self._owner, self._name)


def _call_class_method(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(owner), name)(owner, *args, **kwargs)


def around(notices: Notices, before: Action, after: After) -> Callable[..., Any]:
    """A wrapper that guards `before` and `after`, and not the method. `after` is given what that raised."""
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
