"""Listens to the Trainer's profiler. Lightning names dozens of actions to it in each step: the hot path."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_gpustats._adapter.shadows import Action, Shadow
from lightning_gpustats._notices import Notices
from lightning_gpustats._timing.clock import StepClock

_MAX_NAMES = 4096  # The user's own actions may have a new name each time.


class Edges(NamedTuple):
    """What to do when an action starts, and when it stops."""

    start: Action | None = None
    stop: Action | None = None
    fine: bool = False
    """Only in steps that are marked in full."""


class _Span:
    """One action, as a context manager that serves every time."""

    __slots__ = ("_always", "_clock", "_name", "_notices", "_start", "_stop")

    def __init__(self, name: str, edges: Edges, clock: StepClock, notices: Notices) -> None:
        self._name = name
        self._start, self._stop, self._always = edges.start, edges.stop, not edges.fine
        self._clock = clock
        self._notices = notices

    def __enter__(self) -> str:
        if self._start and (self._always or self._clock.in_full):
            try:
                self._start()
            except Exception as error:  # noqa: BLE001
                self._notices.failed("the monitor", error)
        return self._name

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._stop and (self._always or self._clock.in_full):
            try:
                self._stop()
            except Exception as own_error:  # noqa: BLE001
                self._notices.failed("the monitor", own_error)


class _Ignored:
    """An action of no interest. Built-in methods enter and leave it, which spares two Python calls."""

    __slots__ = ("__enter__", "__exit__")

    def __init__(self, name: str) -> None:
        self.__enter__ = name.__str__
        self.__exit__ = "".format  # Takes any arguments, and returns something false.


class _Cache(dict[str, Any]):
    def __init__(self, make: Callable[[str], tuple[Any, bool]]) -> None:
        """`make` gives the value for a name, and whether it may be kept."""
        self._make = make

    def __missing__(self, name: str) -> Any:
        value, may_keep = self._make(name)
        if may_keep and len(self) < _MAX_NAMES:
            self[name] = value
        return value


class _Tap(Shadow):
    def __init__(self, profiler: object, name: str, notices: Notices, spans: _Cache) -> None:
        self._spans = spans
        super().__init__(profiler, name, notices)


class _Start(_Tap):
    def __call__(self, action_name: str) -> None:
        self._original(action_name)
        if self._thread:
            self._spans[action_name].__enter__()


class _Stop(_Tap):
    def __call__(self, action_name: str) -> None:
        if self._thread:
            self._spans[action_name].__exit__(None, None, None)
        self._original(action_name)


class _Profile(_Tap):
    """For the default profiler, whose `profile` builds a generator each time in order to do nothing.

    Looking up a ready span instead wins back much of what the monitor costs.
    """

    __slots__ = ("__call__",)

    def __init__(self, profiler: object, name: str, notices: Notices, spans: _Cache) -> None:
        super().__init__(profiler, name, notices, spans)
        self.__call__ = _Cache(self._span_for).__getitem__

    def _span_for(self, action_name: str) -> tuple[Any, bool]:
        if type(self._owner.start) is _Start:
            return self._spans[action_name], True
        return self._original(action_name), False  # Someone else has begun to listen, and must hear it too.

    def remove(self) -> None:
        self.__call__ = self._original
        super().remove()


def listen(
    trainer: Any, edges_of: Callable[[str], Edges], clock: StepClock, notices: Notices
) -> list[Shadow]:
    """`edges_of` is asked once for each name."""

    def span_for(name: str) -> tuple[_Span | _Ignored, bool]:
        edges = Edges()
        with notices.containing("the monitor"):
            edges = edges_of(name)
        return _Span(name, edges, clock, notices) if edges.start or edges.stop else _Ignored(name), True

    profiler, spans = trainer.profiler, _Cache(span_for)
    is_patched = not {"start", "stop", "profile"}.isdisjoint(vars(profiler))
    is_idle = type(profiler).__name__ == "PassThroughProfiler" and not is_patched
    taps: list[Shadow] = [_Start(profiler, "start", notices, spans), _Stop(profiler, "stop", notices, spans)]
    # Under manual optimization torch.compile traces the profiler's calls, and it cannot trace the shortcut.
    if is_idle and trainer.lightning_module.automatic_optimization:
        taps.append(_Profile(profiler, "profile", notices, spans))
    return taps
