"""The run over time, in a few hundred points."""

from collections.abc import Iterator

from lightning_gpustats._core import sharding
from lightning_gpustats._core.collector import DONE, Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.step import StepBatch
from lightning_gpustats._records.steps import StepsOfRun
from lightning_gpustats._topics.steps.timeline_bucket import Mean, TimelineBucket
from lightning_gpustats._util import clock, host
from lightning_gpustats._util.backoff import RestWhileUnchanged
from lightning_gpustats._util.series import BoundedSeries

MOST_POINTS = 255
"""Odd, so that all the points pair up when there is one too many."""
_SHARE_FOR_STOLEN_TIME = 0.001
"""Of a core, for reading it."""
_STOLEN_TIME_AT_ONCE_S = 0.001
"""Of that share, no more is saved up."""
_SHORTEST_POINT_S = 0.04
"""Points for single steps that are much shorter would cost more than those steps' marks."""
_READ_HOST_EVERY_S = 0.2
_CHANGE_OF_PACE = 0.15
_RECENT_STEPS = 8
"""The quickest of these tells the pace, so that one slow step prompts nothing."""
_SHARE_FOR_COUNTING = 0.001
"""Of a core. A model of 20,000 modules takes 60 ms to count."""
_COUNTING_AT_ONCE_S = 0.01


class TimelineCollector(Collector):
    name = "the timeline"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._buckets = BoundedSeries[TimelineBucket](MOST_POINTS, TimelineBucket.plus)
        self._open = TimelineBucket()
        self._steps_in_open = 0
        self._gpu_reading = context.shared.gpu_reading
        self._of_host: dict[str, Mean] = {}
        """The latest reading, which several points may share."""
        self._recompiles = 0
        self._trainable: int | None = None
        self._counted_at_pace_s = 0.0
        self._for_counting = clock.CpuAllowance(_COUNTING_AT_ONCE_S, _SHARE_FOR_COUNTING)
        self._starved_s: float | None = None
        self._stolen = host.StolenTime()
        self._stolen_timing = RestWhileUnchanged()
        self._for_stolen_time = clock.CpuAllowance(_STOLEN_TIME_AT_ONCE_S, _SHARE_FOR_STOLEN_TIME)
        self._all_starved_s = 0.0
        self._cpu_read = (clock.process_cpu_s(), clock.now())

    def probe(self, probe: Probe) -> bool | None:
        if not probe.steps_before:
            return None
        self._count_trainable()  # In warm-up, to learn whether the model is too large to count often.
        return DONE

    def start(self) -> None:
        self.tick()

    def tick(self) -> None:
        if not self._for_stolen_time.is_left():
            return
        with self._for_stolen_time:
            if self._stolen_timing.is_due():
                self._stolen_timing.note(self._stolen.read())
            # torch's threads work in lockstep, so each holds all up.
            if self.context.job.device.type == "cpu":
                self._all_starved_s = host.starved_of_all_threads_s()

    def on_steps(self, block: StepBatch) -> None:
        if not block.steps:
            return
        self._take_recompiles()
        if self._buckets.stride == 1:
            self._widen_for_short_steps()
        trainable = self._trainable_during(block)
        steps = block.steps
        while steps:
            bucket = self._open
            bucket.trainable = trainable if bucket.trainable == trainable or not bucket.steps else None
            room = self._buckets.stride - self._steps_in_open
            bucket.add_steps(steps[:room])
            self._steps_in_open += min(room, len(steps))
            steps = steps[room:]
            if not steps:  # The reading was taken for a log point, which is where a block ends.
                self._take_gpu_reading()
            if self._steps_in_open < self._buckets.stride:
                break
            self._open = TimelineBucket()
            self._steps_in_open = 0
            if clock.now() - self._cpu_read[1] >= _READ_HOST_EVERY_S or not self._of_host:
                self._of_host = {"host_mib": (host.resident().mib, 1.0), "host_cpu_pct": self._cpu()}
                bucket.starved_s = self._newly_starved_s()
            bucket.means = {**bucket.means, **self._of_host} if bucket.means else self._of_host
            self._buckets.add(bucket)

    def _widen_for_short_steps(self) -> None:
        steady = self.context.ledger.steady
        if steady.steps >= _RECENT_STEPS and steady.total_s > 0:
            self._buckets.stride = max(1, int(_SHORTEST_POINT_S * steady.steps / steady.total_s))

    def _trainable_during(self, block: StepBatch) -> int | None:
        """Returns the number of weights that trained.

        None where the count may have changed. Counting is slow, so only a change of pace prompts it.
        """
        steady_s = [step.total_s for step in block.steps if step.is_steady]
        pace_s = min(steady_s[-_RECENT_STEPS:], default=self._counted_at_pace_s)
        if abs(pace_s - self._counted_at_pace_s) <= _CHANGE_OF_PACE * pace_s:
            return self._trainable
        if not self._for_counting.is_left():
            return None
        before = self._trainable
        self._counted_at_pace_s = pace_s
        self._count_trainable()
        return self._trainable if before in (None, self._trainable) else None

    def _count_trainable(self) -> None:
        with self._for_counting:
            count = sharding.count_weights(self.context.job.loop)
        self._trainable = count.trainable if count and count.trainable else None

    def _take_gpu_reading(self) -> None:
        shared = self.context.shared
        if shared.gpu_reading is not self._gpu_reading:
            self._gpu_reading = shared.gpu_reading
            self._open.add_readings(self._gpu_reading)

    def _take_recompiles(self) -> None:
        shared = self.context.shared
        if shared.recompiles != self._recompiles:
            self._open.add_events("recompile", shared.recompiles - self._recompiles)
            self._recompiles = shared.recompiles

    def _cpu(self) -> Mean:
        """Returns the CPU's use since it was last asked, weighted by that time."""
        cpu_before_s, before = self._cpu_read
        self._cpu_read = (clock.process_cpu_s(), clock.now())
        return 100 * (self._cpu_read[0] - cpu_before_s), self._cpu_read[1] - before

    def _newly_starved_s(self) -> float:
        # A step needs two cores in turn: the training thread's, and that of the worker that it waits for.
        total_s = max(host.starved_s(), self._all_starved_s) + 2 * self._stolen.seconds
        before_s = total_s if self._starved_s is None else self._starved_s
        self._starved_s = max(before_s, total_s)
        return self._starved_s - before_s

    def evidence(self) -> Iterator[StepsOfRun]:
        tape = self.context.tape
        buckets = self._buckets.items()
        rest = self._open.plus(TimelineBucket())
        rest.trainable = self._open.trainable if rest.steps else self._trainable
        rest.add_pauses(dict(self.context.ledger.open_step.outside or {}))
        if tape.step is not None and not rest.is_empty:
            rest.ended_at = tape.since
            rest.last_step = tape.step
            buckets.append(rest)
        yield StepsOfRun(timeline=tuple(bucket.as_point(tape.started_at) for bucket in buckets))
