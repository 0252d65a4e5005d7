"""The table of all that is read from a GPU."""

from dataclasses import dataclass, replace
from enum import Enum


class Kind(Enum):
    AS_READ = "charted as the source gives it"
    RATE = "a counter, charted as its growth per second"
    TOTAL = "a counter, charted as its growth since the run began"


@dataclass(frozen=True)
class Metric:
    key: str
    group: str | None
    """The switch or group that charts it. None: it is read but never charted."""
    title: str
    kind: Kind = Kind.AS_READ
    legacy: str | None = None
    """Its name under `legacy_names=True`."""
    spread: bool = False
    """Whether its minimum, mean and maximum over several GPUs are worth a chart."""
    for_rules: bool = False
    """Whether it is read for the report, even where it is not charted."""
    occasional: bool = False
    """Whether a brief pass leaves it out, unless it is charted."""
    zero_is_absent: bool = False
    """Whether cards without this sensor may answer 0 and call it a success."""

    @property
    def from_driver(self) -> bool:
        return self.group != "allocator"

    @property
    def in_brief_pass(self) -> bool:
        """Whether a brief pass reads it.

        A brief pass comes too soon after a full one for a counter to give a rate.
        """
        return not self.occasional and self.kind is not Kind.RATE


# fmt: off
METRICS = (
    Metric("util_pct", "gpu_utilization", "Utilization (%)", legacy="utilization.gpu (%)",
           spread=True, for_rules=True),
    Metric("mem_used_mib", "memory_utilization", "Memory used (MiB)", legacy="memory.used (MB)",
           spread=True, for_rules=True),
    Metric("mem_free_mib", "memory_utilization", "Memory free (MiB)", legacy="memory.free (MB)",
           for_rules=True),
    Metric("mem_busy_pct", "memory_utilization", "Memory busy (% of time)", legacy="utilization.memory (%)"),
    Metric("fan_pct", "fan_speed", "Fan (%)", legacy="fan.speed (%)"),
    Metric("temp_c", "temperature", "Temperature (C)", legacy="temperature.gpu (°C)",
           spread=True, for_rules=True, occasional=True, zero_is_absent=True),
    Metric("mem_temp_c", "temperature", "Memory temperature (C)", legacy="temperature.memory (°C)",
           zero_is_absent=True),
    Metric("power_w", "power", "Power (W)", spread=True, for_rules=True, zero_is_absent=True),
    # Sources count these two in hundredths of a second, so that their rate is a percentage.
    Metric("power_throttled_pct", "throttling", "Throttled by power (% of time)", Kind.RATE, for_rules=True),
    Metric("thermal_throttled_pct", "throttling", "Throttled by heat (% of time)", Kind.RATE,
           spread=True, for_rules=True),
    Metric("torch_allocated_mib", "allocator", "torch allocated (MiB)"),
    Metric("torch_reserved_mib", "allocator", "torch reserved (MiB)"),
    Metric("torch_peak_mib", "allocator", "torch peak (MiB)"),
    Metric("sm_clock_mhz", "clocks", "SM clock (MHz)",
           spread=True, for_rules=True, occasional=True, zero_is_absent=True),
    Metric("mem_clock_mhz", "clocks", "Memory clock (MHz)", zero_is_absent=True),
    Metric("ecc_corrected", "ecc", "ECC errors, corrected", Kind.TOTAL),
    Metric("ecc_uncorrected", "ecc", "ECC errors, uncorrected", Kind.TOTAL, for_rules=True, occasional=True),
    Metric("sm_active_pct", "activity", "SMs active (%)", spread=True),
    Metric("tensor_active_pct", "activity", "Tensor cores active (%)", spread=True),
    Metric("dram_active_pct", "activity", "Memory bandwidth used (%)"),
    Metric("pcie_tx_mibps", "interconnect", "PCIe sent (MiB/s)"),
    Metric("pcie_rx_mibps", "interconnect", "PCIe received (MiB/s)"),
    Metric("nvlink_tx_mibps", "interconnect", "NVLink sent (MiB/s)"),
    Metric("nvlink_rx_mibps", "interconnect", "NVLink received (MiB/s)"),

    Metric("mem_total_mib", None, "memory size"),
    Metric("energy_j", None, "energy", Kind.RATE, zero_is_absent=True),
    Metric("clock_reasons", None, "throttle reasons", for_rules=True, occasional=True),
    Metric("max_sm_clock_mhz", None, "highest clock", for_rules=True, occasional=True, zero_is_absent=True),
    Metric("power_limit_w", None, "power limit", for_rules=True, occasional=True, zero_is_absent=True),
    Metric("default_power_limit_w", None, "default power limit",
           for_rules=True, occasional=True, zero_is_absent=True),
)
# fmt: on

BY_KEY = {metric.key: metric for metric in METRICS}
MEMORY_KEYS = ("mem_used_mib", "mem_free_mib", "mem_total_mib")

_READ_WITH = {
    "mem_used_mib": "mem_total_mib",  # It exposes a false zero.
    "thermal_throttled_pct": "clock_reasons",  # So do these.
    "power_w": "energy_j",  # It gives the power over the whole interval.
}


def charted(groups: frozenset[str]) -> tuple[Metric, ...]:
    return tuple(metric for metric in METRICS if metric.group in groups)


def to_read(groups: frozenset[str], *, for_rules: bool) -> tuple[Metric, ...]:
    """Returns what one pass asks the driver for."""
    keys = {metric.key for metric in METRICS if metric.group in groups or (for_rules and metric.for_rules)}
    keys |= {_READ_WITH[key] for key in keys & _READ_WITH.keys()}
    wanted = []
    for metric in METRICS:
        if metric.key in keys and metric.from_driver:
            wanted.append(replace(metric, occasional=False) if metric.group in groups else metric)
    return tuple(wanted)
