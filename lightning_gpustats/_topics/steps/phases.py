"""Charts and reports the mean step, its phases and its sections."""

from collections.abc import Iterator, Mapping

from lightning_gpustats._core import sections
from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.totals import BATCHES, DOUBT, INTRA_STEP, SAMPLES, Sums, Totals
from lightning_gpustats._records.labels import (
    OUTSIDE_STEPS,
    PHASES,
    RESTART,
    SUSPENDED,
    hook_of,
    line_of,
)
from lightning_gpustats._records.steps import StepsOfRank, StepsOfRun
from lightning_gpustats._topics import unnamed_forward
from lightning_gpustats._util.clock import Deadline

_MOST_DOUBT = 0.1
_LIKE_BATCHES = 0.05
"""Another rank's report is older than our own figures, so an epoch's short batch may move it this much."""
_CLOCKS = {"cuda": "device", "cpu": "host", "meta": "host"}


class PhaseCollector(Collector):
    name = "step times"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        job = context.job
        absent = set()
        if job.world_size == 1:
            absent.add("rank_wait")
        if not job.framework.sees_forward:
            absent.add("forward")
        if job.stage != "fit":
            absent |= {"backward", "optimizer"}
        self._phases = [phase for phase in PHASES if phase not in absent]
        self._epochs = 0
        self._has_finished = False

    def end_epoch(self) -> None:
        self._epochs += 1

    def values(self, steady: Totals, warmup: Totals) -> Mapping[str, float]:
        if self.context.ledger.has_lost_steps:
            text = "steps that could not be marked (graph capture, or too many marks) are left out."
            self.context.notices.warn_once("marks", text, not_measured="some steps' phases")
        values = {f"{sections.PREFIX}{name}_ms": ms for name, ms in _sections_ms(steady).items()}
        if steady.steps and self.context.options.step_breakdown:
            values |= self._breakdown(steady)
        # The callback that Lightning removed gave these from the first step on, so warm-up stands in.
        return values | self._batch_times(steady if steady.steps else warmup)

    def _breakdown(self, steady: Totals) -> dict[str, float]:
        phases_ms = steady.phases_ms()
        if not self.context.job.framework.sees_forward:
            phases_ms = unnamed_forward.in_other(phases_ms)
        values = {"time/step_ms": sum(phases_ms.values())}
        # A light step that was unlike the others tells only its wait for data.
        is_split_known = steady.counts[DOUBT] <= _MOST_DOUBT * steady.total_s
        for phase in self._charted_phases():
            if not (is_split_known or phase == "data"):
                continue
            values[f"time/{phase}_ms"] = phases_ms[phase]
        if samples_per_s := steady.rate(SAMPLES):
            values["time/samples_per_s"] = samples_per_s
            if shares := self._shares_of_job():
                values["time/job_samples_per_s"] = shares * samples_per_s
        return values

    def _shares_of_job(self) -> float | None:
        """Returns how many times rank zero's samples the whole job gets. None where that is not known.

        Ranks step together. So only their batches can differ, which their running reports tell.
        """
        job = self.context.job
        ranks_per_batch = job.loop.ranks_per_batch()
        if not ranks_per_batch:
            return None
        others = list(self.context.channel.summaries.values())
        if len(others) < job.world_size - 1:
            return None
        shares = float(job.world_size)
        steady = self.context.ledger.steady
        own = (steady.rate(SAMPLES) or 0.0) * steady.mean_step_s
        for other in others:
            theirs = (other.rank.samples_per_s or 0.0) * other.rank.step_ms / 1000
            if not (own and theirs):
                return None
            if abs(theirs / own - 1) > _LIKE_BATCHES:
                shares += theirs / own - 1
        return shares / ranks_per_batch

    def _charted_phases(self) -> list[str]:
        # On any other device, a phase would get the time of whatever it waits for.
        if self.context.job.device.type not in _CLOCKS:
            return []
        if self.context.job.framework.marks_everything:
            return self._phases
        # A phase that was never seen may lie hidden in another, so it is not known to be zero.
        seen = set(map(line_of, self.context.ledger.steady.seconds))
        return [phase for phase in self._phases if phase in seen]

    def _batch_times(self, totals: Totals) -> dict[str, float]:
        options = self.context.options
        intra_s = totals.counts.get(INTRA_STEP)
        if not (totals.steps and intra_s):
            return {}
        seconds = {}
        if options.intra_step_time:
            seconds["intra_step"] = intra_s
        if options.inter_step_time:
            seconds["inter_step"] = max(0.0, totals.total_s - intra_s)
        key = "batch_time/{} (ms)" if options.legacy_names else "time/{}_ms"
        return {key.format(name): 1000 * span / totals.steps for name, span in seconds.items()}

    def evidence(self) -> Iterator[StepsOfRank | StepsOfRun]:
        ledger = self.context.ledger
        is_on = self.context.options.times_phases
        steady = ledger.steady.copy()
        seconds = ledger.seconds()
        suspended_s = seconds.pop(SUSPENDED, 0.0)
        yield StepsOfRun(clock=_CLOCKS.get(self.context.job.device.type, "untrusted") if is_on else "off")
        yield StepsOfRank(
            steady_steps=steady.steps,
            steady_batches=int(steady.counts[BATCHES]),
            warmup_steps=ledger.warmup.steps,
            queued_steps=ledger.queued_steps,
            epochs=self._epochs,
            first_step_ms=None if ledger.first_step_s is None else 1000 * ledger.first_step_s,
            phases_ms=steady.phases_ms() if steady.steps and is_on else {},
            sections_ms=_sections_ms(steady),
            samples_per_s=steady.rate(SAMPLES),
            seconds=self._without_unfinished_step(seconds, steady),
            other_s={hook_of(label): span for label, span in seconds.items() if hook_of(label)},
            restart_s=seconds.get(RESTART, 0.0),
            suspended_s=suspended_s,
        )

    def _without_unfinished_step(self, seconds: Sums, steady: Totals) -> dict[str, float]:
        """Leaves out the step that has not ended.

        A step that hangs or fails would otherwise be taken for a slow phase.
        """
        whole = {}
        for label, span in seconds.items():
            if not (self._has_finished or label.startswith(OUTSIDE_STEPS)):
                span = steady.seconds[label]
            if span > 0:
                whole[label] = round(span, 6)
        return whole

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        self._has_finished = error is None


def _sections_ms(steady: Totals) -> dict[str, float]:
    """Returns the sections' time in the mean step, by the section's name."""
    return {
        key.removeprefix(sections.PREFIX): 1000 * seconds / steady.steps
        for key, seconds in steady.counts.items()
        if steady.steps and key.startswith(sections.PREFIX)
    }
