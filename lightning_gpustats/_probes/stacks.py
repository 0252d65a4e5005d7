"""Samples the training thread's stack, and puts each sample to the phase and the step that it fell in."""

import linecache
import random
import re
import threading
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

import torch

from lightning_gpustats._base import clock, frames, snapshot
from lightning_gpustats._probes import activities, sampling
from lightning_gpustats._probes.gpu import GpuProbe
from lightning_gpustats._probes.holders import HELD_SAMPLES, GilHolders
from lightning_gpustats._probes.hotspots import Hotspots
from lightning_gpustats._probes.loaders import LoaderProbe
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.phases import COMPUTE, OUTSIDE_STEPS, WARMUP, line_of
from lightning_gpustats._timing.timer import TimedBatch
from lightning_gpustats._timing.totals import StepTotals, new_sums

# Seconds for each sample. A part of the run that has shown itself large is sampled fast until it has enough.
_OPENING_S, _CALM_S, _CALMEST_S = 0.02, 0.08, 0.4
_CALMING = 0.02  # A calm run's seconds for each sample grow by this much in a second.
_OPENING_SAMPLES, _ENOUGH_SAMPLES, _LARGE_SHARE, _IDLE_PCT = 60, 400, 0.12, 40
_LARGE_S_PER_STEP = 0.0009  # Less is Lightning's own work in a toy, and never a finding.
_EARLY_STEPS, _HELD_SHARE = 30, 0.25
_DEAR_OPTIONS = {"thresholds": None, "validate_args": True}
_WAITS_FOR_GPU = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(")


class _Sample(NamedTuple):
    at: float
    activity: str
    line: frames.Line | None
    seconds: float
    samples: int
    is_for_stalls: bool


class StackProbe(Probe):
    name = "lines of code"

    def __init__(self, context: Context, loaders: LoaderProbe, gpu: GpuProbe) -> None:
        super().__init__(context)
        self._loaders, self._gpu = loaders, gpu
        self._watched = threading.get_ident()
        self._metrics: dict[int, str] = {}
        self._sampled_metrics: dict[str, frames.Receiver] = {}
        """By name, those whose options the training thread has yet to read."""
        self._metric_options: dict[str, tuple[str, ...]] = {}
        self._taken: deque[_Sample] = deque(maxlen=8192)
        self._in_step: list[tuple[str, _Sample]] = []
        self._all, self._stalled, self._waiting = Hotspots(), Hotspots(), Hotspots()
        self._stall_s, self._samples = new_sums(), Counter[str]()
        self._held_s = new_sums()
        """By line of the budget: time in calls that held the GIL through several samples."""
        self._has_long_calls = False
        self._holders = defaultdict[str, GilHolders](GilHolders)
        # The table and the steady steps as they stood early in the run, and at two later times.
        self._early = self._older = self._newer = (Hotspots(), StepTotals())
        self._copy_at: float = _EARLY_STEPS
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="gpustats-stacks", daemon=True)

    def open(self) -> None:
        self._thread.start()

    def begin_loop(self) -> None:
        for owner in self.context.job.loop.objects().values():
            for name, module in owner.named_modules() if isinstance(owner, torch.nn.Module) else ():
                if hasattr(type(module), "compute"):
                    self._metrics[frames.address_of(module)] = name

    def _serve(self) -> None:
        draw = random.Random()  # Not the global generator, which is the user's.
        with self.context.notices.guard(self.name, self.name):
            while not self._stop.is_set():
                period_s = self._choose_period()
                sampling.burst(self._look, period_s, self._stop, draw, for_long_calls=self._has_long_calls)

    def tick(self) -> None:
        """A stall may fall between two bursts, so a phase that is overlong gets looks of its own."""
        timer, steady = self.context.timer, self.context.timer.totals.steady.copy()
        if (
            steady.steps
            and timer.is_in_step
            and clock.now() - timer.since > max(0.2, 2 * steady.total_s / steady.steps)
        ):
            self._look(_CALMEST_S, 1, is_for_stalls=True)

    def _look(self, seconds: float, samples: int, *, is_for_stalls: bool = False) -> None:
        at, stack = clock.now(), snapshot.of_thread(self._watched, self.context.job.entry)
        activity, line = activities.describe(stack, self._loaders.index_of, self._name_metric)
        if not is_for_stalls:
            self._samples[part := line_of(self.context.timer.label)] += samples
            self._held_s[part] += seconds * (samples >= HELD_SAMPLES)
            activity, line = self._holders[part].credit((activity, line), samples)
        self._taken.append(_Sample(at, activity, line, seconds, samples, is_for_stalls))

    def _name_metric(self, metric: frames.Receiver) -> str:
        name = self._metrics.get(metric.address) or metric.kind.__name__
        if name not in self._metric_options:
            self._sampled_metrics[name] = metric
        return name

    def _read_metric_options(self) -> None:
        """On the training thread, since a reference held on another could be the metric's last."""
        while self._sampled_metrics:
            name, sampled = self._sampled_metrics.popitem()
            if (metric := sampled.reference()) is not None:
                state = vars(metric)
                dear = (option for option, value in _DEAR_OPTIONS.items() if state.get(option, 0) is value)
                self._metric_options[name] = tuple(dear)

    def _choose_period(self) -> float:
        timer, lines = self.context.timer, new_sums()
        calm_s = min(max(_CALM_S, _CALMING * (clock.now() - timer.started_at)), _CALMEST_S)
        if not timer.is_running or not timer.steps:
            return calm_s
        for label, seconds in timer.seconds().items():
            lines[line_of(label)] += seconds * (label != WARMUP)
        is_idle = self._gpu.latest.get("util_pct", 100) <= _IDLE_PCT
        least_s = max(_LARGE_SHARE * sum(lines.values()), _LARGE_S_PER_STEP * timer.steps)
        large = {line for line, seconds in lines.items() if seconds > least_s}
        large -= set() if is_idle else set(COMPUTE)
        self._loaders.look_into(large)
        largest = max(large, key=lines.__getitem__, default="")
        self._has_long_calls = self._held_s[largest] > _HELD_SHARE * lines[largest]
        if any(self._samples[line] < _ENOUGH_SAMPLES for line in large):
            return sampling.FASTEST_S
        return _OPENING_S if self._samples.total() - self._samples[WARMUP] < _OPENING_SAMPLES else calm_s

    def batch_timed(self, batch: TimedBatch) -> None:
        taken = self._taken
        if self._sampled_metrics:
            self._read_metric_options()
        while taken and batch.times and taken[0].at <= batch.times[-1]:
            self._place(taken.popleft(), batch)
        if batch.step is None:
            return
        if batch.stall:
            self._stall_s[batch.stall.label] += batch.stall.seconds
        if self._in_step:
            for label, sample in self._in_step:
                key = (label if batch.steady else WARMUP, sample.activity, sample.line)
                if not sample.is_for_stalls:
                    self._all.add(key, sample.seconds, sample.samples)
                if batch.stall and batch.stall.label == label:
                    self._stalled.add(key, sample.seconds, sample.samples)
            self._in_step.clear()
        steady = self.context.timer.totals.steady
        if steady.steps >= self._copy_at:
            self._copy_at = 1.25 * steady.steps
            self._older, self._newer = self._newer, (self._all.copy(), steady.copy())
            self._early = self._early if self._early[1].steps else self._newer

    def _place(self, sample: _Sample, batch: TimedBatch) -> None:
        """The host runs ahead. Of H seconds on the host that cost D on the GPU, the last D were lost."""
        end = bisect_right(batch.times, sample.at, hi=len(batch.times) - 1)
        if end and not batch.spans:
            return
        label = batch.labels[end - 1] if end else WARMUP
        if sample.is_for_stalls:
            self._in_step.append((label, sample))
        elif end and sample.at < batch.times[end] - batch.spans[end - 1] - 1e-4:
            if batch.steady and line_of(label) not in ("data", "transfer", *OUTSIDE_STEPS):
                self._waiting.add((label, "", sample.line), sample.seconds, sample.samples)
        elif label.startswith(OUTSIDE_STEPS):
            self._all.add((label, sample.activity, sample.line), sample.seconds, sample.samples)
        else:
            self._in_step.append((label, sample))

    def _growth(self) -> Hotspots:
        """How much longer each line takes in a recent step than in an early one."""
        steady = self.context.timer.totals.steady.copy()
        (early, early_steps), (older, older_steps) = self._early, self._older
        recent_steps = steady.since(older_steps)
        if not (older_steps.steps and recent_steps.steps):
            return Hotspots()
        before = early.scaled(
            {k: s / early_steps.steps * recent_steps.steps for k, s in early_steps.seconds.items()}
        )
        recent = self._all.since(older).scaled(recent_steps.seconds)
        return recent.since(Hotspots({key: (seconds, 0) for key, (seconds, _) in before.sums.items()}))

    def report(self) -> Mapping[str, object]:
        most = 30 if self.context.job.world_size <= 64 or self.context.job.rank == 0 else 8
        found, waiting = self._all.scaled(self.context.timer.seconds()), self._waiting.copy()
        for (label, _, line), (seconds, samples) in (
            found.sums.items() if self.context.job.device.type == "cuda" else ()
        ):
            # A wait inside a phase that launches work cannot be told from the times alone.
            if (
                line
                and label in COMPUTE
                and samples > 4
                and _WAITS_FOR_GPU.search(linecache.getline(*line[:2]))
            ):
                waiting.add((label, "", line), seconds, samples)
        report: dict[str, object] = {"hotspots": found.records(most)}
        if self.context.job.rank == 0:
            report["metric_options"] = self._metric_options.copy()
            report["waiting_hotspots"] = waiting.records(5)
            report["stall_hotspots"] = self._stalled.scaled(self._stall_s.copy()).records(8)
            report["growth_hotspots"] = self._growth().records(12)
        return report

    def close(self, deadline: clock.Deadline, error: BaseException | None) -> None:
        self._stop.set()
        self._read_metric_options()
        if self._thread.is_alive():
            self._thread.join(max(0.1, deadline.left_s))
        for label, sample in self._in_step if error is None else ():  # What came after the last step.
            if not sample.is_for_stalls:
                self._all.add((label, sample.activity, sample.line), sample.seconds, sample.samples)
