"""The driver's readings of this process's cards: asked for ahead of a log point, digested off the loop."""

from collections import deque
from collections.abc import Mapping
from functools import partial

from lightning_gpustats._base import clock
from lightning_gpustats._gpu.connection import Connection, Reading
from lightning_gpustats._gpu.counters import MIN_SPAN_S
from lightning_gpustats._gpu.devices import CudaDevice, card_of, chosen_cards
from lightning_gpustats._gpu.history import CardHistory
from lightning_gpustats._gpu.poller import GpuPoller, Query
from lightning_gpustats._gpu.source import Card, Source
from lightning_gpustats._options import Options
from lightning_gpustats._probes import cuda
from lightning_gpustats._probes.gpu_notices import GpuNotices
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._ranks.labels import CardValues
from lightning_gpustats._records import keys

SLOW_S, LATE_S = 2.0, 10.0
# Utilization covers up to a second, and drivers refresh it twice a second. So it stands for steady steps
# only where they have run this long, and where the answer came promptly.
STEADY_S, PROMPT_S = 1.5, 1.0
_QUICK_S, _MARGIN_S = 0.1, 0.02


def _choose(options: Options, device: CudaDevice | None, source: Source) -> list[Card]:
    if options.devices:
        return chosen_cards(source, options.devices)
    return [card_of(source, device)] if device else []


