"""Where the time of the steps went, on average and over the run."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Stall:
    """A step that took far longer than those around it."""

    step: int
    time_s: float
    """Since the run began."""
    seconds: float
    """Beyond the usual."""
    label: str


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
    """Their mean, less `stall_ms` and `restart_ms`."""
    stall_ms: float = 0.0
    """Stalls, spread over these steps. Before 0.4.0 it held the next too."""
    restart_ms: float = 0.0
    """The loaders' restarts at each epoch, spread likewise."""
    starved_ms: float = 0.0
    """A mean step's wait for a free core, with what a virtual machine's host withheld."""
    trainable: int | None = None
    """How many weights train. None where that is not known, or changed in these steps."""
    batch_elements: float | None = None
    """The size of the batches' first field, summed over a step."""
    other_elements: tuple[float, ...] = ()
    """The same of their next few fields."""
    tokens: float | None = None
    """The real ones in a mean step."""
    util_pct: float | None = None
    mem_used_mib: float | None = None
    power_w: float | None = None
    sm_clock_mhz: float | None = None
    gpu_processes: int | None = None
    host_mib: float | None = None
    host_cpu_pct: float | None = None
    """Of the training process, where 100 is one core."""
    samples: float | None = None
    """In a mean step."""
    events: dict[str, int] = field(default_factory=dict)
    """How often each of "validation", "checkpoint", "recompile" and "stall" came."""


@dataclass(frozen=True, kw_only=True)
class StepsOfRank:
    steady_steps: int = 0
    steady_batches: int = 0
    warmup_steps: int = 0
    queued_steps: int = 0
    """The last ones, which the GPU had not finished when the run ended. No time includes them."""
    epochs: int = 0
    first_step_ms: float | None = None
    step_median_ms: float | None = None
    step_p99_ms: float | None = None
    step_max_ms: float | None = None
    phases_ms: dict[str, float] = field(default_factory=dict)
    """The mean steady step."""
    sections_ms: dict[str, float] = field(default_factory=dict)
    samples_per_s: float | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    """The budget in detail, by label, without a step that never ended."""
    other_s: dict[str, float] = field(default_factory=dict)
    """The parts of the budget's other time that have a name: callbacks, loggers and the module's hooks."""
    restart_s: float = 0.0
    """The part of the budget's data time that went to starting the loaders at each epoch."""
    suspended_s: float = 0.0
    """The part of the budget's other time in which the process was suspended."""
    stall_s: float = 0.0
    """The part of the data time that came in bursts."""
    stalls: tuple[Stall, ...] = ()
    """The first ones."""
    stalled_s: dict[str, float] = field(default_factory=dict)
    """Of all stalls, by label."""
    stall_counts: dict[str, int] = field(default_factory=dict)

    @property
    def step_ms(self) -> float:
        """The mean steady step."""
        return sum(self.phases_ms.values())


@dataclass(frozen=True, kw_only=True)
class StepsOfRun:
    clock: str = "host"
    """One of "device", "host", "untrusted" (the host's, beside a device that runs behind it) or "off"."""
    timeline: tuple[TimelinePoint, ...] = ()
