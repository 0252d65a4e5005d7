"""Sums over neighbouring steps, which make one point of the timeline."""

from collections.abc import Mapping, Sequence

from lightning_gpustats._core.step import Step
from lightning_gpustats._core.totals import TOKENS, add_to, add_up, by_line, new_sums
from lightning_gpustats._records.labels import CHECKPOINT, PHASES, RESTART, VALIDATION, line_of
from lightning_gpustats._records.steps import TimelinePoint

_READINGS = ("util_pct", "mem_used_mib", "power_w", "sm_clock_mhz", "processes", "host_mib")
_EVENTS = (VALIDATION, CHECKPOINT, "recompile", "stall")


Mean = tuple[float, float]
"""A total, and how many readings are in it."""


class TimelineBucket:
    """The sums of one stretch of the timeline.

    A run's first steps each get one, so most fields rest on their defaults.
    """

    ended_at = 0.0
    last_step = 0
    steps = 0
    """How many were steady."""
    stalled_s = 0.0
    starved_s = 0.0
    samples = 0.0
    tokens = 0.0
    trainable: int | None = None
    elements: Sequence[float] = ()
    # These two are replaced, and never changed in place.
    events: Mapping[str, int] = {}
    means: Mapping[str, Mean] = {}
    _point: TimelinePoint | None = None

    def __init__(self) -> None:
        self.seconds = new_sums()
        """By label, less the stalls."""

    def add_steps(self, steps: Sequence[Step]) -> None:
        self.ended_at = steps[-1].ended_at
        self.last_step = steps[-1].number
        seconds = self.seconds
        sizes = [self.elements]
        for step in steps:
            if step.outside:
                self.add_pauses(step.outside)
            if not step.is_steady:
                continue
            self.steps += 1
            self.samples += step.samples
            if step.counts:
                self.tokens += step.counts.get(TOKENS, 0.0)
            sizes.append(step.elements)
            for label, span in step.seconds.items():
                seconds[label] += span
            if step.stall:
                seconds[line_of(step.stall.label)] -= step.stall.seconds
                self.stalled_s += step.stall.seconds
                self.add_events("stall", 1)
        self.elements = add_up(*sizes)

    def add_pauses(self, outside: Mapping[str, float]) -> None:
        """Notes the pauses. Several validations or saves within a stretch count as one."""
        lines = {line_of(label) for label, seconds in outside.items() if seconds > 0}
        self.events = {**self.events, **dict.fromkeys(lines, 1)}

    def add_events(self, name: str, count: int) -> None:
        self.events = {**self.events, name: self.events.get(name, 0) + count}

    def add_readings(self, values: Mapping[str, float]) -> None:
        self.means = _merged(self.means, {name: (values[name], 1) for name in values.keys() & _READINGS})

    def plus(self, later: "TimelineBucket") -> "TimelineBucket":
        both = TimelineBucket()
        both.ended_at = later.ended_at
        both.last_step = later.last_step
        both.steps = self.steps + later.steps
        both.samples = self.samples + later.samples
        both.tokens = self.tokens + later.tokens
        both.stalled_s = self.stalled_s + later.stalled_s
        both.starved_s = self.starved_s + later.starved_s
        both.trainable = later.trainable if later.trainable == self.trainable or not self.steps else None
        both.elements = add_up(self.elements, later.elements)
        both.seconds = self.seconds.copy()
        add_to(both.seconds, later.seconds.copy())
        both.events = self.events
        for name, count in later.events.items():
            both.add_events(name, count)
        both.means = _merged(self.means, later.means)
        return both

    @property
    def is_empty(self) -> bool:
        return not (self.steps or self.means or any(self.events.get(name) for name in _EVENTS))

    def as_point(self, run_started_at: float) -> TimelinePoint:
        """Returns its point, which every later report shares. Nothing may be added to it afterwards."""
        self._point = self._point or self._new_point(run_started_at)
        return self._point

    def _new_point(self, run_started_at: float) -> TimelinePoint:
        seconds = self.seconds.copy()
        restart_s = seconds.pop(RESTART, 0.0)
        to_ms = 1000 / max(self.steps, 1)
        phases_ms = {phase: round(to_ms * span, 3) for phase, span in by_line(seconds, PHASES).items()}
        sizes = [round(elements / self.steps) for elements in self.elements if elements]
        means = {name: round(total / count, 1) for name, (total, count) in self.means.items() if count > 0}
        return TimelinePoint(
            time_s=round(max(0.0, self.ended_at - run_started_at), 3),
            step=self.last_step,
            steps=self.steps,
            phases_ms={phase: ms for phase, ms in phases_ms.items() if ms > 0},
            stall_ms=round(to_ms * self.stalled_s, 3),
            restart_ms=round(to_ms * restart_s, 3),
            starved_ms=round(to_ms * self.starved_s, 3),
            trainable=self.trainable,
            batch_elements=sizes[0] if sizes else None,
            other_elements=tuple(sizes[1:]),
            tokens=round(self.tokens / self.steps, 1) if self.tokens > 0 else None,
            util_pct=means.get("util_pct"),
            mem_used_mib=means.get("mem_used_mib"),
            power_w=means.get("power_w"),
            sm_clock_mhz=means.get("sm_clock_mhz"),
            gpu_processes=round(means.get("processes", 0)) or None,
            host_mib=means.get("host_mib"),
            host_cpu_pct=means.get("host_cpu_pct"),
            samples=round(self.samples / self.steps, 2) if self.samples > 0 else None,
            events={name: self.events[name] for name in _EVENTS if self.events.get(name)},
        )


def _merged(first: Mapping[str, Mean], second: Mapping[str, Mean]) -> dict[str, Mean]:
    means = dict(first)
    for name, (total, readings) in second.items():
        total_before, readings_before = means.get(name, (0.0, 0))
        means[name] = (total_before + total, readings_before + readings)
    return means
