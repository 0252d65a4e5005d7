"""Listens to the Trainer's profiler. Lightning names dozens of actions to it in each step: the hot path."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from lightning_gpustats._adapters.lightning.spans import NOTHING, Idle, LightSpan, PassedOn, Reaction, Span
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._private_api import dynamo
from lightning_gpustats._util.notices import Notices
from lightning_gpustats._util.patch import Patch
from lightning_gpustats._util.pickled import PassingListener

_LIGHTNINGS_NAMES = ("[Callback]", "[Strategy]", "[Lightning", "[_", "run_training_batch", "optimizer_step")
_MOST_CACHED_NAMES = 1024

_AnySpan = Span | LightSpan | Idle


class _CachedProfile(functools.partial[Any]):
    """`ActionListener.profile` behind a cache, so that a call of it runs no Python. A copy has no cache."""

    uncached: Callable[[str], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.uncached,)


def _hidden_from_dynamo(reaction: Reaction) -> Reaction:
    """Returns a reaction that Dynamo does not enter. It would break at the clock anyway, with a warning."""
    start, stop = (action and torch.compiler.disable(action) for action in (reaction.start, reaction.stop))
    return reaction._replace(start=start, stop=stop)


class ActionListener:
    """Stands in for the profiler's `start`, `stop` and `profile`.

    Only Lightning's own names are looked up. The user's pass straight on, which Dynamo can trace.
    """

    def __init__(
        self, trainer: Any, reaction_to: Callable[[str], Reaction], tape: Tape, notices: Notices
    ) -> None:
        profiler = trainer.profiler
        self.profiler = profiler
        self._reaction_to = reaction_to
        self._tape = tape
        self._notices = notices
        self._spans: dict[str, _AnySpan] = {}
        self._light_spans: list[LightSpan] = []
        self._handed_out: dict[str, _AnySpan] = {}
        """Those that `profile` gives in place of the profiler's own."""
        self._cache = functools.lru_cache(_MOST_CACHED_NAMES)(self._reusable_span)
        self._start = profiler.start
        self._stop = profiler.stop
        self._profile = profiler.profile
        self._is_listening = True
        is_patched = not {"start", "stop", "profile"}.isdisjoint(vars(profiler))
        self._does_nothing = type(profiler).__name__ == "PassThroughProfiler" and not is_patched
        # Under manual optimization torch.compile traces the profiler's calls, and cannot trace our spans.
        self._is_never_traced = trainer.lightning_module.automatic_optimization
        self._patches = [Patch(profiler, "start", self.start), Patch(profiler, "stop", self.stop)]
        self._profile_patch: Patch | None = None
        """Until the first light step."""
        if self._does_nothing and self._is_never_traced:
            self._profile_patch = Patch(profiler, "profile", self.profile)
            self._patches.append(self._profile_patch)
        tape.on_lightness = self._follow_lightness

    def start(self, action_name: str) -> None:
        if not self._does_nothing:
            self._start(action_name)
        if action_name.startswith(_LIGHTNINGS_NAMES) and self._is_listening:
            span = self._spans.get(action_name) or self._new_span(action_name)
            if type(span) is not Idle:  # Dynamo may be tracing, and warns of the built-ins in an idle span.
                span.__enter__()

    def stop(self, action_name: str) -> None:
        if action_name.startswith(_LIGHTNINGS_NAMES) and self._is_listening:
            span = self._spans.get(action_name) or self._new_span(action_name)
            if type(span) is not Idle:
                span.__exit__(None, None, None)
        if not self._does_nothing:
            self._stop(action_name)

    def profile(self, action_name: str) -> Any:
        """Returns the span for an action.

        The default profiler builds a generator for each action, in order to do nothing.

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

    def _reusable_span(self, action_name: str) -> Any:
        span = self.profile(action_name)
        return span if action_name in self._handed_out else PassedOn(self.profiler, action_name)

    def _new_span(self, name: str) -> _AnySpan:
        reaction = NOTHING
        with self._notices.guard("the monitor"):
            reaction = self._reaction_to(name)
            if not self._is_never_traced:
                reaction = _hidden_from_dynamo(reaction)
        span: _AnySpan = Idle(name)
        if reaction.start or reaction.stop:
            span = full = Span(name, reaction, self._notices)
            if reaction.move and self._is_never_traced:
                span = LightSpan(full, name, reaction.move, self._tape)
                self._light_spans.append(span)
        self._spans[name] = span
        return span

    def _follow_lightness(self) -> None:
        is_light = self._tape.is_light
        for span in self._light_spans:
            span.__enter__, span.__exit__ = span.when_light if is_light else span.when_full
        if is_light and self._profile_patch:
            self._cache_profile(self._profile_patch)
            self._profile_patch = None

    def _cache_profile(self, uncached: Patch) -> None:
        # A compiled graph may have been traced through `profile`, and would be compiled again.
        if dynamo.compiled_graphs() == 0 and uncached.is_outermost:
            cached = _CachedProfile(self._cache)
            cached.uncached = self.profile
            self._patches.append(Patch(self.profiler, "profile", cached))

    def remove(self) -> None:
        self._is_listening = False
        self._handed_out.clear()
        self._cache.cache_clear()
        self._profile_patch = None
        self._light_spans.clear()
        for patch in reversed(self._patches):
            patch.remove()

    # In a pickled or copied Trainer, the listener only passes calls on.

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (PassingListener,), self._originals()

    def __deepcopy__(self, memo: dict[int, object]) -> "ActionListener":
        """Makes a copy that does not listen. Unlike a pickle, a deep copy keeps this class's own methods."""
        twin = object.__new__(ActionListener)
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(self._originals(), memo))
        twin._is_listening = False
        twin._does_nothing = False
        twin._handed_out = {}
        return twin

    def _originals(self) -> dict[str, object]:
        return {"_start": self._start, "_stop": self._stop, "_profile": self._profile}
