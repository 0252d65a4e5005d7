"""Times the model's parts in a few of the probe steps."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from lightning_gpustats._core import sharding, weights
from lightning_gpustats._core.batch_size import BatchSize
from lightning_gpustats._core.collector import DONE, Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.step import StepBatch
from lightning_gpustats._core.tape import WARMUP_STEPS
from lightning_gpustats._core.totals import new_sums
from lightning_gpustats._private_api import dynamo, tensors
from lightning_gpustats._records.modules import LEAST_IGNORED_SHARE, ModulesOfRun
from lightning_gpustats._topics import accounting
from lightning_gpustats._topics.modules import rows
from lightning_gpustats._topics.modules.batch_places import BatchPlaces
from lightning_gpustats._topics.modules.parts import Parts
from lightning_gpustats._topics.modules.stopwatch import WAS_COMPILING, Stopwatch, Tally
from lightning_gpustats._topics.modules.stream_clock import ModuleClock, StreamClock
from lightning_gpustats._util.backoff import Milestones
from lightning_gpustats._util.clock import Deadline

STEADY_STEPS = 3
_MOST_STEADY_STEPS = 12
"""Where the first ones differ, do not cover the mean step, or leave some of a step's places untimed."""
_SPARE_BATCHES = 7
_RARE_SHARE = 0.05
"""Of the steps. Stalls that come more often are part of the mean step."""
_MOST_TRIES = 17
_COST_OF_CALL_S = 0.00025
"""To time one call of a module, forward and backward, on a slow host."""
_SPARE_S = 1.0
"""For a full garbage collection that our allocations may set off."""
_COST_OF_WALK_S = 1e-5
"""To list one module, whether it is called or not."""
_QUICK_WALK_S = 0.02
_MOST_COST_SHARE = 0.005
_SHORTEST_RUN_S = 60.0
_MOST_MODULES_IN_WARMUP = round(_MOST_COST_SHARE * _SHORTEST_RUN_S / (_COST_OF_CALL_S * (1 + STEADY_STEPS)))
"""So many can afford a timed batch in warm-up and in each steady step of the shortest run."""


def collectors(context: Context) -> list[Collector]:
    options = context.options
    is_wanted = options.modules and options.report and context.job.stage == "fit" and context.job.rank == 0
    return [ModuleCollector(context)] if is_wanted else []


