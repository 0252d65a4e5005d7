"""How far the host runs ahead of the GPU at the ends of forward, backward and the optimizer."""

import random
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from statistics import median

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.step import Step, StepBatch
from lightning_gpustats._core.totals import Sums, new_sums
from lightning_gpustats._records.labels import COMPUTE, hook_of
from lightning_gpustats._records.stacks import StacksOfRank

_FIRST_STEPS = 200
"""These are all read. Later, a few steps in a row stand for all that were read from the tape with them."""
_STEPS_IN_SAMPLE = 4
_MOST_LEADS = 1000


class LeadCollector(Collector):
    name = "the host's lead"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._steps = 0.0
        self._random = random.Random(0)  # Not the global generator, which is the user's.
        self._last_mark_at = 0.0
        self._leads_s = defaultdict[str, deque[float]](partial(deque, maxlen=_MOST_LEADS))
        self._host_s = new_sums()
        self._covered_s = new_sums()
        self._hooks_gpu_s = 0.0

    def on_steps(self, block: StepBatch) -> None:
        if block.gpu_began_at is None:
            return
        steps = block.steps
        if self._steps < _FIRST_STEPS or len(steps) <= _STEPS_IN_SAMPLE:
            self._read(block, block.gpu_began_at, range(len(block.times)), steps, weight=1.0)
        else:
            first = self._random.randint(1, len(steps) - _STEPS_IN_SAMPLE)
            sample = steps[first : first + _STEPS_IN_SAMPLE]
            marks = range(steps[first - 1].marks_before_end, sample[-1].marks_before_end)
            self._read(block, block.gpu_began_at, marks, sample, weight=len(steps) / len(sample))
        self._last_mark_at = block.times[-1]

    def _read(
        self, block: StepBatch, gpu_began_at: float, marks: range, steps: list[Step], weight: float
    ) -> None:
        """Sums a block's marks.

        The marks after the last of these steps belong to one whose gradients still accumulate.
        """
        gpu_ended_at = gpu_began_at + sum(block.spans[: marks.start])
        began_at = block.times[marks.start - 1] if marks.start else self._last_mark_at
        to_come = deque(steps)
        for mark in marks:
            label = block.labels[mark]
            span = block.spans[mark]
            ended_at = block.times[mark]
            gpu_ended_at += span
            while to_come and to_come[0].marks_before_end <= mark:
                to_come.popleft()
            is_steady = to_come[0].is_steady if to_come else self.context.tape.is_steady
            if is_steady and label in COMPUTE:
                lead_s = max(0.0, gpu_ended_at - ended_at)
                self._leads_s[label].append(lead_s)
                self._host_s[label] += weight * (ended_at - began_at)
                # Once the host has left a phase, all its work is queued.
                self._covered_s[label] += weight * min(span, lead_s)
            elif is_steady and hook_of(label):
                self._hooks_gpu_s += weight * max(0.0, span - (ended_at - began_at))
            began_at = ended_at
        self._steps += weight * sum(map(attrgetter("is_steady"), steps))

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
