"""What a process can run out of: how much it had, and its limit."""

from dataclasses import dataclass, field

from lightning_gpustats._records.memory import Surge

GPU_MEMORY = "gpu_memory_mib"
HOST_MEMORY = "host_memory_mib"
WORKERS_MEMORY = "workers_memory_mib"
OPEN_FILES = "open_files"
THREADS = "threads"

# Kinds of open files.
PIPES = "pipes"
SOCKETS = "sockets"
SHARED_MEMORY = "blocks of shared memory"
IN_STEPS = "steps"
"""In place of a label, for the files that were opened between two pauses."""

LEAST_READINGS = 20
"""Of a loss that is not finite, in a row. An overflow now and then never makes as many."""
NEAR_LIMIT = 0.9
_GROWN_TIMES = 1.5
_LEAST_GROWTH = {GPU_MEMORY: 1024, HOST_MEMORY: 1024, WORKERS_MEMORY: 1024, OPEN_FILES: 200, THREADS: 200}
"""Less is not worth a word, however small the start."""
_LATELY = 0.2
"""Recent growth is measured over this last share of the steps."""
_LEAST_PACE = 0.25


@dataclass(frozen=True)
class Climb:
    """A resource's levels over a stretch of the run."""

    levels: tuple[float, ...]
    steps: tuple[int, ...]
    """The step of each level, on the loggers' axis."""
    seconds: float

    @property
    def rise(self) -> float:
        return self.levels[-1] - self.levels[0]

    @property
    def has_levelled_off(self) -> bool:
        """Whether it has stopped climbing, as a cache does once it holds every sample."""
        all_steps = self.steps[-1] - self.steps[0]
        lately_from = self.steps[-1] - _LATELY * all_steps
        earlier = max(place for place, step in enumerate(self.steps) if step <= lately_from)
        late_steps = self.steps[-1] - self.steps[earlier]
        at_mean_pace = self.rise * late_steps / max(1, all_steps)
        return late_steps > 0 and self.levels[-1] - self.levels[earlier] < _LEAST_PACE * at_mean_pace


@dataclass(frozen=True)
class Resource:
    first: float
    peak: float
    last: float
    limit: float | None = None
    fullest_share: float | None = None
    """The most of the limit that was in use, with what other processes had of the host's memory."""
    settled: float | None = None
    """Its level once warm-up was over."""
    peak_phase: str | None = None
    """The line of the budget in which it reached its peak."""
    surge: Surge | None = None

    @property
    def is_near_limit(self) -> bool:
        return (self.fullest_share or 0.0) >= NEAR_LIMIT

    def has_grown_much(self, name: str) -> bool:
        """Tells whether it has grown much since warm-up, in which every run takes what it needs."""
        start = self.first if self.settled is None else self.settled
        return self.peak >= max(_GROWN_TIMES * start, start + _LEAST_GROWTH.get(name, 0))


@dataclass(frozen=True)
class OpenFiles:
    climb: Climb | None = None
    """Over the whole run."""
    gained_by_kind: dict[str, int] = field(default_factory=dict)
    """Such as "pipes" or ".h5 files", since the first reading."""
    gained_by_phase: dict[str, float] = field(default_factory=dict)
    """By label."""
    has_run_out: bool = False


@dataclass(frozen=True)
class BusyThreads:
    """The training thread and the libraries' native threads, after warm-up."""

    count: int
    running: float
    """How many were on a core, on average."""
    waiting: float
    """How many were ready to run, and had no core."""
    omp_num_threads: int | None = None


@dataclass(frozen=True)
class NonFiniteLoss:
    """Every loss that was read from this step on was NaN or infinite. Steps are on the loggers' axis."""

    since_step: int
    last_finite_step: int | None
    readings: int
    seconds: float
    """From that step until now."""


@dataclass(frozen=True, kw_only=True)
class ResourcesOfRank:
    resources: dict[str, Resource] = field(default_factory=dict)
    open_files: OpenFiles | None = None
    busy_threads: BusyThreads | None = None
    non_finite_loss: NonFiniteLoss | None = None
