"""The step, its phases and its sections."""

from collections.abc import Mapping

from lightning_gpustats._base.clock import Deadline
from lightning_gpustats._probes.batches import BATCHES, SAMPLES
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.job import Work
from lightning_gpustats._records.phases import OTHER, OUTSIDE_STEPS, PHASES, RESTART, line_of
from lightning_gpustats._timing import sections
from lightning_gpustats._timing.timer import INTRA_STEP, TimedBatch
from lightning_gpustats._timing.totals import StepTotals, add_to

_BATCH_KEYS = {
    "intra_step_time": ("time/intra_step_ms", "batch_time/intra_step (ms)"),
    "inter_step_time": ("time/inter_step_ms", "batch_time/inter_step (ms)"),
}


def _sections_ms(steady: StepTotals) -> dict[str, float]:
    counts = steady.counts.items() if steady.steps else ()
    return {key: 1000 * seconds / steady.steps for key, seconds in counts if key.startswith(sections.PREFIX)}


class StepProbe(Probe):
    name = "step times"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        job = context.job
        absent = {"rank_wait"} if job.world_size == 1 or job.front_end != "trainer" else set()
        absent |= set() if job.stage == "fit" else {"backward", "optimizer"}
        self._phases = [phase for phase in PHASES if phase not in absent]
        self._sections: sections.SectionRecorder | None = None
        self._epochs = 0
        self._is_finished = False
        self._data_s = self._stall_s = self._waited_s = 0.0
        self._waits = 0

    def begin_loop(self) -> None:
        self._sections = sections.SectionRecorder(self.context.notices, self.context.timer)

    def end_batch(self, work: Work, step: int | None) -> None:
        if self._sections and self._sections.host_s:
            add_to(self.context.timer.counts, self._sections.take_host_seconds())

    def end_epoch(self) -> None:
        self._epochs += 1

    def batch_timed(self, batch: TimedBatch) -> None:
        """Stalls are counted by batch, since they average out in a step of many."""
        waited_s = batch.totals.seconds.get("data", 0.0)
        wait_s, self._waited_s = waited_s - self._waited_s, waited_s * (batch.step is None)
        is_accumulating = batch.step is None and wait_s > 0  # A validation's batch adds no wait.
        if batch.steady or (is_accumulating and self._waits):
            self._data_s, self._waits = self._data_s + wait_s, self._waits + 1
            usual_s = self._data_s / self._waits
            self._stall_s += wait_s - usual_s if wait_s > 1.5 * usual_s else 0.0

    def values(self, steady: StepTotals, warmup: StepTotals) -> Mapping[str, float]:
        options = self.context.options
        if self.context.timer.lost_marks:
            text = "steps that could not be marked (graph capture, or too many marks) are left out."
            self.context.notices.warn_once("marks", text, gap="some steps' phases")
        values = {f"{key}_ms": ms for key, ms in _sections_ms(steady).items()}
        if steady.steps and "step_breakdown" in options.groups:
            phases = steady.phases_ms()
            values["time/step_ms"] = sum(phases.values())
            values.update((f"time/{phase}_ms", phases[phase]) for phase in self._charted_phases())
            if samples_per_s := steady.rate(SAMPLES):
                values["time/samples_per_s"] = samples_per_s
        # The removed callback gave these from the first step on, so warm-up stands in at first.
        steps = steady if steady.steps else warmup
        if steps.steps and (intra_s := steps.counts.get(INTRA_STEP)):
            both_s = (intra_s, max(0.0, steps.total_s - intra_s))
            for (switch, keys), seconds in zip(_BATCH_KEYS.items(), both_s, strict=True):
                if switch in options.groups:
                    values[keys[options.legacy_names]] = 1000 * seconds / steps.steps
        return values

    def _charted_phases(self) -> list[str]:
        """Outside a Trainer, a phase that was never seen may lie hidden in another, so it is not zero."""
        if self.context.job.front_end == "trainer":
            return self._phases
        seen = set(map(line_of, self.context.timer.totals.steady.seconds))
        return [phase for phase in self._phases if phase in seen]

    def report(self) -> Mapping[str, object]:
        timer, is_on = self.context.timer, self.context.options.times_phases
        steady, seconds, first_s = timer.totals.steady.copy(), timer.seconds(), timer.totals.first_step_s
        kind = {"cuda": "device", "cpu": "host"}.get(self.context.job.device.type, "untrusted")
        whole = seconds.copy()
        for label in [label for label in whole if not (self._is_finished or label.startswith(OUTSIDE_STEPS))]:
            whole[label] = steady.seconds[label]
        return {
            "seconds": {label: round(span, 6) for label, span in whole.items() if span > 0},
            "steady_batches": int(steady.counts[BATCHES]),
            "epochs": self._epochs,
            "clock": kind if is_on else "off",
            "steady_steps": steady.steps,
            "warmup_steps": timer.totals.warmup.steps,
            "first_step_ms": None if first_s is None else 1000 * first_s,
            "phases_ms": steady.phases_ms() if steady.steps and is_on else {},
            "sections_ms": {k.removeprefix(sections.PREFIX): ms for k, ms in _sections_ms(steady).items()},
            "samples_per_s": steady.rate(SAMPLES),
            "restart_s": seconds.get(RESTART, 0.0),
            "stall_s": self._stall_s,
            "other_s": {k.partition("/")[2]: s for k, s in seconds.items() if k.startswith(f"{OTHER}/")},
        }

    def close(self, deadline: Deadline, error: BaseException | None) -> None:
        self._is_finished = error is None
        if self._sections:
            self._sections.stop()
