"""What a rank gathered for the rules, beyond its mean step. A label is as in `phases`."""

from dataclasses import dataclass, field

# What a sampled stack was doing, whatever its line.
METRIC, SYNC_DIST, LOADER, COLLECTIVE = "metric:", "sync_dist", "loader:", "collective"
COMPILE, HYPERPARAMETERS, RESTORE, SANITY_CHECK = "compile", "hyperparameters", "restore", "sanity check"
GC_COLLECT, SAMPLER = "gc.collect", "sampler"


@dataclass(frozen=True)
class Hotspot:
    """Time at one line of code. With no `file`, at lines that are torch's, or were too many to keep."""

    label: str
    activity: str = ""
    """One of the above. METRIC is followed by the call, and LOADER by an index into `Rank.loaders`."""
    file: str = ""
    line: int = 0
    function: str = ""
    seconds: float = 0.0
    samples: int = 0


@dataclass(frozen=True)
class Loader:
    """A DataLoader that the run read from."""

    name: str
    line: str
    """Of the budget: "data" or "validation"."""
    settings: dict[str, bool | int | float | str | None] = field(default_factory=dict)
    hotspots: tuple[Hotspot, ...] = ()
    """In its workers, labelled "start" up to the end of their first batch, and then "fetch"."""
    fetch_ms: float | None = None
    """A worker's time for one batch."""
    burst_s: float = 0.0
    """What the workers' slow batches took beyond their usual one."""
    worker_cores: float | None = None
    """The CPU time of a worker for each second in which it loaded."""
    worker_threads: int | None = None
    """How many threads of one worker were busy."""
    busiest_share: float | None = None
    """Of the batches, those that came from the worker that loaded most."""
    is_stream: bool = False
    """Whether its data set is an IterableDataset."""


@dataclass(frozen=True)
class Compiles:
    """torch.compile's work on one function."""

    file: str
    line: int
    function: str
    recompiles: int = 0
    seconds: float = 0.0
    """Of the recompiles."""
    reason: str = ""
    hit_limit: bool = False
    step: int | None = None
    """Of the first recompile."""


@dataclass(frozen=True)
class Stall:
    """A step that took far longer than those around it."""

    step: int
    time_s: float
    seconds: float
    """Beyond the usual."""
    label: str
