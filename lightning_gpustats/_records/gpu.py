"""What the driver told of the cards."""

from dataclasses import dataclass, field

UNKNOWN_UUID = "unknown"
"""Stands for a GPU that the driver counts and cannot reach."""
UTILIZATION_PERIOD_S = 1 / 6
"""One value of utilization covers at least this long, and on some cards up to a second."""


@dataclass(frozen=True)
class CudaDevice:
    """A device as CUDA tells it."""

    index: int
    uuid: str
    """Without ``GPU-`` or ``MIG-``."""
    name: str
    capability: str
    mask_entry: str = ""
    """Its entry in CUDA_VISIBLE_DEVICES."""


@dataclass(frozen=True)
class Throttling:
    readings: int
    sm_clock_mhz: float
    """The mean over those readings."""


@dataclass(frozen=True)
class Gpu:
    uuid: str
    board: str = ""
    """The UUID of the physical card, which MIG slices share."""
    label: str = ""
    """As in the charts, such as "node1_gpu0"."""
    name: str = ""
    util_pct: float | None = None
    """The mean over the time in which the readings saw only steady steps."""
    util_readings: int = 0
    util_seen_s: float = 0.0
    """That time."""
    any_util_pct: float | None = None
    """The mean of all readings after warm-up."""
    mem_last_mib: float | None = None
    mem_peak_mib: float | None = None
    """The highest reading, or torch's own peak with what the card held beside it, if that is more."""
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


@dataclass(frozen=True, kw_only=True)
class GpuOfRank:
    gpu: str | None = None
    """The UUID of the card that it trains on."""
    gpu_name: str | None = None
    capability: str | None = None
    reserved_peak_mib: float | None = None
    """The most that torch's allocator had reserved there in this run."""
    gpu_cap_mib: float | None = None
    """The most that it may reserve, where set_per_process_memory_fraction has limited that."""
    queries: int = 0
    queries_skipped: int = 0
    """Log points that came while the driver was still answering an earlier one."""


@dataclass(frozen=True, kw_only=True)
class GpusOfRun:
    gpus: tuple[Gpu, ...] = ()
    machine_gpus: tuple[str, ...] = ()
    """The UUIDs of the GPUs that stood by while training ran on the CPU."""
