"""Listens to the Trainer's profiler. Lightning names dozens of actions to it in each step: the hot path."""

from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any

from lightning_gpustats._base.notices import Notices
from lightning_gpustats._base.patch import Action, Patch

_LIGHTNINGS = ("[Callback]", "[Strategy]", "[Lightning", "[_", "run_training_batch", "optimizer_step")

OnStartStop = tuple[Action | None, Action | None]


class _Span(ContextDecorator):
    """One action, as a context manager that serves every time."""

    def __init__(self, name: str, actions: OnStartStop, notices: Notices) -> None:
        self._name = name
        self._start, self._stop = actions
        self._notices = notices

    def __enter__(self) -> str:
        if self._start:
            try:  # The guard, written out.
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


class _Idle(str, ContextDecorator):
    """An action of no interest, as most are. Entering and leaving it are no Python calls."""

    __enter__ = str.__str__
    __exit__ = staticmethod("".format)  # Takes any arguments, and returns something false.


class Listener:
    """Stands in for the profiler's `start`, `stop` and `profile`.

    Only Lightning's own names are looked up. The user's pass straight on, which dynamo can trace.
    """

    def __init__(self, trainer: Any, actions_of: Callable[[str], OnStartStop], notices: Notices) -> None:
        """`actions_of` is asked once for each name."""
        self.profiler = profiler = trainer.profiler
        self._actions_of = actions_of
        self._notices = notices
        self._spans: dict[str, _Span | _Idle] = {}
        """`start` and `stop` look here themselves, which saves a call on each action."""
        self._ready: dict[str, _Span | _Idle] = {}
        self._start, self._stop, self._profile = profiler.start, profiler.stop, profiler.profile
        self._listening = True
        is_patched = not {"start", "stop", "profile"}.isdisjoint(vars(profiler))
        self._is_idle = type(profiler).__name__ == "PassThroughProfiler" and not is_patched
        methods: list[Callable[[str], Any]] = [self.start, self.stop]
        # Under manual optimization torch.compile traces the profiler's calls, and cannot trace ready spans.
        if self._is_idle and trainer.lightning_module.automatic_optimization:
            methods.append(self.profile)
        self._patches = [Patch(profiler, method.__name__, method) for method in methods]

    def start(self, action_name: str) -> None:
        if not self._is_idle:
            self._start(action_name)
        if action_name.startswith(_LIGHTNINGS) and self._listening:
            (self._spans.get(action_name) or self._span(action_name)).__enter__()

    def stop(self, action_name: str) -> None:
        if action_name.startswith(_LIGHTNINGS) and self._listening:
            (self._spans.get(action_name) or self._span(action_name)).__exit__(None, None, None)
        if not self._is_idle:
            self._stop(action_name)

    def profile(self, action_name: str) -> Any:
        """The default profiler builds a generator for each action, in order to do nothing.

        Handing out a ready span instead wins back much of what the monitor costs.
        """
        if span := self._ready.get(action_name):
            return span
        # Where someone else has begun to listen to `start`, they must hear every action too.
        if not (
            action_name.startswith(_LIGHTNINGS) and self._listening and self.profiler.start == self.start
        ):
            return self._profile(action_name)
        return self._ready.setdefault(action_name, self._span(action_name))

    def _span(self, name: str) -> _Span | _Idle:
        if name not in self._spans:
            actions: OnStartStop = (None, None)
            with self._notices.guard("the monitor"):
                actions = self._actions_of(name)
            self._spans[name] = _Span(name, actions, self._notices) if any(actions) else _Idle(name)
        return self._spans[name]

    def remove(self) -> None:
        self._listening = False
        self._ready.clear()
        for patch in self._patches:
            patch.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy in a copied Trainer only passes calls on."""
        originals = {"_start": self._start, "_stop": self._stop, "_profile": self._profile}
        return (
            object.__new__,
            (Listener,),
            {**originals, "_listening": False, "_is_idle": False, "_ready": {}},
        )
