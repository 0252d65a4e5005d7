"""Makes a private name that is gone cost one measurement, and nothing else."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, TypeVar

from lightning_gpustats._util.notices import Notices
from lightning_gpustats._util.signals import pass_on_if_signalled

P = ParamSpec("P")
T = TypeVar("T")
D = TypeVar("D")

_SIGNS_OF_CHANGE = (AttributeError, ImportError, KeyError, TypeError)


@dataclass
class Use:
    """One function that reaches for private names."""

    function: Callable[..., Any]
    costs: str | None
    """What goes unmeasured without them. None where there is a slower way, or nothing to measure."""


USES: list[Use] = []

lost: dict[str, float] = {}
"""What could not be measured for want of a private name, and when that last happened, by time.monotonic."""


_last_run_ended_at = -math.inf


class Losses:
    """Those of one run, from the making of its job on. An odd object in one run leaves no gap in the next."""

    def __init__(self) -> None:
        self._since = _last_run_ended_at

    def so_far(self) -> list[str]:
        return [costs for costs, at in lost.copy().items() if at > self._since]

    def end_run(self) -> None:
        global _last_run_ended_at
        _last_run_ended_at = time.monotonic()


def private(*, costs: str | None, otherwise: D) -> Callable[[Callable[P, T]], Callable[P, T | D]]:
    """Decorates a function that uses private names. Where one is gone, a call returns `otherwise`."""

    def decorate(function: Callable[P, T]) -> Callable[P, T | D]:
        use = Use(function, costs)
        USES.append(use)

        @functools.wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T | D:
            try:
                return use.function(*args, **kwargs)  # type: ignore[no-any-return]
            except _SIGNS_OF_CHANGE as error:
                pass_on_if_signalled(error)
                _note_loss(costs, error)
                return otherwise

        return guarded

    return decorate


def _note_loss(costs: str | None, error: Exception) -> None:
    if not costs:
        return
    is_new = costs not in lost
    lost[costs] = time.monotonic()
    if is_new:
        Notices().warn(f"not measured: {costs}, since a library has changed a private name ({error}).")


class Site(NamedTuple):
    """A method or a function that an adapter may stand in front of."""

    owner: object
    name: str


def site(owner: object, name: str) -> Site:
    """Names an attribute that is to be patched. Raises AttributeError where the owner has none."""
    getattr(owner, name)
    return Site(owner, name)
