"""What a torch.profiler trace shows. `Trace` is what ``lightning-gpustats trace --json`` prints."""

from dataclasses import dataclass, field

from lightning_gpustats._records.findings import Account, Finding, Hint, Place

LOADER = "loader"
SYNC = "sync"
PAGEABLE_COPY = "pageable_copy"
SETUP = "setup"
"""Allocating memory, loading libraries and kernels, and compiling."""
LAUNCH = "launch"
OTHER_HOST = "other_host"
QUEUED = "queued"
"""The host had already launched more work, so this idle time is not its doing."""
UNKNOWN = "unknown"
"""The trace has no launch calls."""


@dataclass(frozen=True)
class GpuCost:
    """The GPU time of one operator, kernel, kind of module or line, over the whole trace."""

    name: str
    gpu_ms: float
    calls: int


@dataclass(frozen=True)
class CpuCost:
    """The host's time in one operator, without the operators that it calls."""

    name: str
    cpu_ms: float
    calls: int


@dataclass(frozen=True)
class TracePhase:
    """One phase of the steps, such as "forward", over the whole trace."""

    name: str
    host_ms: float
    gpu_ms: float | None = None
    """Of the work that was launched in it."""
    idle_ms: float | None = None
    """How long the GPU waited for the host while the host was in it."""


@dataclass(frozen=True)
class TraceRank:
    """The figures of one file. Its GPU times are None where it has no GPU work."""

    rank: int
    """As the file states it. Otherwise its place among the files."""
    file: str = ""
    gpu: str | None = None
    steps: int | None = None
    """None where the trace marks none."""
    total_ms: float | None = None
    """From the start of the first GPU activity to the end of the last. The next four add up to it."""
    compute_ms: float | None = None
    communication_ms: float | None = None
    """Collectives, while no compute ran."""
    copy_ms: float | None = None
    """Copies, while no compute or collective ran."""
    idle_ms: float | None = None
    idle_by_cause_ms: dict[str, float] = field(default_factory=dict)
    """Largest first. It adds up to `idle_ms`."""
    hidden_communication_pct: float | None = None
    """How much of the collectives' time ran beside compute."""
    waited_ms: float | None = None
    """Inside collectives, for later ranks. None where the ranks were not compared."""
    waited_for: int | None = None
    """The rank that it waited for longest."""
    without_operator_ms: float | None = None
    """The GPU work that no operator launched, such as that of a CUDA graph."""
    phases: tuple[TracePhase, ...] = ()
    operators: tuple[GpuCost, ...] = ()
    """Costliest first, as are the tables below."""
    kernels: tuple[GpuCost, ...] = ()
    modules: tuple[GpuCost, ...] = ()
    lines: tuple[GpuCost, ...] = ()
    cpu_operators: tuple[CpuCost, ...] = ()
    """Only where the trace has no GPU work."""


@dataclass(frozen=True)
class Trace:
    verdict: str
    findings: tuple[Finding, ...] = ()
    hints: tuple[Hint, ...] = ()
    ranks: tuple[TraceRank, ...] = ()
    seen: str = ""
    """What follows a verdict that names no finding."""
    seen_where: tuple[Place, ...] = ()
    not_measured: tuple[str, ...] = ()
    """Whole sentences."""
    account: Account | None = None
    """Of the GPU's time in one file: the one that gave the verdict, or else the one that computed least."""

    @property
    def rank_count(self) -> int:
        return len(self.ranks)


@dataclass(frozen=True, kw_only=True)
class TraceOfRun:
    trace: Trace | None = None
    """What the steps that `trace_steps` recorded show."""
