"""Reads the loss that goes to backward, in few steps and without waiting for the GPU."""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_gpustats._core.clocks import CudaClock
from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.step import Block
from lightning_gpustats._private_api import tensors, tracing
from lightning_gpustats._records.resources import NonFiniteLoss, ResourcesOfRank
from lightning_gpustats._util import clock
from lightning_gpustats._util.clock import Deadline

LEAST_READINGS = 20
"""In a row. An overflow now and then, or a batch with no labels, never makes as many."""


class _Moment(NamedTuple):
    steps_before: int
    at: float


class LossCollector(Collector):
    """It reads one loss in each probe step. After one that is not finite, it reads one in every step."""

    name = "whether the loss is finite"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._read_after_steps = -1
        self._steps_finished = 0
        self._last_finite: _Moment | None = None
        self._first_bad: _Moment | None = None
        self._bad_readings = 0
        self._arriving: deque[tuple[_Moment, Tensor]] = deque()
        # A copy from the GPU arrives in pinned memory, which is freed through CUDA.
        context.tape.device_clock.custody.keep(self._arriving)

    def probe(self, probe: Probe) -> None:
        self.context.bulletin.read_loss = self._read

    def _read(self, loss: object) -> None:
        tape = self.context.tape
        if not self._is_in_doubt:
            self.context.bulletin.read_loss = None
        if tape.steps == self._read_after_steps or type(loss) is not Tensor or not tape.is_in_step:
            return
        self._read_after_steps = tape.steps
        with self.guard, tensors.hidden():
            if _can_read_unseen(loss):
                self._take(loss.detach(), _Moment(tape.steps, clock.now()))

    def _take(self, loss: Tensor, moment: _Moment) -> None:
        if loss.is_cpu:
            self._note(loss.item(), moment)
        elif loss.is_cuda and self._is_followed(loss.device):
            self._arriving.append((moment, loss.to("cpu", non_blocking=True)))

    def _is_followed(self, device: torch.device) -> bool:
        """Whether the tape's marks will show that a copy has arrived. None may be queued in a capture."""
        device_clock = self.context.tape.device_clock
        is_ours = isinstance(device_clock, CudaClock) and device_clock.index == device.index
        return is_ours and device_clock.is_readable()

    def on_steps(self, block: Block) -> None:
        """The device has passed these steps' last marks, so the copies queued before those have arrived."""
        self._steps_finished += len(block.steps)
        while self._arriving and self._arriving[0][0].steps_before < self._steps_finished:
            moment, loss = self._arriving.popleft()
            with tensors.hidden():
                self._note(loss.item(), moment)

    @property
    def _is_in_doubt(self) -> bool:
        return 0 < self._bad_readings < LEAST_READINGS

    def _note(self, loss: float, moment: _Moment) -> None:
        if math.isfinite(loss):
            self._bad_readings = 0
            self._first_bad = None
            self._last_finite = moment
            return
        self._first_bad = self._first_bad or moment
        self._bad_readings += 1
        if self._is_in_doubt:
            self.context.bulletin.read_loss = self._read
        elif self._bad_readings == LEAST_READINGS:
            self.context.bulletin.save_report_now()

    def evidence(self) -> Iterator[ResourcesOfRank]:
        first = self._first_bad
        finite = self._last_finite
        if first and self._bad_readings >= LEAST_READINGS:
            found = NonFiniteLoss(
                since_step=self._step_of(first),
                last_finite_step=finite and self._step_of(finite),
                readings=self._bad_readings,
                seconds=clock.now() - first.at,
            )
            yield ResourcesOfRank(non_finite_loss=found)

    def _step_of(self, moment: _Moment) -> int:
        tape = self.context.tape
        return (tape.step or 0) + 1 - (tape.steps - moment.steps_before)

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        self.context.bulletin.read_loss = None


def _can_read_unseen(loss: Tensor) -> bool:
    if tracing.is_tracing_or_transforming() or tracing.are_operators_overheard():
        return False
    return loss.layout == torch.strided and loss.is_floating_point() and loss.numel() == 1
