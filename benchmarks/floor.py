"""The least that a light step can cost as it is designed, however quick its bookkeeping may become.

The real monitor runs, with its threads, its query of the driver and its charts. But once steps are light,
their end only records an event and reads the batch's shape. There are no probe steps, and nothing is folded:
a log point reads the events' times, and charts its last values again.
"""

import functools
import statistics
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor

from benchmarks.overhead import BARE, INTERVAL_STEPS, OURS, time_intervals
from benchmarks.turns import fastest_tenth, train
from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._adapters.lightning.spans import Idle
from lightning_gpustats._util import clock

_PROCESSES = 4
"""Of each variant. Two that are alike differ by up to 20 us."""
_REAL_INTERVALS = 8
"""By their end it has changed over, and they are not counted."""


class Skeleton(GPUStatsMonitor):
    marks_phases = True

    def on_train_batch_end(self, trainer: Any, *arguments: Any) -> None:
        super().on_train_batch_end(trainer, *arguments)
        self.run = self._session.run
        if self.run.tape.is_light and self.run.tape.steps > _REAL_INTERVALS * INTERVAL_STEPS / 2:
            self._change_over(trainer)

    def on_train_end(self, *arguments: Any) -> None:
        assert hasattr(self, "events"), "no step was light, so this was the whole monitor"

    def _change_over(self, trainer: Any) -> None:
        self.stream = torch.cuda.current_stream()
        self.events = [torch.cuda.Event(enable_timing=True) for _ in range(INTERVAL_STEPS)]
        for event in self.events:
            event.record(self.stream)
        self.values = self.run.points._take_times()
        self.run.points._take_times = self._read_events
        self.run.tape.do_own_work = lambda work: None
        self.run.context.shared.read_loss = None
        self.on_train_batch_end = self._end_step
        if not self.marks_phases:
            trainer.profiler.profile = functools.cache(Idle)

    def _end_step(self, trainer: Any, module: Any, outputs: Any, batch: torch.Tensor, step: int) -> None:
        self.events[step % INTERVAL_STEPS].record(self.stream)
        self.shape = batch.shape
        tape = self.run.tape
        tape.put_off.clear()
        tape.steps += 1
        tape._since = clock.now()
        if step >= self.run.points.due_step:
            self.run.points.after_step(step)

    def _read_events(self) -> dict[str, float]:
        if self.events[-1].query():
            self.steps_ms = [earlier.elapsed_time(later) for earlier, later in pairwise(self.events)]
        return self.values


class SkeletonWithoutPhases(Skeleton):
    marks_phases = False


def run(turns: int) -> None:
    monitors = {
        BARE: [],
        "DeviceStatsMonitor": [DeviceStatsMonitor()],
        OURS: [GPUStatsMonitor()],
        "its skeleton": [Skeleton()],
        "that without phases": [SkeletonWithoutPhases()],
    }
    players = [functools.partial(train, callbacks=callbacks) for callbacks in monitors.values()]
    times = time_intervals(players * _PROCESSES, _REAL_INTERVALS + turns // 2, INTERVAL_STEPS)
    fastest_us = {
        name: [fastest_tenth(each[_REAL_INTERVALS:]) for each in times[place :: len(players)]]
        for place, name in enumerate(monitors)
    }
    bare_us = statistics.mean(fastest_us.pop(BARE))
    built_in_us = statistics.mean(fastest_us["DeviceStatsMonitor"]) - bare_us
    print(
        f"\nAdded to an empty step of {bare_us:.0f} us by the fastest tenth, in {_PROCESSES} processes each:"
    )
    for name, figures in fastest_us.items():
        added_us = statistics.mean(figures) - bare_us
        spread = f"({min(figures) - bare_us:.0f} to {max(figures) - bare_us:.0f})"
        print(f"  {name:<28}{added_us:6.0f} us {spread:<14}{added_us / built_in_us:.2f} of the built-in")
