"""How a run ended, and the sign of life that tells a running job from a dead one."""

from dataclasses import dataclass, field

from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.lineage import Unsaved
from lightning_gpustats._records.resources import Resource

NO_LAST_REPORT = "its last report could not be written"


@dataclass(frozen=True)
class Crash:
    """Where an error ended a rank. Its message is never stored, since it may hold a secret."""

    place: Place | None = None
    step: int | None = None
    """The last that had ended, on the loggers' axis."""
    is_about_another_rank: bool = False
    """Whether the error only says that a connection to another rank was lost."""


@dataclass(frozen=True)
class Process:
    """Tells one process from every other, even from a later one with its id."""

    host: str = ""
    machine: str = ""
    """Two processes have the same only where they see the same process ids."""
    pid: int = 0
    started_at: float = 0.0
    """In seconds since 1970."""
    started_after_boot_s: float = 0.0
    """This one stays the same when the machine's clock is set."""


@dataclass(frozen=True)
class Heartbeat:
    """The small file that rank zero rewrites every few seconds, and removes at the end."""

    run_id: str
    updated: str
    every_s: float
    process: Process = Process()
    steps: int = 0
    step: int | None = None
    """The last that has ended, on the loggers' axis."""
    last_step_s: float | None = None
    """The time since then."""
    phase: str | None = None
    still_s: float | None = None
    """For how long it has made no progress, where that is unusual."""
    unsaved: Unsaved | None = None
    host_mib: float | None = None
    """The memory in use, of that which `host_limit_mib` limits."""
    host_limit_mib: float | None = None
    is_memory_climbing: bool = False
    cure_for_memory: str = ""
    """In its framework's words, where that has one for the phase that it is in."""
    resources: dict[str, Resource] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class EndingOfRank:
    crash: Crash | None = None
