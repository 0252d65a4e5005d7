"""Times one run's steps, and turns the times into logged keys."""

import random

import torch

from lightning_gpustats._base import clock as _time
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._base.patch import Action
from lightning_gpustats._lightning import trainer as lightning
from lightning_gpustats._lightning.boundaries import Boundaries
from lightning_gpustats._options import Options
from lightning_gpustats._records.summary import PHASES
from lightning_gpustats._run.batches import SampleCounter
from lightning_gpustats._timing.clock import StepClock
from lightning_gpustats._timing.ledger import Ledger, Tally
from lightning_gpustats._timing.sections import SectionRecorder
from lightning_gpustats._timing.timeline import CudaTimeline, HostTimeline

# The first step picks kernels and fills the allocator; the next two rebuild DDP's buckets and record graphs.
WARMUP_STEPS = 3
# Utilization covers up to a second, and drivers refresh it twice a second.
CALM_S = 1.5
# Marking every phase is a noticeable part of a shorter step, so those are marked in full only now and then.
FULL_MARKING_S = 0.005
LEAST_SHARE_MARKED = 0.1
# Sampling stops while this share of the time is in stalls that it has missed.
MOST_UNPLACED = 0.05

_BATCH_KEYS = {
    "intra_step_time": ("time/intra_step_ms", "batch_time/intra_step (ms)"),
    "inter_step_time": ("time/inter_step_ms", "batch_time/inter_step (ms)"),
}


def clock_kind(options: Options, device: torch.device) -> str:
    if not options.times_phases:
        return "off"
    return {"cuda": "device", "cpu": "host"}.get(device.type, "untrusted")


class Steps:
    def __init__(
        self,
        trainer: lightning.Trainer,
        options: Options,
        ledger: Ledger,
        sections: SectionRecorder,
        notices: Notices,
        *,
        on_saved: Action,
        on_hooks_done: Action,
    ) -> None:
        device = trainer.strategy.root_device
        self.count = 0
        self.steady = False
        """Whether the last step was past warm-up."""
        self.clock = StepClock(CudaTimeline(device) if device.type == "cuda" else HostTimeline(), ledger)
        self._options = options
        self._phase_keys = {p: f"time/{p}_ms" for p in PHASES if p != "rank_wait" or trainer.world_size > 1}
        self._sections = sections
        self._notices = notices
        self._samples = SampleCounter(trainer)
        self._graphs = lightning.compiled_graphs()
        self._calm_at = 0.0
        self._ledger = ledger
        self._count_at_stretch, self._samples_in_stretch = 0, 0.0
        self._marks_every_batch = options.times_batches
        self._share_marked = 1.0
        self._random = random.Random().random  # Not the global generator, which is the user's.
        self._boundaries = Boundaries(
            trainer,
            self.clock,
            notices,
            phases=options.times_phases,
            batch_starts=options.times_batches,
            on_saved=on_saved,
            on_hooks_done=on_hooks_done,
        )

    def start(self) -> None:
        self._sections.clock = self.clock
        self._boundaries.install()

    @property
    def calm(self) -> bool:
        """Whether the driver's last second held only steady steps."""
        return self.steady and _time.now() >= self._calm_at

    def end_batch(self, batch: object, loader_index: int, ends_step: bool) -> None:
        if self._boundaries.interrupted:
            self._boundaries.interrupted = False
            self._calm_at = _time.now() + CALM_S
            self._samples.look_at_loaders()
        self.count += ends_step
        self._samples_in_stretch += self._samples.count(batch, loader_index)
        clock = self.clock
        next_in_full = self._random() < self._share_marked if ends_step else clock.in_full
        if clock.in_full or next_in_full or self._marks_every_batch:
            self._end_stretch()
            clock.in_full = next_in_full

    def _end_stretch(self) -> None:
        if steps := self.count - self._count_at_stretch:
            graphs, self._graphs = self._graphs, lightning.compiled_graphs()
            self.steady = self.count > WARMUP_STEPS and graphs == self._graphs
            self._boundaries.interrupted |= not self.steady
        sections = self._sections.take_host_seconds()
        self.clock.end_stretch(self._samples_in_stretch, sections, steps=steps, steady=self.steady)
        self._count_at_stretch, self._samples_in_stretch = self.count, 0.0

    def mark_last_step(self) -> None:
        """Give the step that has just ended its closing mark, if it went without."""
        if self.count > self._count_at_stretch:
            self._end_stretch()

    def cut(self, x: int) -> None:
        """End a log interval with the step that has just ended."""
        self.mark_last_step()
        self.clock.cut(x)

    def take_point(self) -> tuple[int, dict[str, float]]:
        """The x and the logged keys of the first of the clock's `intervals`."""
        interval = self.clock.intervals.popleft()
        self._choose_share_marked(interval.steady)
        if self.clock.lost_marks:
            text = "steps that could not be marked (graph capture, or too many marks) are left out."
            self._notices.warn_once("marks", text, gap="some steps' phases")
        values = self._steady_keys(interval.steady) if interval.steady.steps else {}
        if self._marks_every_batch:
            # The removed callback gave these from the first step on, so warm-up stands in at first.
            values.update(self._batch_keys(interval.steady if interval.steady.steps else interval.warmup))
        return interval.x, values

    def _choose_share_marked(self, latest: Tally) -> None:
        run = self._ledger.earlier_steady
        if latest.steps * LEAST_SHARE_MARKED < 2 or self._ledger.unplaced_s > MOST_UNPLACED * run.total_s:
            self._share_marked = 1.0
        else:
            step_s = max(run.total_s / run.steps, latest.total_s / latest.steps)
            self._share_marked = max(LEAST_SHARE_MARKED, (step_s / FULL_MARKING_S) ** 2)

    def _steady_keys(self, steady: Tally) -> dict[str, float]:
        values = {f"section/{name}_ms": ms for name, ms in steady.sections_ms().items()}
        if "step_breakdown" in self._options.groups:
            phases = steady.phases_ms()
            values["time/step_ms"] = sum(phases.values())
            for phase, key in self._phase_keys.items():
                values[key] = phases[phase]
            if samples_per_s := steady.samples_per_s:
                values["time/samples_per_s"] = samples_per_s
        return values

    def _batch_keys(self, tally: Tally) -> dict[str, float]:
        both_s = (tally.intra_s, max(0.0, tally.total_s - tally.intra_s))
        return {
            keys[self._options.legacy_names]: 1000 * seconds / tally.steps
            for (switch, keys), seconds in zip(_BATCH_KEYS.items(), both_s, strict=True)
            if switch in self._options.groups and tally.intra_s
        }

    def remove_from_trainer(self) -> None:
        self._boundaries.remove()

    def close(self, wait_s: float) -> bool:
        """Mark the end, give the device `wait_s` to get there, and tell whether it did."""
        self._end_stretch()
        deadline = _time.Deadline(wait_s)
        while not self.clock.read_marks() and deadline.left_s:
            deadline.pause()
        return self.clock.is_up_to_date
