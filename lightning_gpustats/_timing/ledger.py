"""Books measured time to steps, log intervals and the whole run. Its size does not grow with the run."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from lightning_gpustats._records.summary import BUDGET, PHASES

# A label is a line of the budget, perhaps with a detail: "other/TQDMProgressBar".
WARMUP, VALIDATION, CHECKPOINT, OTHER = "warmup", "validation", "checkpoint", "other"
RESTART = "data/restart"
OUTSIDE_STEPS = frozenset((WARMUP, VALIDATION, CHECKPOINT))
# In very short steps these are marked on a random sample of steps. All other labels are always exact.
FINE = ("transfer", "forward", "backward", "optimizer", OTHER)
# The fine phases of unmarked steps may take this much longer than the sample's. More is a stall.
_SAMPLE_TOLERANCE = 1.5

_seconds: Callable[[], defaultdict[str, float]] = partial(defaultdict, float)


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

    def clear(self) -> None:
        self.steps, self.samples, self.intra_s = 0, 0.0, 0.0
        self.labels.clear()
        self.sections.clear()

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
        """What is being added up: one step, or a few unmarked ones."""
        self.first_step_s: float | None = None
        self.unplaced_s = 0.0
        """Time in steps that no phase could be found for."""
        self.stall_s = 0.0
        """Data time well above its mean so far."""
        self._data_s, self._data_steps = 0.0, 0
        self._outside = _seconds()
        # The present interval's steps: in warm-up, marked in full, and with their fine phases unmarked.
        self._warmup, self._marked, self._unmarked = Tally(), Tally(), Tally()
        self._earlier_warmup = Tally()
        self.earlier_steady = Tally()
        """The steady steps of the intervals that have ended."""

    def book_outside(self, label: str, seconds: float) -> None:
        self._outside[label] += seconds

    def end_steps(self, count: int, *, steady: bool, whole: bool, in_full: bool) -> None:
        """A step that is not `whole` has lost marks, so its time cannot be put to phases."""
        step = self.step
        step.steps = count
        for label in OUTSIDE_STEPS.intersection(step.labels):
            self._outside[label] += step.labels.pop(label)
        if self.first_step_s is None:
            self.first_step_s = step.total_s
        if not steady:
            self._warmup.add(step)
        elif whole:
            self._note_stall(step.labels.get("data", 0.0), count)
            (self._marked if in_full else self._unmarked).add(step)
        else:
            self.unplaced_s += step.total_s
            self._outside[OTHER] += step.total_s
        step.clear()

    def _note_stall(self, data_s: float, steps: int) -> None:
        self._data_s += data_s
        self._data_steps += steps
        usual_s = self._data_s * steps / self._data_steps
        if data_s > 1.5 * usual_s:
            self.stall_s += data_s - usual_s

    def end_interval(self, x: int) -> Interval:
        steady, unplaced_s = self._present_steady()
        interval = Interval(x, steady, self._warmup)
        self.unplaced_s += unplaced_s
        self.earlier_steady.add(steady)
        self._earlier_warmup.add(self._warmup)
        self._warmup, self._marked, self._unmarked = Tally(), Tally(), Tally()
        return interval

    def _present_steady(self) -> tuple[Tally, float]:
        """With the unmarked steps' time split as the marked steps' is; and the part that would not split."""
        tally = _sum(self._marked, self._unmarked)
        sample = self._marked if self._marked.steps else self.earlier_steady
        fine_s = [sample.labels.get(label, 0.0) for label in FINE]
        sample_s = sum(fine_s)
        if not (self._unmarked.steps and sample_s):
            return tally, 0.0
        unsplit_s = self._unmarked.labels.get(OTHER, 0.0)
        split_s = min(unsplit_s, _SAMPLE_TOLERANCE * sample_s * self._unmarked.steps / sample.steps)
        tally.labels[OTHER] -= split_s
        for label, seconds in zip(FINE, fine_s, strict=True):
            tally.labels[label] += split_s * seconds / sample_s
        return tally, unsplit_s - split_s

    def steady(self) -> Tally:
        return _sum(self.earlier_steady, self._present_steady()[0])

    def warmup(self) -> Tally:
        return _sum(self._earlier_warmup, self._warmup)

    def labels(self) -> dict[str, float]:
        """All the time booked so far, with what came after the last step."""
        seconds = self.steady().labels
        seconds[WARMUP] += self.warmup().total_s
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


def _sum(first: Tally, second: Tally) -> Tally:
    total = Tally()
    total.add(first)
    total.add(second)
    return total


def _by_line(labels: Mapping[str, float], lines: tuple[str, ...]) -> dict[str, float]:
    sums = dict.fromkeys(lines, 0.0)
    for label, seconds in labels.items():
        sums[label.partition("/")[0]] += seconds
    return sums
