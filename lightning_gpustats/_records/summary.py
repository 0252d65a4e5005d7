"""The typed report of a run. gpustats.json is these records, field for field.

Files of earlier releases must open, so a new field needs a default. None means "not known".
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from lightning_gpustats._records.evidence import Compiles, Hotspot, Loader, Stall
from lightning_gpustats._records.memory import MemoryEvidence
from lightning_gpustats._records.phases import BUDGET as BUDGET
from lightning_gpustats._records.phases import PHASES as PHASES
from lightning_gpustats._records.throughput import Throughput

FORMAT = 1

Setting = bool | int | float | str | None


def as_settings(values: Mapping[str, Any]) -> dict[str, Setting]:
    """Whatever JSON has no type for becomes text."""
    plain = (bool, int, float, type(None))
    return {name: value if type(value) in plain else str(value) for name, value in values.items()}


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
class Hint:
    """Something worth trying in a run that may be healthy."""

    code: str
    evidence: str
    advice: str


@dataclass(frozen=True)
class TimelinePoint:
    """Rank zero's steps since the point before. The GPU's figures are None where none was read in them."""

    time_s: float
    """Since the run began, at the last of these steps."""
    step: int
    """The last of them, on the loggers' axis."""
    steps: int
    """How many were steady."""
    phases_ms: dict[str, float] = field(default_factory=dict)
    """Their mean, less `stall_ms`."""
    stall_ms: float = 0.0
    """Stalls and the loaders' restarts, spread over these steps."""
    starved_ms: float = 0.0
    """A mean step's wait for a free core, with what a virtual machine's host withheld."""
    batch_elements: float | None = None
    """The size of the batches' first tensor, summed over a step."""
    other_elements: tuple[float, ...] = ()
    """The same of their next few."""
    util_pct: float | None = None
    mem_used_mib: float | None = None
    power_w: float | None = None
    sm_clock_mhz: float | None = None
    gpu_processes: int | None = None
    host_mib: float | None = None
    events: dict[str, int] = field(default_factory=dict)
    """How often each of "validation", "checkpoint", "recompile" and "stall" came."""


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


@dataclass(frozen=True)
class Hang:
    still_s: float
    step: int | None
    groups: tuple[StuckRanks, ...] = ()
    """The likeliest culprits first."""
    odd_rank: int | None = None
    batches: dict[str, int] = field(default_factory=dict)
    """In an epoch, by ranks, where they differ."""


@dataclass(frozen=True)
class Lineage:
    """This run, and those that led to the checkpoint that it resumed from."""

    steps: int = 0
    wall_s: float = 0.0
    energy_j: float | None = None
    runs: int = 1


@dataclass(frozen=True)
class Throttling:
    readings: int
    sm_clock_mhz: float
    """The mean over those readings."""


@dataclass(frozen=True)
class Gpu:
    uuid: str
    board: str = ""
    label: str = ""
    name: str = ""
    util_pct: float | None = None
    """The mean of the readings whose last second held only steady steps."""
    util_readings: int = 0
    any_util_pct: float | None = None
    """The mean of all readings after warm-up."""
    mem_last_mib: float | None = None
    mem_peak_mib: float | None = None
    mem_usable_mib: float | None = None
    energy_j: float | None = None
    energy_estimated: bool = False
    temp_peak_c: float | None = None
    clock_readings: int = 0
    max_sm_clock_mhz: float | None = None
    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    throttling: dict[str, Throttling] = field(default_factory=dict)
    """By cause: "thermal" or "power"."""
    ecc_uncorrected: float | None = None
    lost: bool = False
    process_mib: dict[str, float] = field(default_factory=dict)
    """By PID, when the most processes held the card."""


@dataclass(frozen=True)
class Trend:
    """Memory at evenly spaced steady steps."""

    every_n_steps: int = 1
    mib: tuple[float, ...] = ()


