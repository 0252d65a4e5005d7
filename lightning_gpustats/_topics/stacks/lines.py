"""Puts each sample of the stack to the label and the step that it fell in."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from lightning_gpustats._core.collector import DONE, Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.sampling.line_times import LineTimes, Spot
from lightning_gpustats._core.step import Step, StepBatch
from lightning_gpustats._core.suspensions import SHORTEST_SUSPENSION_S
from lightning_gpustats._core.tape import WARMUP_STEPS
from lightning_gpustats._core.totals import Totals, new_sums
from lightning_gpustats._private_api import distributed
from lightning_gpustats._records.labels import MEASURING, OUTSIDE_STEPS, UNSPLIT, WARMUP, line_of
from lightning_gpustats._records.stacks import OUTSIDE_TORCH, Hotspot, StacksOfRank, StacksOfRun
from lightning_gpustats._topics.stacks.metrics import Metrics
from lightning_gpustats._topics.stacks.sampler import Sampler, StackSample
from lightning_gpustats._util import frames
from lightning_gpustats._util.backoff import Milestones
from lightning_gpustats._util.clock import Deadline

_EARLY_STEPS = 30
_LATER_EACH_TIME = 1.25
_NEVER_SYNCING = ("data", "transfer", *OUTSIDE_STEPS)
_SLACK_S = 1e-4
_LARGE_JOB_RANKS = 64
_MOST_SAMPLES_IN_A_STEP = 8192


class _Placed(NamedTuple):
    """A sample whose label is known, and whose step has not been read."""

    sample: StackSample
    label: str
    was_gpu_busy: bool
    """Whether the GPU was still running earlier work, so that the host's time there cost nothing."""


class _Snapshot(NamedTuple):
    lines: LineTimes
    steady: Totals


