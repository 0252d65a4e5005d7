"""How long this rank waits for the others, and for a free core."""

from collections.abc import Mapping
from pathlib import Path

from lightning_gpustats._probes import cores
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.phases import BACKWARD_WAIT
from lightning_gpustats._timing.timer import TimedBatch
from lightning_gpustats._timing.totals import StepTotals

_MAX_STEPS = 64


def _wait_ms(steady: StepTotals) -> float | None:
    """None under a strategy that hides the wait."""
    has_it = steady.steps and BACKWARD_WAIT in steady.seconds
    return 1000 * steady.seconds[BACKWARD_WAIT] / steady.steps if has_it else None


class WaitProbe(Probe):
    """Every rank keeps the waits of the same steps, so that rank zero can tell who came last in each."""

    name = "the waits between ranks"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._every = 1
        self._waits_ms: dict[int, float] = {}
        self._starved_before_s: float | None = None
        self._steal = cores.Steal()

    def _starved_s(self) -> float:
        return sum(map(cores.starved_s, Path("/proc/self/task").glob("*"))) + self._steal.read()

    def batch_timed(self, batch: TimedBatch) -> None:
        if batch.steady and batch.step is not None and not batch.step % self._every:
            if self._starved_before_s is None:
                self._starved_before_s = self._starved_s()
            seconds = batch.totals.seconds
            self._waits_ms[batch.step] = 1000 * (
                seconds.get(BACKWARD_WAIT, 0.0) + seconds.get("rank_wait", 0.0)
            )
            if len(self._waits_ms) > _MAX_STEPS:
                self._every *= 2
                self._waits_ms = {step: ms for step, ms in self._waits_ms.items() if not step % self._every}

    def values(self, steady: StepTotals, warmup: StepTotals) -> Mapping[str, float]:
        is_charted = "step_breakdown" in self.context.options.groups
        return {"time/backward_wait_ms": ms} if is_charted and (ms := _wait_ms(steady)) is not None else {}

    def report(self) -> Mapping[str, object]:
        before_s = self._starved_before_s
        return {
            "backward_wait_ms": _wait_ms(self.context.timer.totals.steady.copy()),
            "waits_ms": {str(step): round(ms, 2) for step, ms in self._waits_ms.copy().items()},
            "starved_s": 0.0 if before_s is None else max(0.0, self._starved_s() - before_s),
        }