@dataclass(frozen=True)
class Rank:
    """What one process measured."""

    rank: int
    host: str = ""
    pids: tuple[int, ...] = ()
    """Its own, then its workers'."""
    gpu: str | None = None
    """The UUID of the card that it trains on."""
    gpu_name: str | None = None
    capability: str | None = None
    steady_steps: int = 0
    warmup_steps: int = 0
    first_step_ms: float | None = None
    phases_ms: dict[str, float] = field(default_factory=dict)
    """The mean steady step."""
    sections_ms: dict[str, float] = field(default_factory=dict)
    samples_per_s: float | None = None
    restart_s: float = 0.0
    """The part of the budget's data time that went to starting the loaders at each epoch."""
    stall_s: float = 0.0
    """The part of the data time that came in bursts."""
    other_s: dict[str, float] = field(default_factory=dict)
    """The parts of the budget's other time that have a name: callbacks, loggers and the module's hooks."""
    checkpoints: int = 0
    allocator_mib: dict[str, float] = field(default_factory=dict)
    """When the run ended."""
    gpu_memory: Trend = Trend()
    host_memory: Trend = Trend()
    queries: int = 0
    queries_skipped: int = 0
    error: str | None = None
    """The exception's type."""
    out_of_memory: str | None = None
    """Either "gpu" or "host"."""
    not_measured: tuple[str, ...] = ()
    step_median_ms: float | None = None
    step_p99_ms: float | None = None
    step_max_ms: float | None = None
    backward_wait_ms: float | None = None
    """The part of `phases_ms["backward"]` spent waiting for the gradients of other ranks."""
    steady_batches: int = 0
    epochs: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    """The budget in detail, by label, without a step that never ended."""
    hotspots: tuple[Hotspot, ...] = ()
    waiting_hotspots: tuple[Hotspot, ...] = ()
    """Where the host stood while the GPU worked."""
    growth_hotspots: tuple[Hotspot, ...] = ()
    """What recent steps took beyond early ones."""
    stall_hotspots: tuple[Hotspot, ...] = ()
    stalls: tuple[Stall, ...] = ()
    """The first ones."""
    stalled_s: dict[str, float] = field(default_factory=dict)
    stall_counts: dict[str, int] = field(default_factory=dict)
    collections: tuple[Hotspot, ...] = ()
    """Of garbage, "explicit" or "automatic". `samples` counts the full ones."""
    compiles: tuple[Compiles, ...] = ()
    metric_options: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By metric, the arguments that it has and that stand at their costly value."""
    debug_modes: tuple[str, ...] = ()
    loaders: tuple[Loader, ...] = ()
    waits_ms: dict[str, float] = field(default_factory=dict)
    """For other ranks, in evenly spaced steps, by step."""
    starved_s: float = 0.0
    """Its threads' waiting for a free core."""
    throughput: Throughput = field(default_factory=Throughput)
    memory: MemoryEvidence = field(default_factory=MemoryEvidence)

    @property
    def step_ms(self) -> float:
        return sum(self.phases_ms.values())


@dataclass(frozen=True)
class Job:
    kind: str
    """One of "ray_tune", "nni" or "slurm"."""
    id: str
    gpus_requested: float | None = None


@dataclass(frozen=True)
class Unsaved:
    """The work since the last checkpoint, which a restart does again."""

    steps: int
    wall_s: float
    never_saved: bool
    """This run wrote no checkpoint."""


@dataclass(frozen=True)
class Summary:
    format: int
    stage: str
    status: str
    steps: int
    wall_s: float
    budget_s: dict[str, float]
    lineage: Lineage = Lineage()
    findings: tuple[Finding, ...] = ()
    verdict: str = ""
    run_id: str = ""
    started: str = ""
    clock: str = "host"
    """One of "device", "host", "untrusted" (the host's, beside a device that runs behind it) or "off"."""
    not_measured: tuple[str, ...] = ()
    unsaved: Unsaved | None = None
    jobs: tuple[Job, ...] = ()
    """Innermost first: a tuner's trial may run inside a SLURM job."""
    settings: dict[str, Setting] = field(default_factory=dict)
    machine_gpus: tuple[str, ...] = ()
    """The UUIDs of the GPUs that stood by while training ran on the CPU; "unknown" for one out of reach."""
    gpus: tuple[Gpu, ...] = ()
    ranks: tuple[Rank, ...] = ()
    missing_ranks: tuple[int, ...] = ()
    """Those whose last figures never reached rank zero."""
    version: str = ""
    """Of lightning-gpustats. Empty in the files of 0.1.0."""
    front_end: str = "trainer"
    """One of "trainer", "fabric" or "loop"."""
    seen: str = ""
    """With no finding: what took the time."""
    seen_where: tuple[Place, ...] = ()
    hints: tuple[Hint, ...] = ()
    timeline: tuple[TimelinePoint, ...] = ()
    hang: Hang | None = None
    past_hangs: tuple[Hang, ...] = ()
    """Those after which progress resumed."""
    gpu_hours: float | None = None
    cost: float | None = None
    remaining_s: float | None = None
    job_tokens_per_s: float | None = None
    tracker_runs: dict[str, str] = field(default_factory=dict)
    """The run's id in "wandb" or "mlflow"."""

    def __str__(self) -> str:
        return str(
            import_module("lightning_gpustats._views.text").render(self)
        )  # The views import this module.

    def _repr_html_(self) -> str:
        return str(import_module("lightning_gpustats._views.html").for_notebook(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    @property
    def rank_zero(self) -> Rank:
        return self.ranks[0] if self.ranks else Rank(0)

    @property
    def rank_count(self) -> int:
        return len({*(rank.rank for rank in self.ranks), *self.missing_ranks})

    @property
    def energy_j(self) -> float | None:
        """MIG slices share their board's counter, so each board counts once."""
        by_board = {gpu.board or gpu.uuid: gpu.energy_j for gpu in self.gpus if gpu.energy_j is not None}
        return sum(by_board.values()) if by_board else None
