"""The driver's readings of this process's cards. They are asked for ahead of each log point."""

import math
from collections import deque
from collections.abc import Iterator

from lightning_gpustats._core import cuda
from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.ranks.labels import CardValues
from lightning_gpustats._records import metrics
from lightning_gpustats._records.asking import CardNow
from lightning_gpustats._records.gpu import UTILIZATION_PERIOD_S, GpuOfRank, GpusOfRun
from lightning_gpustats._records.host import SettingsOfRun
from lightning_gpustats._topics.gpu.cards import Cards
from lightning_gpustats._topics.gpu.driver.connection import Connection, Reading
from lightning_gpustats._topics.gpu.driver.poller import GpuPoller, Query
from lightning_gpustats._topics.gpu.driver_warnings import DriverWarnings
from lightning_gpustats._util import clock
from lightning_gpustats._util.counters import MIN_SPAN_S

WAIT_S = 1.8
"""For the driver's first answer. The promised 2 s must hold the rest of the start too."""
STRICT_WAIT_S = 30.0
SLOW_S = 2.0
"""An answer that takes this long gets a warning."""
LATE_S = 10.0
"""One that takes longer is not charted."""
# Utilization covers up to a second, and drivers refresh it twice a second. So it stands for steady steps
# only where they have run for STEADY_S, and where the answer came within PROMPT_S.
STEADY_S = 1.5
PROMPT_S = 1.0
_QUICK_S = 0.1
_MARGIN_S = 0.02
_GOLDEN_SHARE = (math.sqrt(5) - 1) / 2
"""Moving on by this share covers a step evenly after any number of readings. Random moments leave gaps."""


