"""The run over time, in bounded memory: how long steps take, which stall, and a few hundred points."""

import math
import time
from collections import Counter
from collections.abc import Mapping

from lightning_gpustats._probes import cores, host
from lightning_gpustats._probes.batches import ELEMENTS
from lightning_gpustats._probes.gpu import GpuProbe
from lightning_gpustats._probes.pauses import CompileProbe
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.evidence import Stall
from lightning_gpustats._records.phases import CHECKPOINT, PHASES, RESTART, VALIDATION, line_of
from lightning_gpustats._records.summary import TimelinePoint
from lightning_gpustats._timing.timer import TimedBatch
from lightning_gpustats._timing.totals import StepTotals, Sums, add_to, by_line, new_sums

MAX_POINTS, MAX_STALLS = 256, 32
# A stall takes this many times the usual step, and this much longer. More in a row are the new usual step.
STALL_FACTOR, STALL_S, MOST_IN_A_ROW = 4.0, 0.1, 3
_BINS_PER_E = 50  # So a quantile is within 1%.
_READINGS = ("util_pct", "mem_used_mib", "power_w", "sm_clock_mhz", "processes", "host_mib")
_STEAL_READING_SHARE = 0.001  # Of a core.
_EVENTS = (VALIDATION, CHECKPOINT, "recompile", "stall")


class StallProbe(Probe):
    """It sets `TimedBatch.stall` for the probes after it."""

    name = "stalls"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._bins = Counter[int]()
        self._longest_s = self._usual_s = 0.0
        self._usual_elements = new_sums()
        self._in_a_row: list[Stall] = []
        self._stalls: list[Stall] = []
        self._stall_s, self._stall_counts = new_sums(), new_sums()

    def batch_timed(self, batch: TimedBatch) -> None:
        step = batch.totals
        if not batch.steady or (total_s := step.total_s) <= 0:
            return
        self._bins[round(_BINS_PER_E * math.log(total_s))] += 1
        if total_s > self._longest_s:
            self._longest_s = total_s
        own_s, counts, usual = total_s - step.seconds.get(RESTART, 0.0), step.counts, self._usual_elements
        if own_s > STALL_S and self._usual_s and len(self._in_a_row) < MOST_IN_A_ROW:
            # Attention's cost grows with the square of a batch's length.
            growth = max(counts.get(key, 0.0) / (usual[key] or math.inf) for key in ELEMENTS)
            usual_s = self._usual_s * max(1.0, growth) ** 2
            if own_s > max(STALL_FACTOR * usual_s, usual_s + STALL_S):
                batch.stall = self._stall(batch, step, own_s - self._usual_s)
                self._in_a_row.append(batch.stall)
                return
        if self._in_a_row:
            if own_s > STALL_FACTOR * self._usual_s:
                self._usual_s = own_s
            else:
                self._stalls = _keep(self._stalls, self._in_a_row, self._stall_s, self._stall_counts)
            self._in_a_row = []
        weight = 0.1 if self._usual_s else 1.0
        self._usual_s += weight * (own_s - self._usual_s)
        for key in ELEMENTS:
            if key in counts:
                usual[key] += weight * (counts[key] - usual[key])

    def _stall(self, batch: TimedBatch, step: StepTotals, excess_s: float) -> Stall:
        timer = self.context.timer
        label = max(step.seconds.keys() - {RESTART}, key=step.seconds.__getitem__)
        time_s = round(batch.times[-1] - timer.started_at, 2)
        return Stall(batch.step or 0, time_s, min(excess_s, step.seconds[label]), label)

    def _quantile_ms(self, bins: dict[int, int], share: float) -> float | None:
        left = share * sum(bins.values())
        for number in sorted(bins):
            if (left := left - bins[number]) <= 0:
                return 1000 * min(math.exp(number / _BINS_PER_E), self._longest_s)
        return None

    def report(self) -> Mapping[str, object]:
        if not self.context.options.times_phases:
            return {}
        bins, stall_s, counts = dict(self._bins), self._stall_s.copy(), self._stall_counts.copy()
        stalls = _keep(self._stalls, self._in_a_row[:], stall_s, counts)
        return {
            "step_median_ms": self._quantile_ms(bins, 0.5),
            "step_p99_ms": self._quantile_ms(bins, 0.99),
            "step_max_ms": 1000 * self._longest_s or None,
            "stalls": tuple(stalls) if self.context.job.rank == 0 else (),
            "stalled_s": dict(stall_s),
            "stall_counts": {label: int(count) for label, count in counts.items()},
        }


def _keep(stalls: list[Stall], more: list[Stall], seconds: Sums, counts: Sums) -> list[Stall]:
    """Adds to the sums. The first ones stay in the list, since they show when it began and any period."""
    for stall in more:
        seconds[stall.label] += stall.seconds
        counts[stall.label] += 1
    return (stalls + more)[:MAX_STALLS]


