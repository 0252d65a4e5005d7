"""What stands for our patches in a Trainer that is pickled or copied in mid-run, as inside a saved model.

Users' files name this module, so neither it nor these names may move.
"""

from collections.abc import Callable
from typing import Any


def call_class_method(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a method through its class. It is for a method that pickle cannot find by its own name."""
    return getattr(type(owner), name)(owner, *args, **kwargs)


class PassingListener:
    """Passes a profiler's calls on to its own methods."""

    _start: Callable[[str], None]
    _stop: Callable[[str], None]
    _profile: Callable[[str], object]

    def start(self, action_name: str) -> None:
        self._start(action_name)

    def stop(self, action_name: str) -> None:
        self._stop(action_name)

    def profile(self, action_name: str) -> object:
        return self._profile(action_name)