class GpuProbe(Probe):
    name = "GPU readings"
    lead_s = _MARGIN_S

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        job, options = context.job, context.options
        self.latest: dict[str, float] = {}
        """The last values of the card that this process trains on, with its count of "processes"."""
        self._device = device = cuda.cuda_device(job.device)
        # `devices` is the same list on every rank of a node, so one of them reads it.
        self.has_cards = job.local_rank == 0 if options.devices else device is not None
        self._wanted = keys.to_read(options.groups, for_rules=options.report) if self.has_cards else ()
        self._histories: dict[str, CardHistory] = {}
        self._tell = GpuNotices(context, self._names)
        self._met: Reading | None = None
        self._poller: GpuPoller | None = None
        self._first: Query | None = None
        self._query: Query | None = None
        self._asked: deque[int] = deque(maxlen=4)
        self._is_started = False
        self._queries = self._skipped = 0
        self._last_point, self._last_point_at, self._interval_s = -1, 0.0, float("inf")

    def connect(self, wait_s: float) -> Exception | None:
        """Blocks. Returns why the cards cannot be read, if so: the caller raises, or calls `complain`."""
        job, options, device = self.context.job, self.context.options, self._device
        self.context.channel.register(self._numbers())
        # With no card to read, rank zero still lists the machine's.
        if not (self.has_cards or (job.rank == 0 and options.report and job.device.type == "cpu")):
            return None
        connection = Connection(
            partial(_choose, options, device),
            self._wanted,
            backend=options.backend,
            smi_path=options.nvidia_smi_path,
            processes=options.report,
            survey=device is None,
        )
        self._poller = GpuPoller(connection, self._on_result)
        # Libraries call predict in loops, so it waits only where the answer may refuse the run.
        if job.stage != "fit" and not (options.strict or options.devices):
            self._is_started, self._first = True, self._poller.ask()
            return None
        is_answered = self._poller.wait(first := self._poller.ask(), wait_s)
        self._is_started = True
        failure = first.result if is_answered else TimeoutError(f"the driver gave no answer in {wait_s:g} s")
        return failure if self.has_cards and isinstance(failure, Exception) else None

    def complain(self, error: Exception) -> None:
        if self.has_cards:
            self._tell.of_failure(error, has_worked=bool(self._histories))

    @property
    def own_uuid(self) -> str | None:
        """The card that this process trains on."""
        if (device := self._device) is None:
            return None
        is_chosen = self.context.options.devices
        known = (uuid for uuid in self._histories if not is_chosen or uuid.endswith(device.uuid))
        return next(known, f"GPU-{device.uuid}")

    def _numbers(self) -> dict[str, int]:
        """The number in each card's label."""
        if self.context.options.devices or self._device is None:
            return {uuid: history.card.index for uuid, history in self._histories.items()}
        return {self.own_uuid or "": self._device.index}

    def _names(self) -> dict[str, tuple[str, str]]:
        names = {uuid: history.card.name for uuid, history in self._histories.items()}
        unread = self._device.name if self._device else ""
        return {uuid: (f"gpu{number}", names.get(uuid, unread)) for uuid, number in self._numbers().items()}

    def prepare(self, step: int, in_s: float) -> None:
        if self._poller and self._wanted:
            # Steps vary, and a reading that is early does less harm than one that is late.
            self._query = self._poller.ask(step, 0.8 * in_s - self.lead_s)
        elif self.context.options.devices or self._device:
            self.context.channel.send("driver", step, {})  # So that rank zero does not wait for us.

    def request(self, step: int) -> None:
        now = clock.now()
        self._last_point, self._last_point_at, self._interval_s = step, now, now - self._last_point_at
        if not (self._poller and self._wanted):
            return
        self._poller.cancel(self._query)
        running = self._poller.running
        if step in self._asked or (running and running.step == step):
            return
        if running is None or running.result is not None:
            self._query = self._poller.ask(step)
            return
        self._skipped += 1
        if (waited_s := now - running.started_at) >= SLOW_S:
            self.complain(TimeoutError(f"the driver has given no answer for {waited_s:.0f} s"))

    def _on_result(self, query: Query) -> None:
        with self.context.notices.guard("reading the GPU", self.name):
            step, latency_s = query.step, query.latency_s
            if step is not None:
                self._queries += 1
                # Where points come faster than a quick driver answers, its answer goes to the one under way.
                if step <= self._last_point and self._interval_s / 2 < latency_s < _QUICK_S and self._query:
                    step = max(step, self._query.step or 0)
                    if self._poller and step != query.step:
                        self._poller.cancel(self._query)
                self._asked.append(step)
                self.lead_s = max(2 * min(latency_s, SLOW_S) + _MARGIN_S, 0.8 * self.lead_s)
            cards: CardValues = {}
            if isinstance(query.result, Reading):
                cards = self._digest(query.result, query)
            elif query.result and self._is_started:
                self.complain(query.result)
            if step is not None:
                self.context.channel.send("driver", step, cards)

    def _digest(self, reading: Reading, query: Query) -> CardValues:
        channel, timer, latency_s = self.context.channel, self.context.timer, query.latency_s
        if self._met is None or (self._met.driver, self._met.cards) != (reading.driver, reading.cards):
            self._met = reading
            if self.has_cards:
                self._histories = {
                    c.uuid: self._histories.get(c.uuid) or CardHistory(c) for c in reading.cards
                }
                channel.register(self._numbers())
                self._tell.of_driver(reading)
        if latency_s >= SLOW_S:
            self.complain(TimeoutError(f"the driver took {latency_s:.0f} s to answer"))
        cards = {}
        since = timer.steady_since
        is_valid = since is not None and query.started_at - since >= STEADY_S and latency_s <= PROMPT_S
        for uuid, sample in reading.samples.items():
            history = self._histories[uuid]
            newly_lacking = sample.lacking - history.lacking
            values = history.add(sample, query.started_at + latency_s, latency_s)
            if sample.faults or newly_lacking or history.counter_was_reset:
                self._tell.of_card(uuid, sample, newly_lacking, counter_was_reset=history.counter_was_reset)
            if (energy_j := history.energy_j) is not None:
                channel.energy_j[history.card.board] = energy_j
            if query.step is not None and latency_s <= LATE_S:
                cards[uuid] = values
                history.record(values, sample.processes, steady=timer.steady, util_is_valid=is_valid)
                if uuid == self.own_uuid:
                    self.latest = {**values, "processes": len(sample.processes)}
        return cards

    def report(self) -> Mapping[str, object]:
        device, driver = self._device, self._met.driver if self._met else None
        return {
            "gpu": self.own_uuid,
            "gpu_name": device and device.name,
            "capability": device and device.capability,
            "queries": self._queries,
            "queries_skipped": self._skipped,
            "gpus": tuple(history.summary() for history in self._histories.values()),
            "machine_gpus": self._met.machine_uuids if self._met else (),
            "settings": {
                "gpu": device and device.name,
                "backend": driver and driver.backend,
                "driver": driver and driver.version,
                "driver_cuda": driver and driver.cuda_version,
            },
        }

    def close(self, deadline: clock.Deadline, error: BaseException | None) -> None:
        if poller := self._poller:
            self._poller = None
            try:
                self._await_last(poller, deadline)
            finally:
                poller.stop(0.1)

    def _await_last(self, poller: GpuPoller, deadline: clock.Deadline) -> None:
        # The last point's query is awaited, and one for a point that never came is not.
        last = self._query
        if self._first:
            poller.wait(self._first, deadline.left_s)
        if poller.cancel(last) and last and last.step == self._last_point and not poller.running:
            last = poller.ask(last.step)
        else:
            last = poller.running
        has_counted = not self._first or clock.now() - self.context.timer.started_at >= MIN_SPAN_S
        if last and not poller.wait(last, deadline.left_s):
            self.complain(TimeoutError("the driver had given no answer when the run ended"))
        elif self._wanted and has_counted and (self.context.options.report or poller.schedule.last_was_brief):
            poller.wait(poller.ask(), deadline.left_s)  # For the last stretch's energy.
