"""Instance attributes that stand in front of a method for the length of a run."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from lightning_gpustats._base.notices import Notices

Action = Callable[[], object]
After = Callable[[BaseException | None], object]


class Shadow:
    def __init__(self, owner: object, name: str, stand_in: object) -> None:
        self._owner = owner
        self._name = name
        self._stand_in = stand_in
        self.original = getattr(owner, name)
        self.was_own = name in vars(owner)
        setattr(owner, name, stand_in)

    def remove(self) -> None:
        """Where someone has wrapped us in turn, their wrapper stays."""
        if vars(self._owner).get(self._name) is self._stand_in:
            if self.was_own:
                setattr(self._owner, self._name, self.original)
            else:
                delattr(self._owner, self._name)
        self._stand_in = None


class Around(Shadow):
    """Calls `before` and `after` around a method, on our thread. `after` is given what it raised."""

    def __init__(self, owner: object, name: str, notices: Notices, before: Action, after: After) -> None:
        self._edge = notices.guard("the monitor")
        self._before = before
        self._after = after
        self._thread = threading.get_ident()
        super().__init__(owner, name, self)
        self.__wrapped__ = self.original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread or self._stand_in is None:
            return self.original(*args, **kwargs)
        with self._edge:
            self._before()
        try:
            result = self.original(*args, **kwargs)
        except BaseException as error:
            with self._edge:
                self._after(error)
            raise
        with self._edge:
            self._after(None)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the Trainer gets the bare method, and nothing of the run."""
        if self.was_own or getattr(self.original, "__name__", None) == self._name:
            return functools.partial, (self.original,)
        # Methods are pickled by name, and one of Lightning's decorators loses it.
        return functools.partial, (_call_class_method, self._owner, self._name)


def _call_class_method(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(owner), name)(owner, *args, **kwargs)
