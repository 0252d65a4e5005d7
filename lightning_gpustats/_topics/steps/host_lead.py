"""How far the host runs ahead of the GPU at the ends of forward, backward and the optimizer."""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from statistics import median

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.step import StepBatch
from lightning_gpustats._core.totals import Sums, new_sums
from lightning_gpustats._records.labels import COMPUTE, hook_of
from lightning_gpustats._records.stacks import StacksOfRank

_FIRST_STEPS = 200
"""These are all read, and of the later ones about this share."""
_SHARE_OF_LATER_STEPS = 0.05
_MOST_LEADS = 1000


class LeadCollector(Collector):
    name = "the host's lead"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._steps = 0
        self._last_mark_at = 0.0
        self._leads_s = defaultdict[str, deque[float]](partial(deque, maxlen=_MOST_LEADS))
        self._host_s = new_sums()
        self._covered_s = new_sums()
        self._hooks_gpu_s = 0.0

    def on_steps(self, block: StepBatch) -> None:
        if block.gpu_began_at is None:
            return
        is_due = self._steps < _FIRST_STEPS + _SHARE_OF_LATER_STEPS * self.context.ledger.steady.steps
        if is_due:
            self._read(block, block.gpu_began_at)
        self._last_mark_at = block.times[-1]

    def _read(self, block: StepBatch, gpu_began_at: float) -> None:
        """The marks after the block's last step belong to one whose gradients still accumulate."""
        _, *gpu_times = accumulate(block.spans, initial=gpu_began_at)
        began_at = self._last_mark_at
        steps = deque(block.steps)
        marks = zip(block.labels, block.spans, block.times, gpu_times, strict=True)
        for label, span, ended_at, gpu_ended_at in marks:
            while steps and steps[0].ended_at < ended_at:
                steps.popleft()
            is_steady = steps[0].is_steady if steps else self.context.tape.is_steady
            if is_steady and label in COMPUTE:
                self._leads_s[label].append(max(0.0, gpu_ended_at - ended_at))
                self._host_s[label] += ended_at - began_at
                # Once the host has left a phase, all its work is queued.
                self._covered_s[label] += min(span, max(0.0, gpu_ended_at - ended_at))
            elif is_steady and hook_of(label):
                self._hooks_gpu_s += max(0.0, span - (ended_at - began_at))
            began_at = ended_at
        self._steps += sum(step.is_steady for step in block.steps)

    def evidence(self) -> Iterator[StacksOfRank]:
        leads_s = {phase: leads.copy() for phase, leads in self._leads_s.copy().items()}
        yield StacksOfRank(
            leads_ms={phase: round(1000 * median(leads), 3) for phase, leads in leads_s.items() if leads},
            hooks_gpu_ms=round(1000 * self._hooks_gpu_s / max(1, self._steps), 3),
            host_phases_ms=self._per_step_ms(self._host_s),
            covered_phases_ms=self._per_step_ms(self._covered_s),
        )

    def _per_step_ms(self, seconds: Sums) -> dict[str, float]:
        return {phase: round(1000 * span / max(1, self._steps), 3) for phase, span in seconds.copy().items()}