class ModuleCollector(Collector):
    """Times the modules.

    It times the first batch of the last step of warm-up if it can, so that a short run has figures too.

    The steady steps come once the verdict has enough others, since a timed step counts in no figure.
    """

    name = "time by module"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._parts: Parts | None = None
        self._clock: ModuleClock | None = None
        self._running: Stopwatch | None = None
        self._unread: list[Stopwatch] = []
        self._steady: list[Tally] = []
        self._have_all_run = False
        self._modules = 0
        self._tries = 0
        """How many steady steps it has set out to time. It numbers them too, with 0 for warm-up."""
        self._places = BatchPlaces()
        self._places_to_time: set[int] = set()
        """In the present step."""
        self._place = 0
        """Of the present batch in its step."""
        self._calls_in_batch = 0
        self._batches_in_step = 1
        self._is_done = False
        self._later_batches: Milestones | None = None
        self._last_flaw: str | None = None
        """Why the last batch that it tried has no valid times, if that batch was steady."""
        self._record = ModulesOfRun()

    def probe(self, probe: Probe) -> bool | None:
        if probe.steps_before == WARMUP_STEPS - 1:
            self._begin_in_warmup()
        if not probe.is_steady:
            return None
        self._read()
        has_enough = self._tries >= _MOST_TRIES or self._has_timed_enough()
        is_at_rest = has_enough and not (self._unread or self._running)
        if is_at_rest and not self._is_done and self._ignores_targets():
            self._time_again_if_due()
            return None
        if self._is_done or is_at_rest:
            self._is_done = True
            return DONE
        if not has_enough and self._has_enough_steps() and (batches := self._affordable_batches()):
            probe.is_next_wanted = True  # Steps in a row show each kind as often as it comes.
            if not self._running:
                self._time_this_step(batches)
        return None

    def _time_this_step(self, batches: int) -> None:
        self._tries += 1
        if self._tries == 1:
            self._parts = None  # The model may have changed since warm-up.
        self._places_to_time = self._places.take(batches, self._batches_in_step)
        self._begin_if_chosen()

    def _begin_if_chosen(self) -> None:
        if self._place in self._places_to_time and not self._is_done:
            self._begin()

    def _ignores_targets(self) -> bool:
        return any(part.ignored_share >= LEAST_IGNORED_SHARE for part in self._record.modules)

    def _time_again_if_due(self) -> None:
        """Times a batch whenever the run has doubled, since what a loss ignores may follow a schedule."""
        if self._later_batches is None:
            self._later_batches = Milestones(2, first=2 * self.context.tape.steps)
        if self._later_batches.is_due(self.context.tape.steps) and self._affordable_batches():
            self._time_this_step(1)

    def _begin_in_warmup(self) -> None:
        """Times a batch in warm-up, where that is affordable.

        A model of many modules can afford one batch in its first minute, and a steady one tells more.
        """
        models = weights.models_among(self.context.job.loop.objects())
        self._modules = len(list(chain.from_iterable(map(weights.layers_in, models))))
        if self._modules <= _MOST_MODULES_IN_WARMUP:
            self._begin()

    def _has_timed_enough(self) -> bool:
        step_of_each_batch = [tally.step for tally in self._steady] + [each.step for each in self._unread]
        has_gone_round = len(step_of_each_batch) >= self._batches_in_step
        is_simple = len(rows.by_kind(self._steady)) <= 1 and self._covers_the_mean_step()
        wanted_steps = STEADY_STEPS if is_simple and has_gone_round else _MOST_STEADY_STEPS
        return len(set(step_of_each_batch)) >= wanted_steps

    def _covers_the_mean_step(self) -> bool:
        """Tells whether the rows cover the mean step. Safe on any thread."""
        ledger = self.context.ledger
        steady = ledger.steady.copy()
        if not (steady.steps and self._record.modules):
            return True
        stalls = ledger.stalls.tally()
        are_stalls_rare = sum(stalls.counts.values()) <= _RARE_SHARE * steady.steps + 1
        stalled_s = stalls.seconds if are_stalls_rare else new_sums()
        usual_s = sum(steady.seconds[label] - stalled_s[label] for label in ("forward", "backward"))
        return rows.covers(
            self._record.modules, 1000 * usual_s / steady.steps, have_all_run=self._have_all_run
        )

    def _has_enough_steps(self) -> bool:
        tape = self.context.tape
        steady = self.context.ledger.steady
        batches = steady.steps * tape.batches / max(1, tape.steps + 1)
        unread_steps = tape.steps - WARMUP_STEPS - steady.steps
        are_many = accounting.are_many(steady.steps + unread_steps, batches + unread_steps - _SPARE_BATCHES)
        return are_many or accounting.are_long(steady.steps, steady.total_s)

    def _affordable_batches(self) -> int:
        """Returns how many batches may be timed now.

        A model of many modules waits until the run has lasted long enough.
        """
        tape = self.context.tape
        elapsed_s = tape.since - tape.started_at
        walk_s = self._modules * _COST_OF_WALK_S
        if not self._tries and walk_s > max(_QUICK_WALK_S, _MOST_COST_SHARE * elapsed_s):
            return 0
        if not self._calls_in_batch:
            return 1  # It will show what a batch costs.
        budget_s = _MOST_COST_SHARE * max(_SHORTEST_RUN_S, elapsed_s)
        in_whole_run = int(budget_s / (self._calls_in_batch * _COST_OF_CALL_S))
        so_far = 1 + self._places.taken  # With the one in warm-up.
        return max(in_whole_run - so_far, 0 if self._tries else 1)

    def _begin(self) -> None:
        context = self.context
        device = context.job.device
        models = weights.models_among(context.job.loop.objects())
        if self._running or not models or device.type not in ("cpu", "cuda") or tensors.is_profiler_on():
            return
        if self._parts is None:
            if sharding.kind_of(context.job.loop):
                self._give_up("the model is sharded, so its parts also wait for other ranks")
                return
            self._parts = Parts(models)
        obstacle = self._parts.obstacle
        if not dynamo.compiles_only_modules(bool(self._parts.compiled())):
            obstacle = "torch.compile runs code outside the compiled modules"
        if obstacle:
            self._give_up(obstacle)
            return
        if self._clock is None:
            self._clock = (
                StreamClock(device, context.tape.device_clock) if device.type == "cuda" else ModuleClock()
            )
        self._running = Stopwatch(self._parts, context.tape, self._clock, self.guard, step=self._tries)
        self._running.start()

    def _give_up(self, why: str) -> None:
        self._is_done = True
        if not self._record.modules:
            self.context.notices.leave_out(f"{self.name} ({why})")

    def after_batch(self, size: BatchSize, step: int | None) -> bool | None:
        tape = self.context.tape
        if step is None:
            self._place += 1
        else:
            self._place = 0
            self._places_to_time.clear()
            self._batches_in_step = max(1, round(tape.batches / (tape.steps + 1)))
        if self._running:
            self._end_batch(self._running)
        elif self._is_done:
            return DONE
        self._begin_if_chosen()
        return None

    def _end_batch(self, stopwatch: Stopwatch) -> None:
        tape = self.context.tape
        if tape.steps >= WARMUP_STEPS:
            tape.skip_step(is_measuring=True, at_most_s=_SPARE_S + 10 * stopwatch.calls * _COST_OF_CALL_S)
        if stopwatch.needs_another_batch():
            return
        self._running = None
        stopwatch.stop()
        self._calls_in_batch = stopwatch.calls
        self._unread.append(stopwatch)
        if stopwatch.flaw:
            self._places_to_time.clear()

    def on_steps(self, block: StepBatch) -> bool | None:
        self._read()
        return DONE if self._is_done and not (self._unread or self._running) else None

    def _read(self) -> None:
        while self._unread:
            stopwatch = self._unread[0]
            is_steady = stopwatch.step > 0
            tally = stopwatch.read() if stopwatch.flaw is None else None
            if tally is None and stopwatch.flaw is None:
                return
            self._unread.pop(0)
            self._last_flaw = stopwatch.flaw if is_steady else None
            if stopwatch.flaw and stopwatch.flaw != WAS_COMPILING:
                self._give_up(stopwatch.flaw)
            elif tally and tally.calls and stopwatch.flaw is None:
                self._steady += [tally] * is_steady
                figures = rows.Figures(self._steady or [tally], self._batches_in_step)
                self._have_all_run = rows.have_all_run(stopwatch.top, figures)
                self._record = ModulesOfRun(
                    modules=rows.choose(stopwatch.top, figures),
                    module_steps=len({each.step for each in self._steady}),
                    drops_padding=tally.drops_padding,
                    fetch_calls_model=tally.fetch_calls_model or self._record.fetch_calls_model,
                )

    def evidence(self) -> Iterator[ModulesOfRun]:
        if not self._covers_the_mean_step():
            yield ModulesOfRun(fetch_calls_model=self._record.fetch_calls_model)
            return
        record = self._record
        steady = self.context.ledger.steady.copy()
        if steady.steps:
            record = replace(record, modules=rows.within(record.modules, steady.phases_ms()))
        yield record

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        if self._running:
            self._running.stop()
            self._running = None
        self._read()
        if self._last_flaw:
            self._give_up(self._last_flaw)
        if not self._covers_the_mean_step():
            unmeasured = f"{self.name} (the timed steps were not like the others)"
            self.context.notices.leave_out(unmeasured)