class LineCollector(Collector):
    name = "lines of code"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._metrics = Metrics()
        self._has_probed = False
        self._sampler = Sampler(context, self._metrics, self.guard)
        self._placed: deque[_Placed] = deque(maxlen=_MOST_SAMPLES_IN_A_STEP)
        self._read_until = -math.inf
        self._all = LineTimes()
        self._all_in_stalls = LineTimes()
        """The part of all that fell in a stall."""
        self._stall_evidence = LineTimes()
        """That, and the looks that a stall has prompted."""
        self._beside_gpu = LineTimes()
        self._stalled_s = new_sums()
        # How things stood early in the run, and at the last two snapshots. These show what has grown.
        self._early = self._older = self._newer = _Snapshot(LineTimes(), Totals())
        self._snapshots = Milestones(_LATER_EACH_TIME, first=_EARLY_STEPS)

    def start(self) -> None:
        self._sampler.start()

    def probe(self, probe: Probe) -> bool | None:
        """Learns what the sampler may meet. A plain loop shows its DDP only in its first steps."""
        loop = self.context.job.loop
        if not self._has_probed:
            self._has_probed = True
            self._metrics.learn_names(loop.objects())
        if probe.steps_before < WARMUP_STEPS:
            return None
        hooks = [hook for model in loop.ddp_models() for hook in distributed.communication_hooks(model)]
        self._sampler.communication_lines = frozenset().union(*map(frames.lines_of, hooks))
        return DONE

    def tick(self) -> None:
        self._sampler.look_if_overlong()

    def on_steps(self, block: StepBatch) -> None:
        self._metrics.read_options()
        taken = self._sampler.taken
        while taken and block.times and taken[0].at <= block.times[-1]:
            sample = taken.popleft()
            if sample.at >= self._read_until:  # One that came too late has no label any more.
                self._place(sample, block)
        if block.times:
            self._read_until = block.times[-1]
        placed = self._placed
        for step in block.steps:
            if step.stall:
                self._stalled_s[step.stall.label] += step.stall.seconds
            while placed and placed[0].sample.at <= step.ended_at:
                self._add(placed.popleft(), step)
        self._take_snapshot_if_due()

    def _place(self, sample: StackSample, block: StepBatch) -> None:
        mark = bisect_right(block.times, sample.at, hi=len(block.times) - 1)
        label = block.labels[mark]
        # A look that was held up stands for all that time, of which none was its line's.
        suspensions = self.context.ledger.suspensions
        if sample.seconds >= SHORTEST_SUSPENSION_S and suspensions.seconds_between(
            sample.at - sample.seconds, sample.at
        ):
            return
        # The host runs ahead of the GPU. Only the last part of its time under a label, as long as the GPU's
        # span there, held the run up.
        was_gpu_busy = label != WARMUP and sample.at < block.times[mark] - block.spans[mark] - _SLACK_S
        if label == MEASURING:
            return
        if not label.startswith(OUTSIDE_STEPS):
            self._placed.append(_Placed(sample, label, was_gpu_busy))
        elif not (was_gpu_busy or sample.is_for_stalls):
            self._all.add(Spot(label, *sample.seen), sample.seconds, sample.samples)

    def _add(self, placed: _Placed, step: Step) -> None:
        sample, label, was_gpu_busy = placed
        if step.is_measuring:
            return
        if step.stall and step.stall.label == UNSPLIT and sample.seen.activity == OUTSIDE_TORCH:
            self._stall_evidence.add(Spot(UNSPLIT, *sample.seen), sample.seconds, sample.samples)
        if was_gpu_busy and not sample.is_for_stalls:
            if step.is_steady and line_of(label) not in _NEVER_SYNCING:
                self._beside_gpu.add(Spot(label, "", sample.seen.line), sample.seconds, sample.samples)
            return
        spot = Spot(label if step.is_steady else WARMUP, *sample.seen)
        if not sample.is_for_stalls:
            self._all.add(spot, sample.seconds, sample.samples)
            if step.is_steady:
                self._sampler.count_if_non_model_work(sample, label)
        if step.stall and step.stall.label == label:
            self._stall_evidence.add(spot, sample.seconds, sample.samples)
            if step.is_steady and not sample.is_for_stalls:
                self._all_in_stalls.add(spot, sample.seconds, sample.samples)

    def _take_snapshot_if_due(self) -> None:
        steady = self.context.ledger.steady
        if not self._snapshots.is_due(steady.steps):
            return
        self._older = self._newer
        self._newer = _Snapshot(self._all.copy(), steady.copy())
        if not self._early.steady.steps:
            self._early = self._newer

    def _growth(self) -> LineTimes:
        """Returns how much longer each line took in the recent steps than it would have at the early pace."""
        early = self._early
        older = self._older
        recent = self.context.ledger.steady.since(older.steady)
        if not (older.steady.steps and recent.steps):
            return LineTimes()
        scale = recent.steps / early.steady.steps
        at_early_pace = early.lines.scaled(
            {label: scale * span for label, span in early.steady.seconds.items()}
        )
        return self._all.less(older.lines).scaled(recent.seconds).less(at_early_pace.without_samples())

    def _hotspots(self, most: int) -> tuple[Hotspot, ...]:
        """Returns the largest lines.

        A label's stalls and the rest of its time are each shared out by their own samples.
        """
        held = self._sampler.held_lines
        in_stalls = self._all_in_stalls.copy()
        seconds = self.context.ledger.seconds()
        stalled_s = {
            label: min(span, seconds.get(label, 0.0)) for label, span in self._stalled_s.copy().items()
        }
        usual_s = {label: span - stalled_s.get(label, 0.0) for label, span in seconds.items()}
        usual = self._all.less(in_stalls).sampled().scaled(usual_s)
        for label in usual.labels() - in_stalls.labels():  # A stall that no sample has met has no line.
            in_stalls.add(Spot(label, "", None), stalled_s.get(label, 0.0), 0)
        stalled = [
            replace(spot, is_in_stall=True) for spot in in_stalls.scaled(stalled_s).records(most // 2, held)
        ]
        return (*usual.records(most, held), *stalled)

    def evidence(self) -> Iterator[StacksOfRank | StacksOfRun]:
        job = self.context.job
        held = self._sampler.held_lines
        of_stalls = self._stall_evidence.scaled(self._stalled_s.copy())
        if job.rank:
            yield StacksOfRank(
                hotspots=self._hotspots(30 if job.world_size <= _LARGE_JOB_RANKS else 8),
                burst_s=self._sampler.burst_s,
                stall_hotspots=of_stalls.records(3, held),
            )
            return
        paths = self._sampler.paths.records()
        yield StacksOfRun(
            call_paths=paths + self.context.shared.other_threads.records(first_place=len(paths))
        )
        yield StacksOfRank(
            hotspots=self._hotspots(30),
            burst_s=self._sampler.burst_s,
            waiting_hotspots=self._beside_gpu.records(5),
            growth_hotspots=self._growth().records(12, held),
            stall_hotspots=of_stalls.records(8, held),
            metric_options=self._metrics.costly_options.copy(),
        )

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        self._sampler.ask_to_stop()
        self._metrics.read_options()
        self._sampler.loop.join(max(0.1, deadline.left_s))
        while self._placed and error is None:  # What came after the last step.
            sample, label, was_gpu_busy = self._placed.popleft()
            if not (was_gpu_busy or sample.is_for_stalls):
                self._all.add(Spot(label, *sample.seen), sample.seconds, sample.samples)
