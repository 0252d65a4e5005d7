"""Where the ranks stood when the run stopped moving."""

from dataclasses import dataclass, field

from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.labels import line_of

GPU_STUCK = "its GPU is stuck"
"""One of the things that `StuckRanks` may be doing."""


@dataclass(frozen=True)
class StuckRanks:
    """Ranks that stand at one place."""

    ranks: str
    """As in "0-4, 6-63"."""
    count: int
    phase: str | None
    doing: str = ""
    """Such as "waiting for other ranks"."""
    place: Place | None = None
    stack: tuple[Place, ...] = ()
    """Innermost first."""
    collectives: int | None = None
    """How many each of them has started."""


@dataclass(frozen=True)
class Mismatch:
    """Evidence that the ranks' collectives no longer pair up."""

    kind: str
    """One of "skipped backward", "extra collective", "skipped collective" or "unknown"."""
    ranks: str = ""
    """Those that left their usual path. Empty where the evidence does not tell."""
    batch: int | None = None
    """Where they did, counted from 0 over the run."""
    backwards: int = 0
    batches: int = 0
    """With "skipped backward": they made `backwards` passes in these many batches."""


@dataclass(frozen=True)
class Hang:
    still_s: float
    step: int | None
    groups: tuple[StuckRanks, ...] = ()
    """The likeliest culprits first."""
    odd_rank: int | None = None
    """The one rank that stands somewhere else than all the others."""
    batches: dict[str, int] = field(default_factory=dict)
    """The length of an epoch, by ranks, where the ranks differ in it."""
    mismatch: Mismatch | None = None
    operations: dict[str, str] = field(default_factory=dict)
    """By ranks, the first collective in which they differ, where torch's flight recorder tells."""
    is_working: bool = False
    """Whether some rank still computes or does I/O."""

    @property
    def places(self) -> tuple[Place, ...]:
        return tuple(group.place for group in self.groups if group.place)


@dataclass(frozen=True)
class Standing:
    """Rank zero has made no progress for unusually long. That need not be a hang."""

    still_s: float
    phase: str | None = None
    place: Place | None = None
    is_suspended: bool = False

    @property
    def places(self) -> tuple[Place, ...]:
        return (self.place,) if self.place else ()

    @property
    def reason(self) -> str:
        if self.is_suspended:
            return "the job is suspended"
        return f"it stands still in {self.phase}" if self.phase else "it stands still"


@dataclass(frozen=True, kw_only=True)
class HangsOfRank:
    gpu_was_busy: dict[str, bool] = field(default_factory=dict)
    """By `moment`, for the first long standstills: whether the GPU had work that did not finish."""


@dataclass(frozen=True, kw_only=True)
class HangsOfRun:
    standstill: Standing | None = None
    hang: Hang | None = None
    past_hangs: tuple[Hang, ...] = ()
    """Those after which progress resumed."""


def moment(step: int | None, label: str) -> str:
    return f"{step} {line_of(label)}"
