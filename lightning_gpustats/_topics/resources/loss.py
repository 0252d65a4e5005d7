"""Reads the loss that goes to backward, in few steps and without waiting for the GPU."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from lightning_gpustats._core import scalars
from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.step import StepBatch
from lightning_gpustats._private_api import tensors
from lightning_gpustats._records.resources import LEAST_READINGS, NonFiniteLoss, ResourcesOfRank
from lightning_gpustats._util import clock
from lightning_gpustats._util.clock import Deadline

_LEAST_RECORDED = 3
_MOST_STEPS_IN_DOUBT = 1000
_MOST_IN_A_STEP = 4
"""Of a step's backward passes. Each has a loss of its own, as in a GAN."""


class _WhenRead(NamedTuple):
    steps_before: int
    at: float


@dataclass
class _Streak:
    """The latest readings of the loss at one place in the step."""

    last_finite: _WhenRead | None = None
    first_bad: _WhenRead | None = None
    bad_readings: int = 0


class LossCollector(Collector):
    """Watches for a loss that is not finite.

    It reads the losses of each probe step. After a bad one, it reads every step's until it is sure.
    """

    name = "whether the loss is finite"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._is_wanted = False
        self._reading_after_steps = -1
        """How many came before the step that is being read."""
        self._place = 0
        self._steps_finished = 0
        self._streaks = [_Streak() for _ in range(_MOST_IN_A_STEP)]
        self._arriving: deque[tuple[_Streak, _WhenRead, Tensor]] = deque()
        # A copy from the GPU arrives in pinned memory, which is freed through CUDA.
        context.tape.device_clock.cuda_objects.keep(self._arriving)

    def probe(self, probe: Probe) -> None:
        self._is_wanted = True
        self.context.shared.read_loss = self._read

    def _read(self, loss: object) -> None:
        tape = self.context.tape
        if tape.steps != self._reading_after_steps:
            if not (self._is_wanted or self._is_in_doubt):
                self.context.shared.read_loss = None
                return
            self._is_wanted = False
            self._reading_after_steps = tape.steps
            self._place = 0
        self._place += 1
        if self._place > _MOST_IN_A_STEP or not tape.is_in_step:
            return
        with self.guard, tensors.hidden():
            if scalars.can_read_unseen(loss):
                self._take(
                    Tensor.detach(loss), self._streaks[self._place - 1], _WhenRead(tape.steps, clock.now())
                )

    def _take(self, loss: Tensor, streak: _Streak, moment: _WhenRead) -> None:
        if loss.is_cpu:
            self._note(streak, moment, loss.item())
        elif scalars.can_follow_copy(loss.device, self.context.tape.device_clock):
            self._arriving.append((streak, moment, loss.to("cpu", non_blocking=True)))

    def on_steps(self, block: StepBatch) -> None:
        """Reads the losses that were copied.

        The device has passed these steps' last marks, so the copies queued before those have arrived.
        """
        self._steps_finished += len(block.steps)
        while self._arriving and self._arriving[0][1].steps_before < self._steps_finished:
            streak, moment, loss = self._arriving.popleft()
            with tensors.hidden():
                self._note(streak, moment, loss.item())

    @property
    def _is_in_doubt(self) -> bool:
        """Tells whether a bad loss is still to be confirmed.

        A place that later steps lack must not keep every step being read.
        """
        lately = self.context.tape.steps - _MOST_STEPS_IN_DOUBT
        return any(
            each.first_bad and each.bad_readings < LEAST_READINGS and each.first_bad.steps_before > lately
            for each in self._streaks
        )

    def _note(self, streak: _Streak, moment: _WhenRead, loss: float) -> None:
        if math.isfinite(loss):
            streak.bad_readings = 0
            streak.first_bad = None
            streak.last_finite = moment
            return
        streak.first_bad = streak.first_bad or moment
        streak.bad_readings += 1
        self.context.shared.read_loss = self._read
        if streak.bad_readings == LEAST_READINGS:
            self.context.shared.save_report_now()

    def evidence(self) -> Iterator[ResourcesOfRank]:
        streak = replace(max(self._streaks, key=lambda each: each.bad_readings))
        if streak.first_bad and streak.bad_readings >= _LEAST_RECORDED:
            found = NonFiniteLoss(
                since_step=self._step_of(streak.first_bad),
                last_finite_step=streak.last_finite and self._step_of(streak.last_finite),
                readings=streak.bad_readings,
                seconds=clock.now() - streak.first_bad.at,
            )
            yield ResourcesOfRank(non_finite_loss=found)

    def _step_of(self, moment: _WhenRead) -> int:
        tape = self.context.tape
        return (tape.step or 0) + 1 - (tape.steps - moment.steps_before)

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        self.context.shared.read_loss = None
