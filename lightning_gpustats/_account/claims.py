"""What a rule can say about some of the time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_gpustats._records.cures import Advice
from lightning_gpustats._records.findings import Place

Seconds = Mapping[str, float]
"""By label."""


class Message(NamedTuple):
    evidence: str
    advice: Advice


@dataclass(frozen=True)
class Claim:
    """A finding, but for its code."""

    message: Message
    seconds: Seconds = field(default_factory=dict)
    """What it takes out of the account."""
    rank: int | None = None
    phase: str | None = None
    step: int | None = None
    where: tuple[Place, ...] = ()
    lost_s: float | None = None
    """Its cost where it takes nothing out of the account, as a slow start does. Otherwise that counts."""
    is_always_a_finding: bool = False
    """Even in a run whose account is otherwise healthy."""


@dataclass(frozen=True)
class Inconclusive:
    """Something that the evidence does not settle."""

    text: str
    """It follows "not enough to tell: "."""
    seconds: Seconds = field(default_factory=dict)
    """These become unexplained."""
    where: tuple[Place, ...] = ()
    needs_trace: bool = False
    """Whether a profiler's trace of a few steps would settle it."""


def spread(seconds: float, over: Seconds) -> dict[str, float]:
    """Divides the seconds among labels, in proportion to their own. No label gets more than it has."""
    all_s = sum(span for span in over.values() if span > 0)
    taken_s = min(max(0.0, seconds), all_s)
    return {label: taken_s * span / all_s for label, span in over.items() if span > 0}
