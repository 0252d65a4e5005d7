"""How a topic declares a rule. A rule is a pure function of the summary, with its thresholds beside it.

Within each kind, rules run by their `turn`, lowest first. Leave room between the numbers.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Generic, NamedTuple, TypeVar

from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.framework import Framework
from lightning_gpustats._records.report import Summary

T = TypeVar("T")

Seconds = Mapping[str, float]
"""By label."""


class Words(NamedTuple):
    evidence: str
    advice: str


@dataclass(frozen=True)
class Diagnosis:
    """A finding, but for its code."""

    words: Words
    lost_s: float | None = None
    rank: int | None = None
    phase: str | None = None
    step: int | None = None
    where: tuple[Place, ...] = ()
    explains: Seconds = field(default_factory=dict)
    """The time that later rules must no longer count."""
    is_shown: bool = True
    """One that is too small to show still explains its time."""


class Remark(NamedTuple):
    """What follows a verdict that names no finding."""

    text: str
    where: tuple[Place, ...] = ()


class Known(NamedTuple):
    """What a rule is told beside the summary."""

    framework: Framework
    explained: Seconds = MappingProxyType({})
    """What the rules with an earlier turn have explained."""


Check = Callable[[Summary, Known], T | None]


@dataclass(frozen=True)
class Rule(Generic[T]):
    code: str
    turn: int
    check: Check[T]
    is_urgent: bool = False
    """Whether its finding is worth a warning while the run goes on."""


class RuleBook(Generic[T]):
    """The rules of one kind. Calling it gives a decorator that adds one."""

    def __init__(self) -> None:
        self.rules: list[Rule[T]] = []

    def __call__(
        self, code: str = "", *, turn: int, is_urgent: bool = False
    ) -> Callable[[Check[T]], Check[T]]:
        def add(check: Check[T]) -> Check[T]:
            self.rules.append(Rule(code, turn, check, is_urgent))
            self.rules.sort(key=lambda rule: rule.turn)
            return check

        return add


grave = RuleBook[Diagnosis]()
"""Faults that outrank any loss of time. They are shown in turn, so the gravest has the first."""

costly = RuleBook[Diagnosis]()
"""Losses of time, which are shown by their cost. A cause takes its turn before the phase that holds it."""

doubt = RuleBook[Remark]()
"""Why a run without findings may still not be called healthy. The first that applies is given."""

hint = RuleBook[Words]()
"""What is worth trying in a run that may be healthy."""

gap = RuleBook[str]()
"""What the report lacks, where only the whole job's figures show that."""
