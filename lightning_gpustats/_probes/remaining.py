"""How long a run has left, at its pace so far."""

from collections.abc import Mapping
from dataclasses import dataclass

from lightning_gpustats._base import clock
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.job import Plan
from lightning_gpustats._records.phases import CHECKPOINT, VALIDATION, line_of
from lightning_gpustats._timing.timer import TimedBatch


@dataclass
class _Pauses:
    """Validations, or checkpoints. Steps are on the loggers' axis."""

    count: int = 0
    seconds: float = 0.0
    first_step: int = 0
    last_step: int = 0

    def add(self, step: int, seconds_so_far: float) -> None:
        if seconds_so_far > self.seconds:
            self.first_step = self.first_step if self.count else step
            self.count, self.seconds, self.last_step = self.count + 1, seconds_so_far, step

    def seconds_until(self, end: float, *, is_resumed: bool) -> float | None:
        """None until their interval is known. A resumed run began somewhere within one."""
        intervals, since = (self.count - 1, self.first_step) if is_resumed else (self.count, 0)
        if intervals < 1 or self.last_step <= since:
            return None
        return (end - self.last_step) * intervals // (self.last_step - since) * self.seconds / self.count


class RemainingProbe(Probe):
    name = "the time left"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._plan, self._planned_at = Plan(), 0.0
        self._pauses = {VALIDATION: _Pauses(), CHECKPOINT: _Pauses()}
        self._outside_s = 0.0

    def refresh(self, step: int | None) -> None:
        if step is not None:
            self._plan, self._planned_at = self.context.job.loop.plan(step + 1), clock.now()

    def batch_timed(self, batch: TimedBatch) -> None:
        outside = self.context.timer.totals.outside
        if batch.step is not None and (outside_s := sum(outside.values())) != self._outside_s:
            self._outside_s = outside_s
            for line, pauses in self._pauses.items():
                pauses.add(batch.step, sum(s for label, s in outside.items() if line_of(label) == line))

    def report(self) -> Mapping[str, object]:
        plan = self._plan
        by_time = None if plan.seconds is None else plan.seconds - (clock.now() - self._planned_at)
        if plan.steps is None:
            return {} if by_time is None else {"remaining_s": max(0.0, by_time)}
        timer = self.context.timer
        steady, done = timer.totals.steady.copy(), (timer.step or 0) + 1
        validation_s, checkpoint_s = (
            pauses.seconds_until(plan.steps, is_resumed=done > timer.steps)
            for pauses in self._pauses.values()
        )
        if not steady.steps or (plan.validates and validation_s is None):
            return {}
        left_s = (
            (plan.steps - done) * steady.total_s / steady.steps + (validation_s or 0) + (checkpoint_s or 0)
        )
        return {"remaining_s": max(0.0, left_s if by_time is None else min(left_s, by_time))}
