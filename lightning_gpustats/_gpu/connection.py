"""Picks a source, finds the cards in it, and tries again where that fails. Blocks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from lightning_gpustats._analysis.causes import UNKNOWN_UUID
from lightning_gpustats._base import clock
from lightning_gpustats._gpu.devices import UnknownGpu
from lightning_gpustats._gpu.nvidia import load_nvml
from lightning_gpustats._gpu.nvidia.smi import SmiSource
from lightning_gpustats._gpu.source import LOST, Card, Driver, DriverError, Sample, Source
from lightning_gpustats._gpu.vetting import Vetting
from lightning_gpustats._records.keys import Metric

# Best first. In lower case, a name is the `backend` that asks for that source alone.
SOURCES: dict[str, Callable[..., Source]] = {"NVML": load_nvml, "nvidia-smi": SmiSource}
MAX_RETRY_GAP_S = 30.0
SILENCE_S = 10.0  # A source that has given only errors for this long yields to a later one that works.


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
        self._failures: dict[str, str] = {}
        for name, make in SOURCES.items():
            try:
                if backend in ("auto", name.lower()):
                    self._sources[name] = make(metrics, processes=processes, hint=smi_path)
            except DriverError as error:
                self._failures[name] = str(error)
        self._connected: tuple[str, Reading] | None = None
        self._vettings: dict[str, Vetting] = {}
        self._failure: DriverError | None = None
        self._retry_at, self._retry_gap_s = 0.0, 1.0
        self._replace_at: float | None = None

    def read(self, *, brief: bool = False) -> Reading:
        name, found = self._connected or self._connect()
        if not (self._has_metrics and found.cards):
            return found
        reading = replace(found, samples=self._sources[name].read(found.cards, brief=brief))
        if not (cause := _why_silent(reading.samples)):
            self._replace_at = None
        elif self._replace_at is None:  # So a failed pass always parts two sources' counters.
            self._replace_at = clock.now() + SILENCE_S
        elif clock.now() >= self._replace_at:
            self._failures[name] = f"it stopped answering: {cause}"
            reading = self._replace(name, found) or reading
        for uuid, sample in reading.samples.items():
            self._vettings[uuid].clean(sample)
        return reading

    def _connect(self) -> tuple[str, Reading]:
        if self._failure and clock.now() < self._retry_at:
            raise self._failure.with_traceback(None)
        self.close()
        for name, source in self._sources.items():
            try:
                driver, cards = source.open(), tuple(self._choose(source))
                machine = _all_uuids(source) if self._survey else ()
            except UnknownGpu as error:  # The user's mistake, in any source.
                self._failure = error
                break
            except DriverError as error:
                self._failures[name] = str(error)
                continue
            self._failures.pop(name, None)
            self._vettings = {card.uuid: Vetting(card) for card in cards}
            found = Reading(driver, self._failures.get("NVML"), cards, source.unreachable, machine)
            self._connected = name, found
            return self._connected
        else:
            self._failure = DriverError("; ".join(f"{name}: {why}" for name, why in self._failures.items()))
        self._retry_at = clock.now() + self._retry_gap_s
        self._retry_gap_s = min(2 * self._retry_gap_s, MAX_RETRY_GAP_S)
        raise self._failure

    def _replace(self, silent: str, found: Reading) -> Reading | None:
        """The same cards through a later source, which is kept if it gives values."""
        names = list(self._sources)
        for name in names[names.index(silent) + 1 :]:
            with suppress(DriverError, TimeoutError):
                driver, samples = self._sources[name].open(), self._sources[name].read(found.cards)
                if any(sample.values for sample in samples.values()):
                    found = replace(found, driver=driver, nvml_failure=self._failures.get("NVML"))
                    self._connected, self._replace_at = (name, found), None
                    return replace(found, samples=samples)
        self._replace_at = clock.now() + MAX_RETRY_GAP_S
        return None

    def abort(self) -> None:
        for source in self._sources.values():
            source.abort()

    def close(self) -> None:
        for source in self._sources.values():
            source.close()


def _all_uuids(source: Source) -> tuple[str, ...]:
    return (*(card.uuid for card in source.cards()), *(UNKNOWN_UUID for _ in source.unreachable))


def _why_silent(samples: dict[str, Sample]) -> str | None:
    """The cause, where no card gave a value. A lost card is no fault of the source's."""
    causes = (why for sample in samples.values() for why in sample.faults.values() if why != LOST)
    return None if any(sample.values for sample in samples.values()) else next(causes, None)
