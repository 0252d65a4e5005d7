"""Picks a source, finds the cards in it, and tries again where that fails. Blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lightning_gpustats._analysis.causes import UNKNOWN_UUID
from lightning_gpustats._base import clock
from lightning_gpustats._gpu.nvidia.nvml import NvmlSource
from lightning_gpustats._gpu.nvidia.smi import SmiSource
from lightning_gpustats._gpu.source import LOST, Card, Driver, DriverError, Sample, Source
from lightning_gpustats._records.keys import BY_KEY, MEMORY_KEYS, Metric

MAX_RETRY_GAP_S = 30.0


@dataclass(frozen=True)
class Reading:
    driver: Driver
    nvml_failure: str | None
    """Why nvidia-smi stands in for NVML, if it does."""
    cards: tuple[Card, ...]
    unreachable: tuple[str, ...]
    machine_uuids: tuple[str, ...]
    """From a survey: one for each board, chosen or not."""
    samples: dict[str, Sample] = field(default_factory=dict)


class Connection:
    """`choose` picks the cards to read. A `survey` also lists all the machine's."""

    def __init__(
        self,
        choose: Callable[[Source], list[Card]],
        metrics: Sequence[Metric],
        *,
        backend: str = "auto",
        smi_path: str | None = None,
        processes: bool = False,
        survey: bool = False,
    ) -> None:
        self._choose = choose
        self._survey = survey
        self._has_metrics = bool(metrics)
        self._sources: dict[str, Source] = {}
        if backend != "nvidia-smi":
            self._sources["NVML"] = NvmlSource(metrics, processes=processes, hint=smi_path)
        if backend != "nvml":
            self._sources["nvidia-smi"] = SmiSource(metrics, hint=smi_path)
        self._connected: tuple[Source, Reading] | None = None
        self._failure: DriverError | None = None
        self._retry_at = 0.0
        self._retry_gap_s = 1.0

    def read(self, *, brief: bool = False) -> Reading:
        source, found = self._connected or self._connect()
        samples = source.read(found.cards, brief=brief) if self._has_metrics and found.cards else {}
        for card in found.cards if samples else ():
            _keep_only_real(card, samples[card.uuid])
        return Reading(
            found.driver, found.nvml_failure, found.cards, found.unreachable, found.machine_uuids, samples
        )

    def _connect(self) -> tuple[Source, Reading]:
        if self._failure and clock.now() < self._retry_at:
            raise self._failure.with_traceback(None)
        self.close()
        try:
            source, driver, nvml_failure = self._open_first()
            cards = tuple(self._choose(source))
            machine = _all_uuids(source) if self._survey else ()
            self._connected = source, Reading(driver, nvml_failure, cards, source.unreachable, machine)
        except DriverError as error:
            self._failure = error
            self._retry_at = clock.now() + self._retry_gap_s
            self._retry_gap_s = min(2 * self._retry_gap_s, MAX_RETRY_GAP_S)
            raise
        return self._connected

    def _open_first(self) -> tuple[Source, Driver, str | None]:
        failures: dict[str, str] = {}
        for name, source in self._sources.items():
            try:
                return source, source.open(), failures.get("NVML")
            except DriverError as error:
                failures[name] = str(error)
        raise DriverError("; ".join(f"{name}: {cause}" for name, cause in failures.items()))

    def abort(self) -> None:
        for source in self._sources.values():
            source.abort()

    def close(self) -> None:
        for source in self._sources.values():
            source.close()


def _all_uuids(source: Source) -> tuple[str, ...]:
    return (*(card.uuid for card in source.cards()), *(UNKNOWN_UUID for _ in source.unreachable))


def _keep_only_real(card: Card, sample: Sample) -> None:
    """Drop the values that drivers give with success though they are no readings."""
    if LOST in sample.faults.values():  # What a lost card still answers is stale.
        sample.faults.update(dict.fromkeys([*sample.values, *sample.faults], LOST))
        sample.values.clear()
    if sample.values.get("mem_total_mib") == 0:
        # A driver that answers this way answers 0 for whatever else it cannot read.
        for key in [key for key, value in sample.values.items() if key in MEMORY_KEYS or not value]:
            del sample.values[key]
            sample.faults[key] = "the driver reports a total memory of 0"
    hollow = [key for key, value in sample.values.items() if not value and BY_KEY[key].zero_is_absent]
    if card.partitioned and card.uuid == card.board:  # Other tenants' slices are in the board's memory.
        hollow += [key for key in MEMORY_KEYS if key in sample.values]
    for key in hollow:
        del sample.values[key]
        sample.lacking.add(key)
