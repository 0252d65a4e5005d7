"""Listens to the Trainer's profiler. Lightning names dozens of actions to it in each step: the hot path."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_gpustats._adapter.shadows import Action, Shadow
from lightning_gpustats._notices import Notices
from lightning_gpustats._timing.clock import StepClock

_LIGHTNINGS = ("[", "run_training_batch", "optimizer_step")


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


class _Spans(dict[str, Any]):
    """Not functools.cache, of which dynamo warns."""

    def __init__(self, make: Callable[[str], Any]) -> None:
        self._make = make

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self._make(name))


class _Tap(Shadow):
    """Only Lightning's own names are looked up. The user's pass straight on, which dynamo can trace."""

    def __init__(self, profiler: object, name: str, notices: Notices, spans: _Spans) -> None:
        self._spans = spans
        super().__init__(profiler, name, notices)


class _Start(_Tap):
    def __call__(self, action_name: str) -> None:
        self._original(action_name)
        if action_name.startswith(_LIGHTNINGS) and self._thread:
            self._spans[action_name].__enter__()


class _Stop(_Tap):
    def __call__(self, action_name: str) -> None:
        if action_name.startswith(_LIGHTNINGS) and self._thread:
            self._spans[action_name].__exit__(None, None, None)
        self._original(action_name)


class _Profile(_Tap):
    """For the default profiler, whose `profile` builds a generator each time in order to do nothing.

    Handing out a ready span instead wins back much of what the monitor costs.
    """

    def __call__(self, action_name: str) -> Any:
        # Where someone else has begun to listen to `start`, they must hear every action too.
        if action_name.startswith(_LIGHTNINGS) and type(self._owner.start) is _Start:
            return self._spans[action_name]
        return self._original(action_name)


def listen(
    trainer: Any, edges_of: Callable[[str], Edges], clock: StepClock, notices: Notices
) -> list[Shadow]:
    """`edges_of` is asked once for each name."""

    def span_for(name: str) -> _Span | _Ignored:
        edges = Edges()
        with notices.containing("the monitor"):
            edges = edges_of(name)
        return _Span(name, edges, clock, notices) if edges.start or edges.stop else _Ignored(name)

    profiler, spans = trainer.profiler, _Spans(span_for)
    is_patched = not {"start", "stop", "profile"}.isdisjoint(vars(profiler))
    is_idle = type(profiler).__name__ == "PassThroughProfiler" and not is_patched
    taps: list[Shadow] = [
        _Start(profiler, "start", notices, spans),
        _Stop(profiler, "stop", notices, spans),
    ]
    # Under manual optimization torch.compile traces the profiler's calls, and it cannot trace the shortcut.
    if is_idle and trainer.lightning_module.automatic_optimization:
        taps.append(_Profile(profiler, "profile", notices, spans))
    return taps
