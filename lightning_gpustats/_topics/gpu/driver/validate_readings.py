"""Drops the values that drivers give with success though they are no readings."""

import math

from lightning_gpustats._records.metrics import BY_KEY, MEMORY_KEYS
from lightning_gpustats._topics.gpu.driver.source import LOST, REASON_BITS, Card, Sample
from lightning_gpustats._util import clock
from lightning_gpustats._util.counters import MIN_SPAN_S

_IDLE_PASSES = 4
"""Any card may be idle as a run starts, so these draw no warning."""


class ReadingValidator:
    """Checks one card's readings over a run."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._util_is_real = False
        self._doubtful_passes = 0
        self._heat_count = 0.0
        self._heat_moved_at = -math.inf
        self._heat_uncounted = False

    def clean(self, sample: Sample) -> None:
        """Moves each such value to the sample's `faults` or `lacking`."""
        values = sample.values
        if LOST in sample.faults.values():  # What a lost card still answers is stale.
            _drop(sample, [*values, *sample.faults], LOST)
        if values.get("mem_total_mib") == 0:  # Such a driver answers 0 for whatever else it cannot read.
            hollow = [key for key, value in values.items() if key in MEMORY_KEYS or not value]
            _drop(sample, hollow, "the driver reports a total memory of 0")
        self._check_utilization(sample)
        self._check_heat_counter(sample)
        hollow = [key for key, value in values.items() if not value and BY_KEY[key].zero_is_absent]
        if self._card.partitioned and self._card.uuid == self._card.board:
            hollow += values.keys() & MEMORY_KEYS  # Other tenants' slices are in the board's memory.
        for key in hollow:
            del values[key]
            sample.lacking.add(key)

    def _check_utilization(self, sample: Sample) -> None:
        """Drops the utilization of a card that refuses to tell its memory, and has only ever said 0%.

        Some such cards answer 0% under any load.
        """
        self._util_is_real |= bool(sample.values.get("util_pct") or sample.values.get("mem_total_mib"))
        refused = self._doubtful_passes or "mem_total_mib" in {*sample.lacking, *sample.faults}
        if refused and not self._util_is_real:
            self._doubtful_passes += 1
            for key in ("util_pct", "mem_busy_pct"):
                if sample.values.pop(key, None) is not None and self._doubtful_passes > _IDLE_PASSES:
                    sample.faults[key] = "the driver tells no memory, and has said only 0%"

    def _check_heat_counter(self, sample: Sample) -> None:
        """Notes whether the counter for heat works.

        Not every driver counts the time of throttling for heat. Its flags show where it does not.
        """
        count = sample.values.get("thermal_throttled_pct")
        if count == self._heat_count:
            self._heat_uncounted |= bool(int(sample.values.get("clock_reasons", 0)) & REASON_BITS["thermal"])
            if self._heat_uncounted and clock.now() - self._heat_moved_at >= MIN_SPAN_S / 2:
                _drop(sample, ["thermal_throttled_pct"], "the driver flags heat, and does not count its time")
        elif count is not None:
            self._heat_count = count
            self._heat_moved_at = clock.now()
            self._heat_uncounted = False


def _drop(sample: Sample, keys: list[str], cause: str) -> None:
    for key in keys:
        sample.values.pop(key, None)
        sample.faults[key] = cause
