"""This process's GPUs over a run, as the training thread sees them."""

from collections import deque
from dataclasses import dataclass
from functools import partial

from lightning_gpustats._base import clock as _time
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._gpu.connection import Connection, Reading
from lightning_gpustats._gpu.devices import CudaDevice, UnknownGpu, card_of, chosen_cards
from lightning_gpustats._gpu.history import CardHistory
from lightning_gpustats._gpu.poller import GpuPoller, QueryResult
from lightning_gpustats._gpu.source import Card, Driver, DriverError, Sample, Source
from lightning_gpustats._options import Options
from lightning_gpustats._ranks.roster import CardValues
from lightning_gpustats._records import keys as metrics
from lightning_gpustats._records.summary import Gpu

SLOW_S = 2.0
LATE_S = 10.0
# Utilization covers the driver's last second, so a slower answer may show what came after the step.
PROMPT_S = 1.0


@dataclass
class _Window:
    x: int
    cards: CardValues
    allocator_mib: dict[str, float]
    steady: bool
    calm: bool


def _choose(options: Options, device: CudaDevice | None, source: Source) -> list[Card]:
    if options.devices:
        return chosen_cards(source, options.devices)
    return [card_of(source, device)] if device else []


class Gpus:
    """Only `first_answer` and `close` block."""

    def __init__(
        self, options: Options, device: CudaDevice | None, notices: Notices, *, local_rank: int, survey: bool
    ) -> None:
        """With no card to read, `survey` still lists the machine's."""
        self.driver: Driver | None = None
        self.idle_uuids: tuple[str, ...] = ()
        self.queries = self.skipped = 0
        self._options = options
        self._device = device
        self._notices = notices
        self._histories: dict[str, CardHistory] = {}
        self._windows: deque[_Window] = deque()
        self._awaited: _Window | None = None
        self._charted = {metric.key for metric in metrics.charted(options.groups)}
        # `devices` is the same list on every rank of a node, so one of them reads it.
        self.has_cards = local_rank == 0 if options.devices else device is not None
        self._wanted = metrics.to_read(options.groups, for_rules=options.report) if self.has_cards else ()
        self._sampler: GpuPoller | None = None
        if self.has_cards or survey:
            connection = Connection(
                partial(_choose, options, device),
                self._wanted,
                backend=options.backend,
                smi_path=options.nvidia_smi_path,
                processes=options.report,
                survey=device is None,
            )
            self._sampler = GpuPoller(connection)
            self._sampler.ask()

    @property
    def own_uuid(self) -> str | None:
        """The card that this process trains on."""
        if self._device is None:
            return None
        if self._options.devices:
            known = (h.card.uuid for h in self._histories.values() if h.card.uuid.endswith(self._device.uuid))
            return next(known, f"GPU-{self._device.uuid}")
        return next(iter(self._histories), f"GPU-{self._device.uuid}")

    @property
    def numbers(self) -> dict[str, int]:
        """The number in each card's label."""
        if self._options.devices or self._device is None:
            return {uuid: history.card.index for uuid, history in self._histories.items()}
        return {self.own_uuid or "": self._device.index}

    @property
    def keys(self) -> set[str]:
        """The metrics that may come to be charted."""
        lacking = [history.lacking for history in self._histories.values()]
        keys = self._charted - set.intersection(*lacking) if lacking else self._charted
        return {key for key in keys if (self.has_cards if metrics.BY_KEY[key].from_driver else self._device)}

    @property
    def energy_j(self) -> dict[str, float]:
        return {h.card.board: j for h in self._histories.values() if (j := h.energy_j) is not None}

    def summaries(self) -> tuple[Gpu, ...]:
        return tuple(history.summary() for history in list(self._histories.values()))

    def first_answer(self, wait_s: float) -> Exception | None:
        """Why the cards cannot be read, if they cannot. The caller tells the user, or raises."""
        answer = self._sampler.take(wait_s) if self._sampler else None
        if not self.has_cards:
            if answer:
                self._digest(answer)
            return None
        if answer is None:
            return TimeoutError(f"the driver gave no answer in {wait_s:g} s")
        if isinstance(answer.result, Exception):
            return answer.result
        self._digest(answer)
        return None

    @property
    def is_busy(self) -> bool:
        return self._sampler is not None and self._sampler.asked_at is not None

    def open_window(self, x: int, allocator_mib: dict[str, float], *, steady: bool, calm: bool) -> None:
        window = _Window(x, {}, allocator_mib, steady, calm)
        self._windows.append(window)
        if self._sampler and self._wanted:
            if self._sampler.ask():
                self.queries += 1
                self._awaited = window
            else:
                self.skipped += 1

    def poll(self, wait_s: float = 0.0) -> list[tuple[int, CardValues]]:
        """The windows that are complete, in order."""
        if self._sampler and (asked_at := self._sampler.asked_at) is not None:
            if answer := self._sampler.take(wait_s):
                self._digest(answer)
                self._awaited = None
            elif (waited_s := _time.now() - asked_at) >= SLOW_S:
                self.complain(TimeoutError(f"the driver has given no answer for {waited_s:.0f} s"))
                if waited_s > LATE_S:
                    self._awaited = None
        done = []
        while self._windows and self._windows[0] is not self._awaited:
            window = self._windows.popleft()
            if window.allocator_mib and (own := self.own_uuid):
                window.cards.setdefault(own, {}).update(window.allocator_mib)
            done.append((window.x, window.cards))
        return done

    def close(self, wait_s: float) -> list[tuple[int, CardValues]]:
        """A query that is out gets `wait_s` in all, counted from when it was asked for."""
        asked_at = self._sampler.asked_at if self._sampler else None
        deadline = _time.Deadline(wait_s)
        done = self.poll(0.0 if asked_at is None else max(0.0, wait_s - (_time.now() - asked_at)))
        if sampler := self._sampler:
            if self.is_busy:
                deadline = _time.Deadline(0.0)
                self.complain(TimeoutError("the driver had given no answer when the run ended"))
            elif self._wanted and (self._options.report or sampler.schedule.last_was_brief):
                sampler.ask(in_full=True)  # For the last stretch's energy.
                self.poll(deadline.left_s)
            self._sampler = self._awaited = None
            sampler.stop(max(deadline.left_s, 0.1))
        return done + self.poll()

    def complain(self, error: Exception) -> None:
        if not self.has_cards:
            return
        if not isinstance(error, DriverError | TimeoutError):
            self._notices.failed("reading the GPU", error)
            return
        names = ", ".join(self._name(uuid) for uuid in self.numbers) or "the GPUs"
        is_slow = isinstance(error, TimeoutError)
        # The driver's own words vary from try to try, and are one fault to the user.
        topic = "slow driver" if is_slow else str(error) if self._histories else type(error).__name__
        outcome = "Its charts have gaps meanwhile" if is_slow else "Timings and training go on"
        text = (
            str(error) if isinstance(error, UnknownGpu) else f"cannot read {names}: {str(error).rstrip('.')}."
        )
        gap = "some GPU readings (slow driver)" if is_slow else "GPU readings (driver failed)"
        self._notices.warn_once(topic, f"{text} {outcome}.", gap=gap)

    def _name(self, uuid: str) -> str:
        history = self._histories.get(uuid)
        name = history.card.name if history else self._device.name if self._device else ""
        return f"gpu{self.numbers[uuid]} ({name}, {uuid})"

    def _digest(self, answer: QueryResult) -> None:
        reading = answer.result
        if isinstance(reading, Exception):
            self.complain(reading)
            return
        if self.driver is None:
            self._meet(reading)
        if answer.latency_s >= SLOW_S:
            self.complain(TimeoutError(f"the driver took {answer.latency_s:.0f} s to answer"))
        window = self._awaited if answer.latency_s <= LATE_S else None
        for uuid, sample in reading.samples.items():
            history = self._histories[uuid]
            newly_lacking = sample.lacking - history.lacking
            values = history.add(sample, answer.at, answer.latency_s)
            if sample.faults or newly_lacking or history.counter_was_reset:
                self._tell_of(history, sample, newly_lacking)
            if window:
                window.cards[uuid] = values
                calm = window.calm and answer.latency_s <= PROMPT_S
                history.weigh(values, sample.processes, steady=window.steady, calm=calm)

    def _meet(self, reading: Reading) -> None:
        self.driver = reading.driver
        self.idle_uuids = reading.machine_uuids
        if not self.has_cards:
            return
        self._histories = {card.uuid: CardHistory(card) for card in reading.cards}
        for fault in reading.unreachable if self._options.devices == ("all",) else ():
            self._notices.warn_once(fault, f"a GPU is left out: {fault}.", gap="a GPU that does not answer")
        if reading.nvml_failure:
            text = f"NVML is not available ({reading.nvml_failure}), so {reading.driver.location} is used."
            self._notices.warn_once("fallback", text, every_rank=False)
        hint = self._options.nvidia_smi_path
        if (
            hint
            and reading.driver.backend == "nvidia-smi"
            and hint.strip("~.") not in reading.driver.location
        ):
            self._notices.warn_once("hint", f"nvidia_smi_path={hint!r}: using {reading.driver.location}.")
        for card in reading.cards:
            if "\N{REPLACEMENT CHARACTER}" in card.name:
                text = f"the name of gpu{self.numbers[card.uuid]} ({card.uuid}) is not UTF-8."
                self._notices.warn_once((card.uuid, "name"), text)

    def _tell_of(self, history: CardHistory, sample: Sample, newly_lacking: set[str]) -> None:
        uuid = history.card.uuid
        for cause in dict.fromkeys(sample.faults.values()):
            keys = ", ".join(key for key, why in sample.faults.items() if why == cause)
            what = f"{keys} of " if sample.values else ""
            text = f"cannot read {what}{self._name(uuid)}: {cause}. The charts have a gap until that ends."
            self._notices.warn_once((uuid, cause), text, gap=f"some of gpu{self.numbers[uuid]} ({cause})")
        if lacking := ", ".join(sorted(newly_lacking & self._charted)):
            text = f"{self._name(uuid)} does not report {lacking}."
            self._notices.warn_once((history.card.name, lacking), text, gap=lacking, every_rank=False)
        if history.counter_was_reset:
            text = f"a counter of {self._name(uuid)} was reset. No figure spans the reset."
            self._notices.warn_once((uuid, "reset"), text)
