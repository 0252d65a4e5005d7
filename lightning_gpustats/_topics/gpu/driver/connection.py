"""Picks a source, finds the cards in it, and tries again where that fails. Blocks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from lightning_gpustats._records.gpu import UNKNOWN_UUID
from lightning_gpustats._records.metrics import Metric
from lightning_gpustats._topics.gpu.driver.devices import UnknownGpu
from lightning_gpustats._topics.gpu.driver.nvidia import load_nvml
from lightning_gpustats._topics.gpu.driver.nvidia.smi import SmiSource
from lightning_gpustats._topics.gpu.driver.source import LOST, Card, Driver, DriverError, Sample, Source
from lightning_gpustats._topics.gpu.driver.validate_readings import ReadingValidator
from lightning_gpustats._util import clock
from lightning_gpustats._util.backoff import Backoff

SOURCES: dict[str, Callable[..., Source]] = {"NVML": load_nvml, "nvidia-smi": SmiSource}
"""Best first. In lower case, a name is the `backend` that asks for that source alone."""
MAX_RETRY_GAP_S = 30.0
SILENCE_S = 10.0
"""A source that has given only errors for this long yields to a later one that works."""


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
    """Reads the cards through the best source.

    `choose` picks the cards to read. A `survey` also lists all the machine's.
    """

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
        self._source_name = ""
        self._found: Reading | None = None
        """What the source in use gave as it was opened. None until one has worked."""
        self._validators: dict[str, ReadingValidator] = {}
        self._failure: DriverError | None = None
        self._retry = Backoff(0.0, MAX_RETRY_GAP_S, lambda: clock.now())
        self._replace_at: float | None = None

    def read(self, *, brief: bool = False) -> Reading:
        """Makes one pass over the cards. Raises DriverError while no source can be opened."""
        found = self._found or self._connect()
        if not (self._has_metrics and found.cards):
            return found
        reading = replace(found, samples=self._sources[self._source_name].read(found.cards, brief=brief))
        cause = _why_silent(reading.samples)
        if cause is None:
            self._replace_at = None
        elif self._replace_at is None:  # So at least one failed pass lies between two sources' counters.
            self._replace_at = clock.now() + SILENCE_S
        elif clock.now() >= self._replace_at:
            self._failures[self._source_name] = f"it stopped answering: {cause}"
            reading = self._from_later_source(found) or reading
        for uuid, sample in reading.samples.items():
            self._validators[uuid].clean(sample)
        return reading

    def _connect(self) -> Reading:
        """Opens a source. After a failure, it tries again only at growing intervals."""
        if self._failure and self._retry.left_s:
            raise self._failure.with_traceback(None)
        self.close()
        try:
            self._found = self._open_best_source()
        except DriverError as error:
            self._failure = error
            self._retry.start_next()
            raise
        self._validators = {card.uuid: ReadingValidator(card) for card in self._found.cards}
        return self._found

    def _open_best_source(self) -> Reading:
        for name, source in self._sources.items():
            try:
                driver = source.open()
                cards = tuple(self._choose(source))
                machine_uuids = _all_uuids(source) if self._survey else ()
            except UnknownGpu:  # The user's mistake, which no other source would mend.
                raise
            except DriverError as error:
                self._failures[name] = str(error)
                continue
            self._failures.pop(name, None)
            self._source_name = name
            return Reading(driver, self._failures.get("NVML"), cards, source.unreachable, machine_uuids)
        raise DriverError("; ".join(f"{name}: {why}" for name, why in self._failures.items()))

    def _from_later_source(self, found: Reading) -> Reading | None:
        """Returns the same cards through a later source, which is kept if it gives values."""
        names = list(self._sources)
        for name in names[names.index(self._source_name) + 1 :]:
            with suppress(DriverError, TimeoutError):
                driver = self._sources[name].open()
                samples = self._sources[name].read(found.cards)
                if any(sample.values for sample in samples.values()):
                    self._source_name = name
                    self._found = replace(found, driver=driver, nvml_failure=self._failures.get("NVML"))
                    self._replace_at = None
                    return replace(self._found, samples=samples)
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
    """Returns the cause, where no card gave a value. A lost card is no fault of the source's."""
    if any(sample.values for sample in samples.values()):
        return None
    return next((why for sample in samples.values() for why in sample.faults.values() if why != LOST), None)
