"""Listens to the Trainer's profiler. Lightning names dozens of actions to it in each step: the hot path."""

import copy
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any, NamedTuple

from lightning_gpustats._util.notices import Notices
from lightning_gpustats._util.patch import Action, Patch
from lightning_gpustats._util.pickled import PassingListener

_LIGHTNINGS_NAMES = ("[Callback]", "[Strategy]", "[Lightning", "[_", "run_training_batch", "optimizer_step")


class Reaction(NamedTuple):
    """What to do as an action starts, and as it stops."""

    start: Action | None
    stop: Action | None


NOTHING = Reaction(None, None)


class _Span(ContextDecorator):
    """One action, as a reusable context manager. Its guard is written out, to save two calls."""

    def __init__(self, name: str, reaction: Reaction, notices: Notices) -> None:
        self._name = name
        self._start, self._stop = reaction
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


class _Idle(str, ContextDecorator):
    """An action of no interest, as most are. To enter and leave it runs no Python."""

    __enter__ = str.__str__
    __exit__ = staticmethod("".format)  # It takes any arguments, and returns something false.


class Listener:
    """Stands in for the profiler's `start`, `stop` and `profile`.

    Only Lightning's own names are looked up. The user's pass straight on, which Dynamo can trace.
    """

    def __init__(self, trainer: Any, reaction_to: Callable[[str], Reaction], notices: Notices) -> None:
        profiler = trainer.profiler
        self.profiler = profiler
        self._reaction_to = reaction_to
        self._notices = notices
        self._spans: dict[str, _Span | _Idle] = {}
        self._handed_out: dict[str, _Span | _Idle] = {}
        """Those that `profile` gives in place of the profiler's own."""
        self._start = profiler.start
        self._stop = profiler.stop
        self._profile = profiler.profile
        self._is_listening = True
        is_patched = not {"start", "stop", "profile"}.isdisjoint(vars(profiler))
        self._does_nothing = type(profiler).__name__ == "PassThroughProfiler" and not is_patched
        self._patches = [Patch(profiler, "start", self.start), Patch(profiler, "stop", self.stop)]
        # Under manual optimization torch.compile traces the profiler's calls, and cannot trace our spans.
        if self._does_nothing and trainer.lightning_module.automatic_optimization:
            self._patches.append(Patch(profiler, "profile", self.profile))

    def start(self, action_name: str) -> None:
        if not self._does_nothing:
            self._start(action_name)
        if action_name.startswith(_LIGHTNINGS_NAMES) and self._is_listening:
            (self._spans.get(action_name) or self._new_span(action_name)).__enter__()

    def stop(self, action_name: str) -> None:
        if action_name.startswith(_LIGHTNINGS_NAMES) and self._is_listening:
            (self._spans.get(action_name) or self._new_span(action_name)).__exit__(None, None, None)
        if not self._does_nothing:
            self._stop(action_name)

    def profile(self, action_name: str) -> Any:
        """The default profiler builds a generator for each action, in order to do nothing.

        To hand out a ready span instead wins back much of what the monitor costs.
        """
        return self._handed_out.get(action_name) or self._first_profile(action_name)

    def _first_profile(self, action_name: str) -> Any:
        # Where someone else has begun to listen to `start`, they must hear every action too.
        is_alone = self._is_listening and self.profiler.start == self.start
        if not (action_name.startswith(_LIGHTNINGS_NAMES) and is_alone):
            return self._profile(action_name)
        span = self._spans.get(action_name) or self._new_span(action_name)
        self._handed_out[action_name] = span
        return span

    def _new_span(self, name: str) -> _Span | _Idle:
        reaction = NOTHING
        with self._notices.guard("the monitor"):
            reaction = self._reaction_to(name)
        span = _Span(name, reaction, self._notices) if any(reaction) else _Idle(name)
        self._spans[name] = span
        return span

    def remove(self) -> None:
        self._is_listening = False
        self._handed_out.clear()
        for patch in self._patches:
            patch.remove()

    # In a pickled or copied Trainer, the listener only passes calls on.

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (PassingListener,), self._originals()

    def __deepcopy__(self, memo: dict[int, object]) -> "Listener":
        """Unlike a pickle, a deep copy keeps this class's own methods."""
        twin = object.__new__(Listener)
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(self._originals(), memo))
        twin._is_listening = False
        twin._does_nothing = False
        twin._handed_out = {}
        return twin

    def _originals(self) -> dict[str, object]:
        return {"_start": self._start, "_stop": self._stop, "_profile": self._profile}
