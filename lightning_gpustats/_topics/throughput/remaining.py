"""How long a run has left, at its pace so far."""

from collections.abc import Iterator
from dataclasses import dataclass

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.job import Plan
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.step import StepBatch
from lightning_gpustats._core.totals import by_line
from lightning_gpustats._records.labels import CHECKPOINT, OUTSIDE_STEPS, VALIDATION
from lightning_gpustats._records.throughput import ThroughputOfRun
from lightning_gpustats._util import clock


@dataclass
class _Pauses:
    """Validations, or checkpoints. Each is dated by how many steps came before it."""

    count: int = 0
    seconds: float = 0.0
    first_step: int = 0
    last_step: int = 0

    def add(self, step: int, seconds: float) -> None:
        if seconds <= 0:
            return
        if not self.count:
            self.first_step = step
        self.count += 1
        self.seconds += seconds
        self.last_step = step

    def seconds_until(self, last_step: float, *, is_resumed: bool) -> float | None:
        """Returns what those still to come will take. None until their interval is known."""
        intervals = self.count
        since_step = 0
        if is_resumed:  # It began somewhere within an interval.
            intervals -= 1
            since_step = self.first_step
        if intervals < 1 or self.last_step <= since_step:
            return None
        to_come = (last_step - self.last_step) * intervals // (self.last_step - since_step)
        return to_come * self.seconds / self.count


class RemainingCollector(Collector):
    name = "the time left"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._plan = Plan()
        self._planned_at = 0.0
        self._has_epoch_ended = False
        self._validations = _Pauses()
        self._checkpoints = _Pauses()

    def probe(self, probe: Probe) -> None:
        if probe.is_thorough or self._has_epoch_ended:
            self._has_epoch_ended = False
            probe.at_end(self.guard, self._ask_for_plan)

    def end_epoch(self) -> None:
        self._has_epoch_ended = True  # Only now may an epoch's length be known.

    def _ask_for_plan(self, step: int) -> None:
        self._plan = self.context.job.loop.plan(step + 1 - self.context.job.step_origin)
        self._planned_at = clock.now()

    def on_steps(self, block: StepBatch) -> None:
        for step in block.steps:
            if step.outside:
                seconds = by_line(step.outside, OUTSIDE_STEPS)
                steps_before = step.number - self.context.job.step_origin
                self._validations.add(steps_before, seconds[VALIDATION])
                self._checkpoints.add(steps_before, seconds[CHECKPOINT])

    def evidence(self) -> Iterator[ThroughputOfRun]:
        plan = self._plan
        limits_s = []
        if plan.seconds is not None:
            limits_s.append(plan.seconds - (clock.now() - self._planned_at))
        if plan.steps is not None:
            by_steps_s = self._seconds_until(plan.steps)
            if by_steps_s is None:  # The steps may end the run sooner than the clock does.
                return
            limits_s.append(by_steps_s)
        if limits_s:
            yield ThroughputOfRun(remaining_s=max(0.0, min(limits_s)))

    def _seconds_until(self, steps: int) -> float | None:
        tape = self.context.tape
        steady = self.context.ledger.steady.copy()
        done = (tape.step or 0) + 1 - self.context.job.step_origin
        validation_s = self._validations.seconds_until(steps, is_resumed=done > tape.steps)
        checkpoint_s = self._checkpoints.seconds_until(steps, is_resumed=done > tape.steps)
        if not steady.steps or (self._plan.validates and validation_s is None):
            return None
        return (steps - done) * steady.mean_step_s + (validation_s or 0) + (checkpoint_s or 0)
