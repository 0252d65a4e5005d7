"""Adds measured time up. Its size does not grow with the run. All times are in seconds."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from lightning_gpustats._records.phases import OTHER, OUTSIDE_STEPS, PHASES, WARMUP, line_of

Sums = defaultdict[str, float]
new_sums: Callable[..., Sums] = partial(defaultdict, float)


def add_to(sums: Sums, more: Mapping[str, float]) -> None:
    for name, value in more.items():
        sums[name] += value


def by_line(seconds: Mapping[str, float], lines: tuple[str, ...]) -> dict[str, float]:
    sums = dict.fromkeys(lines, 0.0)
    for label, span in seconds.items():
        sums[line_of(label)] += span
    return sums


@dataclass
class StepTotals:
    """Sums over some steps. Another thread may take a `copy` while they grow."""

    steps: int = 0
    seconds: Sums = field(default_factory=new_sums)
    """By label."""
    counts: Sums = field(default_factory=new_sums)
    """What was added to `PhaseTimer.counts`, by name."""

    def copy(self) -> "StepTotals":
        return StepTotals(self.steps, self.seconds.copy(), self.counts.copy())

    def since(self, earlier: "StepTotals") -> "StepTotals":
        change = self.copy()
        change.steps -= earlier.steps
        for sums, before in ((change.seconds, earlier.seconds), (change.counts, earlier.counts)):
            for name, value in before.items():
                sums[name] -= value
        return change

    @property
    def total_s(self) -> float:
        return sum(self.seconds.values())

    def phases_ms(self) -> dict[str, float]:
        """The mean step. Needs at least one."""
        return {phase: 1000 * span / self.steps for phase, span in by_line(self.seconds, PHASES).items()}

    def rate(self, name: str) -> float | None:
        """A count for each second."""
        amount, total_s = self.counts.get(name, 0.0), self.total_s
        return amount / total_s if amount > 0 and total_s > 0 else None


_NO_STEP = StepTotals()
"""Shared, and never added to: the timer puts a step's own totals in its place first."""


class RunTotals:
    def __init__(self) -> None:
        self.steady = StepTotals()
        self.warmup = StepTotals()
        self.step = _NO_STEP
        """The one that is being added up."""
        self.outside = new_sums()
        """By label, the time that belongs to no step."""
        self.first_step_s: float | None = None

    def end_step(self, *, steady: bool, has_all_marks: bool) -> None:
        step, self.step = self.step, _NO_STEP
        if self.first_step_s is None:
            self.first_step_s = step.total_s
        if steady and not has_all_marks:  # Its time cannot be put to phases.
            self.outside[OTHER] += step.total_s
            return
        totals = self.steady if steady else self.warmup
        add_to(totals.seconds, step.seconds)
        add_to(totals.counts, step.counts)
        totals.steps += 1

    def seconds(self) -> Sums:
        """All the time so far by label, with what came after the last step. Safe on any thread."""
        seconds = self.steady.seconds.copy()
        seconds[WARMUP] += self.warmup.copy().total_s
        for label, span in [*self.outside.copy().items(), *self.step.seconds.copy().items()]:
            no_step_yet = self.first_step_s is None and not label.startswith(OUTSIDE_STEPS)
            seconds[WARMUP if no_step_yet else label] += span
        return seconds
