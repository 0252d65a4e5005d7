"""Books measured time to steps, log intervals and the whole run. Its size does not grow with the run."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_gpustats._report.summary import BUDGET, PHASES

# A label is a line of the budget, perhaps with a detail: "other/TQDMProgressBar".
WARMUP, VALIDATION, CHECKPOINT, OTHER = "warmup", "validation", "checkpoint", "other"
RESTART = "data/restart"
OUTSIDE_STEPS = frozenset((WARMUP, VALIDATION, CHECKPOINT))


def _seconds() -> defaultdict[str, float]:
    return defaultdict(float)


@dataclass
class Tally:
    """Sums over some steps. All times are in seconds."""

    steps: int = 0
    samples: float = 0.0
    """NaN once a batch had no size."""
    intra_s: float = 0.0
    labels: defaultdict[str, float] = field(default_factory=_seconds)
    sections: defaultdict[str, float] = field(default_factory=_seconds)

    def add(self, other: "Tally") -> None:
        self.steps += other.steps
        self.samples += other.samples
        self.intra_s += other.intra_s
        for label, seconds in other.labels.items():
            self.labels[label] += seconds
        for name, seconds in other.sections.items():
            self.sections[name] += seconds

    @property
    def total_s(self) -> float:
        return sum(self.labels.values())

    @property
    def samples_per_s(self) -> float | None:
        return self.samples / self.total_s if self.samples > 0 and self.total_s > 0 else None

    def phases_ms(self) -> dict[str, float]:
        """The mean step. Needs at least one."""
        return {k: v * 1000 / self.steps for k, v in _by_line(self.labels, PHASES).items()}

    def sections_ms(self) -> dict[str, float]:
        return {name: seconds * 1000 / self.steps for name, seconds in self.sections.items()}


@dataclass(frozen=True)
class Interval:
    """The steps up to a point on the x axis."""

    x: int
    steady: Tally
    warmup: Tally


class Ledger:
    def __init__(self) -> None:
        self.step = Tally()
        """The step that is being added up."""
        self.first_step_s: float | None = None
        self.unmeasured_s = 0.0
        self._outside = _seconds()
        self._interval = {True: Tally(), False: Tally()}  # By whether the steps were steady.
        self._run = {True: Tally(), False: Tally()}

    def book_outside(self, label: str, seconds: float) -> None:
        self._outside[label] += seconds

    def end_step(self, *, steady: bool, whole: bool) -> None:
        """A step that is not `whole` lacks marks, so its time cannot be put to phases."""
        step, self.step = self.step, Tally()
        step.steps = 1
        for label in OUTSIDE_STEPS.intersection(step.labels):
            self._outside[label] += step.labels.pop(label)
        if self.first_step_s is None:
            self.first_step_s = step.total_s
        if whole or not steady:
            self._interval[steady].add(step)
        else:
            self.unmeasured_s += step.total_s

    def end_interval(self, x: int) -> Interval:
        ended, self._interval = self._interval, {True: Tally(), False: Tally()}
        for steady, tally in ended.items():
            self._run[steady].add(tally)
        return Interval(x, steady=ended[True], warmup=ended[False])

    def total(self, *, steady: bool) -> Tally:
        tally = Tally()
        tally.add(self._run[steady])
        tally.add(self._interval[steady])
        return tally

    def labels(self) -> dict[str, float]:
        """All the time booked so far, with what came after the last step."""
        seconds = self.total(steady=True).labels
        seconds[WARMUP] += self.total(steady=False).total_s
        seconds[OTHER] += self.unmeasured_s
        for label, span in [*self._outside.items(), *self.step.labels.items()]:
            no_step_yet = self.first_step_s is None and label not in OUTSIDE_STEPS
            seconds[WARMUP if no_step_yet else label] += span
        return seconds

    def budget(self) -> dict[str, float]:
        return _by_line(self.labels(), BUDGET)

    def settle(self, wall_s: float, *, all_marks_read: bool) -> None:
        """At the end, book what the host's clock saw and the marks did not."""
        # With all marks read, that is the device's backlog before the first one, and the clocks' drift.
        label = WARMUP if all_marks_read or self.first_step_s is None else OTHER
        self._outside[label] += max(0.0, wall_s - sum(self.labels().values()))


def _by_line(labels: Mapping[str, float], lines: tuple[str, ...]) -> dict[str, float]:
    sums = dict.fromkeys(lines, 0.0)
    for label, seconds in labels.items():
        sums[label.partition("/")[0]] += seconds
    return sums
