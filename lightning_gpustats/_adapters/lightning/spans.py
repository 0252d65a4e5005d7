"""The context managers that Lightning's profiler hands out for its actions, dozens in each step."""

from collections.abc import Callable
from contextlib import ContextDecorator
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

from lightning_gpustats._core.moves import Move
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._util import clock
from lightning_gpustats._util.notices import Notices
from lightning_gpustats._util.patch import Action


class Reaction(NamedTuple):
    """What to do as an action starts, and as it stops."""

    start: Action | None
    stop: Action | None
    move: Move | None = None
    """Is given where, in a light step, the two only enter and leave this."""


NOTHING = Reaction(None, None)


class Idle(str, ContextDecorator):
    """An action of no interest, as most are. To enter and leave it runs no Python."""

    __enter__ = str.__str__
    __exit__ = staticmethod("".format)  # It takes any arguments, and returns something false.


class Span(ContextDecorator):
    """One action, as a reusable context manager. Its guard is written out, to save two calls."""

    def __init__(self, name: str, reaction: Reaction, notices: Notices) -> None:
        self._name = name
        self._start = reaction.start
        self._stop = reaction.stop
        self._notices = notices

    def __enter__(self) -> str:
        if self._start:
            try:
                self._start()
            except Exception as error:  # noqa: BLE001
                self._notices.failed("the monitor", error)
        return self._name

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._stop:
            try:
                self._stop()
            except Exception as own_error:  # noqa: BLE001
                self._notices.failed("the monitor", own_error)


class LightSpan(ContextDecorator):
    """A span that, in a light step, only notes its two times on the tape."""

    # `with` looks these two up on the class. As slots, they give each instance's own.
    __slots__ = ("__enter__", "__exit__")
    __enter__: Callable[[], object]
    __exit__: Callable[..., Any]

    def __init__(self, full: Span, name: str, move: Move, tape: Tape) -> None:
        put_off = tape.put_off.extend
        leaving = Move(move.key, leaves=True)

        def leave(kind: object, error: object, traceback: object) -> None:
            put_off((leaving, clock.now()))

        # Each `next` notes the move with the time of that moment, and gives the name. It runs no Python.
        noting = map(put_off, zip(repeat(move), iter(clock.now, None)))
        enter = map(itemgetter(1), zip(noting, repeat(name))).__next__

        self.when_full = (full.__enter__, full.__exit__)
        self.when_light = (enter, leave)
        self.__enter__, self.__exit__ = self.when_light if tape.is_light else self.when_full


class PassedOn(ContextDecorator):
    """An action of the user's own. It does what the profiler's `profile` does, and can be used again."""

    def __init__(self, profiler: Any, name: str) -> None:
        self._profiler = profiler
        self._name = name

    def __enter__(self) -> str:
        self._profiler.start(self._name)
        return self._name

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._profiler.stop(self._name)