class ReadingCollector(Collector):
    name = "GPU readings"
    lead_s = _MARGIN_S

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.cards = Cards(context)
        self._warnings = DriverWarnings(context, self.cards)
        self._guard = context.notices.guard("reading the GPU", self.name)
        self._wanted: tuple[metrics.Metric, ...] = ()
        self._poller: GpuPoller | None = None
        self._met: Reading | None = None
        """The first reading from the present source."""
        self._latest: tuple[float, Reading] | None = None
        """With when it was asked for."""
        self._unawaited_first: Query | None = None
        self._latest_query: Query | None = None
        self._answered_steps: deque[int] = deque(maxlen=4)
        self._is_admitted = False
        self._stopped_at: float | None = None
        self._share_of_step = 0.0
        self._queries = 0
        self._skipped = 0
        self._last_point = -1
        self._last_point_at = 0.0
        self._between_points_s = math.inf

    # On the training thread.

    def start(self) -> None:
        job = self.context.job
        options = self.context.options
        self.context.shared.read_cards = self._read_now
        if job.is_device_known or self.cards.chosen:
            # Libraries call predict in loops, so it waits only where the answer may refuse the run.
            failure = self._connect(waits=job.stage == "fit" or options.strict or bool(options.devices))
            self._warnings.at_start(failure if self.cards.has_any else None)

    def meet_device(self) -> None:
        self.cards.device = cuda.describe(self.context.job.device)
        if not self.cards.chosen:
            self._connect(waits=False)
        self._warnings.at_start(None)

    def _connect(self, *, waits: bool) -> Exception | None:
        """Returns why the cards cannot be read, if the driver's first answer was awaited and tells so."""
        job = self.context.job
        options = self.context.options
        if self.cards.has_any:
            self._wanted = metrics.to_read(options.groups, for_rules=options.report)
        self.context.channel.register(self.cards.numbers())
        # With no card to read, rank zero still lists the machine's.
        lists_the_machines = job.rank == 0 and options.report and job.device.type == "cpu"
        if not (self.cards.has_any or lists_the_machines):
            return None
        connection = Connection(
            self.cards.choose,
            self._wanted,
            backend=options.backend,
            smi_path=options.smi_path,
            processes=options.report,
            survey=self.cards.device is None,
        )
        self._poller = GpuPoller(connection, self._on_result)
        if not waits:
            self._is_admitted = True
            self._unawaited_first = self._poller.ask()
            return None
        wait_s = STRICT_WAIT_S if options.strict else WAIT_S
        first = self._poller.ask()
        is_answered = self._poller.wait(first, wait_s)
        self._is_admitted = True
        if not is_answered:
            return TimeoutError(f"the driver gave no answer in {wait_s:g} s")
        return first.result if isinstance(first.result, Exception) else None

    def prepare(self, step: int, in_s: float, step_s: float) -> None:
        if self._poller and self._wanted:
            self._latest_query = self._poller.ask(step, self._moment_to_ask_s(in_s, step_s) - self.lead_s)
        elif self.cards.chosen or self.cards.device:
            self.context.channel.send("driver", step, {})  # So that rank zero does not wait for us.

    def _moment_to_ask_s(self, in_s: float, step_s: float) -> float:
        """Returns the seconds from now. A plain reading sees only part of a long step, so it moves about."""
        if step_s < UTILIZATION_PERIOD_S / 2:
            return 0.8 * in_s  # Steps vary, and a reading that is early does less harm than one that is late.
        self._share_of_step = (self._share_of_step + _GOLDEN_SHARE) % 1
        return in_s - self._share_of_step * step_s

    def request(self, step: int) -> None:
        now = clock.now()
        self._between_points_s = now - self._last_point_at
        self._last_point = step
        self._last_point_at = now
        if not (self._poller and self._wanted) or step in self._answered_steps:
            return
        self._poller.cancel(self._latest_query)
        running = self._poller.running
        if step in self._answered_steps or (running and running.step == step):
            return
        if running is None or running.result is not None:
            self._latest_query = self._poller.ask(step)
            return
        self._skipped += 1
        waited_s = now - running.started_at
        if waited_s >= SLOW_S:
            self._warnings.of_failure(TimeoutError(f"the driver has given no answer for {waited_s:.0f} s"))

    def stop(self, deadline: clock.Deadline, error: BaseException | None) -> None:
        poller = self._poller
        if poller is None:
            return
        try:
            if self._stopped_at is None:  # After a Ctrl-C, this is called again.
                self._stopped_at = clock.now()
                self._await_last(poller, deadline)
        finally:
            poller.stop(0.1)
        self._poller = None

    def _await_last(self, poller: GpuPoller, deadline: clock.Deadline) -> None:
        """Waits for the last reading.

        The last point's query is awaited, and one for a point that never came is not.
        """
        first = self._unawaited_first
        latest = self._latest_query
        if first and (first.started_at or latest is None):  # A later query may have taken its place.
            poller.wait(first, deadline.left_s)
        had_not_begun = poller.cancel(latest)
        last = poller.running
        if had_not_begun and latest and latest.step == self._last_point and not last:
            last = poller.ask(latest.step)
        if last and not poller.wait(last, deadline.left_s):
            self._warnings.of_failure(TimeoutError("the driver had given no answer when the run ended"))
            return
        # One more pass gives the last stretch's energy.
        is_too_short = self._unawaited_first and clock.now() - self.context.tape.started_at < MIN_SPAN_S
        is_energy_needed = self.context.options.report or poller.schedule.last_was_brief
        if self._wanted and is_energy_needed and not is_too_short:
            poller.wait(poller.ask(), deadline.left_s)

    # On the poller's thread.

    def _on_result(self, query: Query) -> None:
        with self._guard:
            step = None if query.step is None else self._count_answer(query, query.step)
            values: CardValues = {}
            if isinstance(query.result, Reading):
                values = self._digest(query.result, query)
            elif query.result and self._is_admitted:
                self._warnings.of_failure(query.result)
            if step is not None:
                self.context.channel.send("driver", step, values)

    def _count_answer(self, query: Query, step: int) -> int:
        """Returns the step to chart it under."""
        self._queries += 1
        self.lead_s = max(2 * min(query.latency_s, SLOW_S) + _MARGIN_S, 0.8 * self.lead_s)
        # Where points come faster than a quick driver answers, its answer goes to the one under way.
        is_overtaken = step <= self._last_point and self._between_points_s / 2 < query.latency_s < _QUICK_S
        latest = self._latest_query
        if is_overtaken and latest and latest.step is not None and latest.step > step:
            step = latest.step
            if poller := self._poller:
                poller.cancel(latest)
        self._answered_steps.append(step)
        return step

    def _digest(self, reading: Reading, query: Query) -> CardValues:
        self._meet(reading)
        self._latest = (query.started_at, reading)
        if query.latency_s >= SLOW_S:
            self._warnings.of_failure(TimeoutError(f"the driver took {query.latency_s:.0f} s to answer"))
        tape = self.context.tape
        steady_since = tape.steady_since
        valid_age_s = -math.inf
        if steady_since is not None and query.latency_s <= PROMPT_S:
            valid_age_s = query.started_at - steady_since - STEADY_S
        charted = {}
        for uuid, sample in reading.samples.items():
            history = self.cards.histories[uuid]
            newly_lacking = sample.lacking - history.lacking
            values = history.add(sample, query.started_at + query.latency_s, query.latency_s)
            if sample.faults or newly_lacking or history.counter_was_reset:
                self._warnings.of_card(uuid, sample, newly_lacking)
            if (energy_j := history.energy_j) is not None:
                self.context.channel.energy_j[history.card.board] = energy_j
            if uuid == self.cards.own_uuid and "mem_used_mib" in values and self._is_reserve_known(query):
                self.cards.reserve.note_card(values["mem_used_mib"])
            if query.step is None or query.latency_s > LATE_S:
                continue
            charted[uuid] = values
            history.record(values, sample, steady=tape.is_steady, valid_age_s=valid_age_s)
            if uuid == self.cards.own_uuid:
                self.context.shared.gpu_reading = {**values, "processes": len(sample.processes)}
        return charted

    def _is_reserve_known(self, query: Query) -> bool:
        """Tells whether torch's reserve was read lately: after the loop's end, or at the log point before."""
        if self._stopped_at is not None:
            return query.started_at >= self._stopped_at
        return self._queries > 1 and "allocator" in self.context.options.groups

    def _meet(self, reading: Reading) -> None:
        """Takes note of the first answer, and of the first from another source."""
        if self._met and (self._met.driver, self._met.cards) == (reading.driver, reading.cards):
            return
        self._met = reading
        if self.cards.has_any:
            self.cards.meet(reading.cards)
            self.context.channel.register(self.cards.numbers())
            self._warnings.of_driver(reading)

    # On any thread.

    def _read_now(self) -> tuple[CardNow, ...]:
        """Returns nothing where the driver gives no prompt answer, and never an earlier reading."""
        poller = self._poller
        if not (poller and self._wanted):
            return ()
        asked_at = clock.now()
        poller.wait(poller.ask(), PROMPT_S)
        read_at, reading = self._latest or (-math.inf, None)
        if reading is None or read_at < asked_at:
            return ()
        return tuple(
            CardNow(uuid, sample.values.get("util_pct"), sample.values.get("mem_used_mib"))
            for uuid, sample in reading.samples.items()
        )

    def evidence(self) -> Iterator[GpuOfRank | GpusOfRun | SettingsOfRun]:
        device = self.cards.device
        met = self._met
        yield GpuOfRank(
            gpu=self.cards.own_uuid,
            gpu_name=device.name if device else None,
            capability=device.capability if device else None,
            queries=self._queries,
            queries_skipped=self._skipped,
        )
        yield GpusOfRun(
            gpus=self.cards.summaries(),
            machine_gpus=met.machine_uuids if met else (),
        )
        yield SettingsOfRun(
            settings={
                "gpu": device.name if device else None,
                "backend": met.driver.backend if met else None,
                "driver": met.driver.version if met else None,
                "driver_cuda": met.driver.cuda_version if met else None,
            }
        )
