"""What the rules conclude."""

from dataclasses import dataclass

HEALTHY = "no bottleneck found"
UNDECIDED = "not enough to tell"
"""How a verdict begins where the evidence does not bear one."""
HEALTHY_SHARE = 0.8
"""Of the time. At least this much must be the model's own work."""
NOTABLE_SHARE = 0.025
"""A smaller loss is only in the stored account. This one is shown as 3%."""


@dataclass(frozen=True)
class Place:
    """A line of code."""

    file: str
    line: int
    function: str
    share: float | None = None
    """Of its finding's time, from 0 to 1. None for a hang or an error."""
    rank: int | None = None
    workers: int = 0
    """How many DataLoader workers run it. 0 for the training process."""
    is_approximate: bool = False
    """Whether the time may belong to code just before the line, which held the GIL."""
    call: str = ""
    """The known call, such as "compression", that takes most of the line's time."""


@dataclass(frozen=True)
class Finding:
    code: str
    evidence: str
    advice: str
    lost_s: float | None = None
    rank: int | None = None
    phase: str | None = None
    """A line of the budget."""
    step: int | None = None
    """Where the trouble began."""
    where: tuple[Place, ...] = ()
    """Up to five, largest first."""
    lost_gpu_hours: float | None = None
    lost_cost: float | None = None


@dataclass(frozen=True)
class Account:
    """Where each second went. The model's own work, the unexplained time and the losses add up."""

    total_s: float
    useful_s: float
    unexplained_s: float
    losses: tuple[Finding, ...] = ()
    """Largest first, however small."""
    unexplained_where: tuple[Place, ...] = ()

    def share(self, seconds: float | None) -> float:
        return (seconds or 0.0) / self.total_s if self.total_s > 0 else 0.0

    @property
    def is_mostly_useful(self) -> bool:
        return round(self.share(self.useful_s), 9) >= HEALTHY_SHARE

    @property
    def notable_losses(self) -> tuple[Finding, ...]:
        return tuple(loss for loss in self.losses if self.share(loss.lost_s) >= NOTABLE_SHARE)


@dataclass(frozen=True)
class Hint:
    """Something worth trying in a run that may be healthy."""

    code: str
    evidence: str
    advice: str


def names_a_finding(verdict: str, findings: tuple[Finding, ...]) -> bool:
    """Tells whether the verdict is a finding's code.

    A run may have findings and still be undecided, where more of its time is unexplained.
    """
    return bool(findings) and not verdict.startswith(UNDECIDED)