class TimelineProbe(Probe):
    """Each point is a set of sums. When there are too many, neighbours merge, and new ones hold as much."""

    name = "the timeline"

    def __init__(self, context: Context, gpu: GpuProbe, compiles: CompileProbe) -> None:
        super().__init__(context)
        self._gpu, self._compiles = gpu, compiles
        self._points: list[tuple[float, int, Sums]] = []
        self._open = new_sums()
        self._steps_each, self._steps_left = 1, 1
        self._reading = gpu.latest
        self._starved_s = self._steal_due_at = 0.0
        self._steal = cores.Steal()
        self._before = self._totals()

    def tick(self) -> None:
        if time.monotonic() < self._steal_due_at:
            return
        began_s = time.thread_time()
        self._steal.read()
        self._steal_due_at = time.monotonic() + (time.thread_time() - began_s) / _STEAL_READING_SHARE

    def _totals(self) -> Sums:
        totals = self.context.timer.totals
        steady, sums = totals.steady.copy(), new_sums()
        sums.update(by_line(steady.seconds, PHASES), steps=steady.steps, recompile=self._compiles.recompiles)
        restart_s = steady.seconds[RESTART]
        sums.update(data=sums["data"] - restart_s, stall_s=restart_s)
        sums.update((key, steady.counts[key]) for key in ELEMENTS if key in steady.counts)
        for label, seconds in totals.outside.copy().items():
            sums[f"{line_of(label)}_outside"] += seconds
        return sums

    def batch_timed(self, batch: TimedBatch) -> None:
        if batch.step is None:
            return
        if stall := batch.stall:
            add_to(self._open, {"stall": 1, "stall_s": stall.seconds, line_of(stall.label): -stall.seconds})
        if self._gpu.latest is not self._reading:
            self._reading = self._gpu.latest
            self._read(self._reading)
        self._steps_left -= 1
        if self._steps_left > 0:
            return
        self._read({"host_mib": host.resident_mib()[0]})
        # A step needs two cores in turn: the training thread's, and that of the worker that it waits for.
        starved_s = self._starved_s
        self._starved_s = max(starved_s, cores.starved_s() + 2 * self._steal.seconds)
        self._open["starved_s"] = (self._starved_s - starved_s) * bool(self._points)
        totals = self._totals()
        points = [*self._points, (batch.times[-1] if batch.times else 0.0, batch.step, self._close(totals))]
        if len(points) >= MAX_POINTS:
            pairs = zip(points[::2], points[1::2], strict=True)
            points = [(at, step, _sum(earlier, later)) for (_, _, earlier), (at, step, later) in pairs]
            self._steps_each *= 2
        self._points, self._open, self._before, self._steps_left = (
            points,
            new_sums(),
            totals,
            self._steps_each,
        )

    def _read(self, values: Mapping[str, float]) -> None:
        for name in values.keys() & _READINGS:
            add_to(self._open, {name: values[name], f"{name}_readings": 1})

    def _close(self, totals: Sums) -> Sums:
        sums = self._open.copy()
        add_to(sums, {name: value - self._before.get(name, 0.0) for name, value in totals.items()})
        for line in (VALIDATION, CHECKPOINT):
            sums[line] = sums[f"{line}_outside"] > 0
        return new_sums(
            {name: value for name, value in sums.items() if value and not name.endswith("_outside")}
        )

    def report(self) -> Mapping[str, object]:
        timer, points = self.context.timer, self._points
        if (rest := self._close(self._totals())) and timer.step is not None:
            points = [*points, (timer.since, timer.step, rest)]
        return {
            "timeline": tuple(_point(at - timer.started_at, step, sums.copy()) for at, step, sums in points)
        }


def _sum(first: Sums, second: Sums) -> Sums:
    sums = first.copy()
    add_to(sums, second)
    return sums


def _point(time_s: float, step: int, sums: Sums) -> TimelinePoint:
    steps = int(sums["steps"])
    means = {
        name: round(sums[name] / n, 1) if (n := sums[f"{name}_readings"]) else None for name in _READINGS
    }
    processes = means.pop("processes")
    sizes = tuple(round(sums[key] / max(steps, 1)) for key in ELEMENTS if sums[key])
    return TimelinePoint(
        time_s=round(max(0.0, time_s), 3),
        step=step,
        steps=steps,
        phases_ms={p: ms for p in PHASES if steps and (ms := round(1000 * sums[p] / steps, 3)) > 0},
        stall_ms=round(1000 * sums["stall_s"] / max(steps, 1), 3),
        starved_ms=round(1000 * sums["starved_s"] / max(steps, 1), 3),
        batch_elements=sizes[0] if sizes else None,
        other_elements=sizes[1:],
        gpu_processes=round(processes) if processes else None,
        events={name: int(sums[name]) for name in _EVENTS if sums[name]},
        **means,
    )
