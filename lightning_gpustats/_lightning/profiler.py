"""Listens to the Trainer's profiler. Lightning names dozens of actions to it in each step: the hot path."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_gpustats._base.notices import Notices
from lightning_gpustats._base.patch import Action, Shadow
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

    __slots__ = ("_name", "_notices", "_start", "_stop")

    def __init__(self, name: str, edges: Edges, notices: Notices) -> None:
        self._name = name
        self._start, self._stop = edges.start, edges.stop
        self._notices = notices

    def __enter__(self) -> str:
        try:
            if self._start:
                self._start()
        except Exception as error:  # noqa: BLE001
            self._notices.failed("the monitor", error)
        return self._name

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if self._stop:
                self._stop()
        except Exception as own_error:  # noqa: BLE001
            self._notices.failed("the monitor", own_error)


class _Ignored:
    """An action of no interest. Built-in methods enter and leave it, which spares two Python calls."""

    __slots__ = ("__enter__", "__exit__")

    def __init__(self, name: str) -> None:
        self.__enter__ = name.__str__
        self.__exit__ = "".format  # Takes any arguments, and returns something false.


class _Spans(dict[str, tuple[Any, Any]]):
    def __init__(self, learn: Callable[[str], tuple[Any, Any]]) -> None:
        self._learn = learn

    def __missing__(self, name: str) -> tuple[Any, Any]:
        return self.setdefault(name, self._learn(name))


class Listener:
    """Stands in for the profiler's `start`, `stop` and `profile`.

    Only Lightning's own names are looked up. The user's pass straight on, which dynamo can trace.
    """

    def __init__(
        self, trainer: Any, edges_of: Callable[[str], Edges], clock: StepClock, notices: Notices
    ) -> None:
        """`edges_of` is asked once for each name."""
        self._profiler = profiler = trainer.profiler
        self._edges_of = edges_of
        self._clock = clock
        self._notices = notices
        self._spans = _Spans(self._learn)
        self._ready: dict[str, tuple[Any, Any]] = {}
        self._start, self._stop, self._profile = profiler.start, profiler.stop, profiler.profile
        self._listening = True
        is_patched = not {"start", "stop", "profile"}.isdisjoint(vars(profiler))
        self._is_idle = type(profiler).__name__ == "PassThroughProfiler" and not is_patched
        methods: list[Callable[[str], Any]] = [self.start, self.stop]
        # Under manual optimization torch.compile traces the profiler's calls, and cannot trace ready spans.
        if self._is_idle and trainer.lightning_module.automatic_optimization:
            methods.append(self.profile)
        self._shadows = [Shadow(profiler, method.__name__, method) for method in methods]

    def start(self, action_name: str) -> None:
        if not self._is_idle:
            self._start(action_name)
        if action_name.startswith(_LIGHTNINGS) and self._listening:
            self._spans[action_name][self._clock.in_full].__enter__()

    def stop(self, action_name: str) -> None:
        if action_name.startswith(_LIGHTNINGS) and self._listening:
            self._spans[action_name][self._clock.in_full].__exit__(None, None, None)
        if not self._is_idle:
            self._stop(action_name)

    def profile(self, action_name: str) -> Any:
        """The default profiler builds a generator for each action, in order to do nothing.

        Handing out a ready span instead wins back much of what the monitor costs.
        """
        if spans := self._ready.get(action_name):
            return spans[self._clock.in_full]
        # Where someone else has begun to listen to `start`, they must hear every action too.
        if not (
            action_name.startswith(_LIGHTNINGS) and self._listening and self._profiler.start == self.start
        ):
            return self._profile(action_name)
        self._ready[action_name] = self._spans[action_name]
        return self.profile(action_name)

    def _learn(self, name: str) -> tuple[Any, Any]:
        """The action's span in steps that are not marked in full, and in those that are."""
        edges = Edges()
        with self._notices.guard("the monitor"):
            edges = self._edges_of(name)
        span = _Span(name, edges, self._notices) if edges.start or edges.stop else _Ignored(name)
        return _Ignored(name) if edges.fine else span, span

    def remove(self) -> None:
        self._listening = False
        self._ready.clear()
        for shadow in self._shadows:
            shadow.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy in a copied Trainer only passes calls on."""
        originals = {"_start": self._start, "_stop": self._stop, "_profile": self._profile}
        return (
            object.__new__,
            (Listener,),
            {**originals, "_listening": False, "_is_idle": False, "_ready": {}},
        )
