"""One card over a run: raw samples in, chartable values and running totals out."""

from collections import defaultdict
from statistics import fmean

from lightning_gpustats._records.gpu import UTILIZATION_PERIOD_S, Gpu, Throttling
from lightning_gpustats._records.metrics import BY_KEY, Kind
from lightning_gpustats._topics.gpu.driver.source import LOST, REASON_BITS, Card, PastUtilization, Sample
from lightning_gpustats._util.counters import Counter

_BUSY_PCT = 50
"""Below this, no throttling counts. An idle card lowers its clocks by itself, and some then report a cap."""
_THROTTLED_PCT = 50
_MAX_PROCESSES = 16


class _Mean:
    def __init__(self) -> None:
        self.count = 0
        self.weight = 0.0
        self._sum = 0.0

    def add(self, value: float, weight: float = 1.0) -> None:
        self.count += 1
        self.weight += weight
        self._sum += weight * value

    @property
    def value(self) -> float | None:
        return self._sum / self.weight if self.count else None


class CardHistory:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.lacking: set[str] = set()
        self.lost = False
        self.counter_was_reset = False
        self._counters: defaultdict[str, Counter] = defaultdict(Counter)
        self._latest: dict[str, float] = {}
        self._peaks: dict[str, float] = {}
        self._last_power: tuple[float, float] | None = None
        self._estimated_j: float | None = None
        """From the readings of power."""
        self._uncounted_j = 0.0
        """The part of that since the energy counter went away, as when nvidia-smi takes over from NVML."""
        self._utilization = _Mean()
        """Weighted by the seconds that each reading saw."""
        self._any_utilization = _Mean()
        self._clock = _Mean()
        self._throttled_clock = {cause: _Mean() for cause in REASON_BITS}
        self._processes: dict[int, float] = {}

    @property
    def energy_j(self) -> float | None:
        return self._counted_j + self._uncounted_j if self._counted_j else self._estimated_j

    @property
    def _counted_j(self) -> float:
        counter = self._counters.get("energy_j")
        return counter.total if counter else 0.0

    def add(self, sample: Sample, at: float, latency_s: float) -> dict[str, float]:
        """Returns the sample's values in the units of their keys."""
        if sample.faults or sample.lacking:
            self.lacking |= sample.lacking
            self.lost |= LOST in sample.faults.values()
            for key, counter in self._counters.items():
                # A brief pass does not ask for counters, but one that fails altogether stands for them too.
                if key in sample.faults or key in sample.lacking or not sample.values:
                    counter.interrupt()
        values = {}
        for key, raw in sample.values.items():
            kind = BY_KEY[key].kind
            if kind is Kind.AS_READ:
                values[key] = raw
                continue
            counter = self._counters[key]
            rate = counter.advance(raw, at, latency_s)
            self.counter_was_reset |= counter.was_reset
            if kind is Kind.TOTAL:
                values[key] = counter.total
            elif rate is not None:
                values[key] = min(rate, 100.0) if key.endswith("_pct") else rate
        if "util_pct" in values and sample.past_utilization:
            values["util_pct"] = fmean(past.pct for past in sample.past_utilization)
        self._estimate_energy(values.get("power_w"), at)
        if mean_power := values.pop("energy_j", None):  # A counter that stood still is no reading of 0 W.
            values["power_w"] = mean_power
        self._latest.update(values)
        return values

    def _estimate_energy(self, power_w: float | None, at: float) -> None:
        if power_w is not None and self._last_power is not None:
            last_w, last_at = self._last_power
            joules = (power_w + last_w) / 2 * (at - last_at)
            self._estimated_j = (self._estimated_j or 0.0) + joules
            if "energy_j" in self.lacking:
                self._uncounted_j += joules
        self._last_power = None if power_w is None else (power_w, at)

    def record(self, values: dict[str, float], sample: Sample, *, steady: bool, valid_age_s: float) -> None:
        """Counts a log point's reading as evidence. Those at the run's start and end show an empty card.

        `steady`: it came after warm-up. `valid_age_s`: a utilization that is younger saw only steady steps.
        """
        for key in values.keys() & {"mem_used_mib", "temp_c"}:
            self._peaks[key] = max(values[key], self._peaks.get(key, 0.0))
        if not steady:
            return
        if "util_pct" in values:
            self._any_utilization.add(values["util_pct"])
            self._record_utilization(sample, valid_age_s)
        processes = sample.processes
        if len(processes) >= len(self._processes):
            largest_first = sorted(processes.items(), key=lambda entry: -entry[1])
            self._processes = dict(largest_first[:_MAX_PROCESSES])
        if "sm_clock_mhz" in values and "max_sm_clock_mhz" in values:
            self._record_clock(values, util_now_pct=sample.values.get("util_pct", _BUSY_PCT))

    def _record_utilization(self, sample: Sample, valid_age_s: float) -> None:
        past = sample.past_utilization or [PastUtilization(0.0, sample.values["util_pct"])]
        if valid := [each for each in past if each.age_s <= valid_age_s]:
            seen_s = max(each.age_s for each in valid) + UTILIZATION_PERIOD_S
            self._utilization.add(fmean(each.pct for each in valid), seen_s)

    def _record_clock(self, values: dict[str, float], util_now_pct: float) -> None:
        self._clock.add(values["sm_clock_mhz"])
        if util_now_pct < _BUSY_PCT:
            return
        for cause, bits in REASON_BITS.items():
            is_flagged = int(values.get("clock_reasons", 0)) & bits
            if is_flagged or values.get(f"{cause}_throttled_pct", 0) >= _THROTTLED_PCT:
                self._throttled_clock[cause].add(values["sm_clock_mhz"])

    def summary(self) -> Gpu:
        latest = self._latest
        energy_j = self.energy_j
        has_memory = "mem_used_mib" in latest and "mem_free_mib" in latest
        return Gpu(
            uuid=self.card.uuid,
            board=self.card.board,
            name=self.card.name,
            util_pct=self._utilization.value,
            any_util_pct=self._any_utilization.value,
            util_readings=self._utilization.count,
            util_seen_s=round(self._utilization.weight, 3),
            mem_last_mib=latest.get("mem_used_mib"),
            mem_peak_mib=self._peaks.get("mem_used_mib"),
            mem_usable_mib=latest["mem_used_mib"] + latest["mem_free_mib"] if has_memory else None,
            energy_j=energy_j,
            energy_estimated=energy_j is not None and (not self._counted_j or self._uncounted_j > 0),
            temp_peak_c=self._peaks.get("temp_c"),
            clock_readings=self._clock.count,
            max_sm_clock_mhz=latest.get("max_sm_clock_mhz"),
            power_limit_w=latest.get("power_limit_w"),
            default_power_limit_w=latest.get("default_power_limit_w"),
            throttling={
                cause: Throttling(clock.count, clock.value)
                for cause, clock in self._throttled_clock.items()
                if clock.value
            },
            ecc_uncorrected=latest.get("ecc_uncorrected"),
            lost=self.lost,
            process_mib={str(pid): mib for pid, mib in self._processes.items()},
        )
