"""Sums over steps. Their size does not grow with the run, and all times are in seconds."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING

from lightning_gpustats._records.labels import PHASES, line_of

if TYPE_CHECKING:
    from lightning_gpustats._core.step import Step

Sums = defaultdict[str, float]
new_sums: Callable[..., Sums] = partial(defaultdict, float)

# The names in `Totals.counts` that the core fills in.
SAMPLES = "samples"
BATCHES = "batches"
TOKENS = "tokens"
INTRA_STEP = "intra_step_s"
"""The seconds from a batch's start to its end."""
DOUBT = "doubt_s"
"""The seconds of light steps that may have been given to the wrong label."""
_UNCOUNTED_S = "seconds without a count of "
_LEAST_COUNTED_SHARE = 0.75


def add_to(sums: Sums, more: Mapping[str, float]) -> None:
    for name, value in more.items():
        sums[name] += value


def add_up(*rows: Sequence[float]) -> tuple[float, ...]:
    """Adds them place by place. A shorter one counts as filled up with zeros."""
    return tuple(map(sum, zip_longest(*rows, fillvalue=0)))


def by_line(seconds: Mapping[str, float], lines: tuple[str, ...]) -> dict[str, float]:
    """Converts from seconds by label to seconds by line of the budget."""
    sums = dict.fromkeys(lines, 0.0)
    for label, span in seconds.items():
        sums[line_of(label)] += span
    return sums


@dataclass
class Totals:
    """Sums over some steps. Another thread may take a `copy` while they grow."""

    steps: int = 0
    seconds: Sums = field(default_factory=new_sums)
    """By label."""
    counts: Sums = field(default_factory=new_sums)
    """By name: samples, batches, the sections' seconds, and whatever was given to `Tape.count`."""

    @property
    def mean_step_s(self) -> float:
        """The mean step, or 0 without steps."""
        return self.total_s / self.steps if self.steps else 0.0

    def add_count(self, name: str, amount: float, step_s: float) -> None:
        """Adds to a count. A step whose count is NaN stays out of that count's rate, and so does its time."""
        if math.isnan(amount):
            self.counts[_UNCOUNTED_S + name] += step_s
        else:
            self.counts[name] += amount

    def add_steps(self, steps: Iterable["Step"]) -> None:
        seconds = self.seconds
        counts = self.counts
        for step in steps:
            for label, span in step.seconds.items():
                seconds[label] += span
            counts[BATCHES] += step.batches
            counts[DOUBT] += step.doubt_s
            if math.isnan(step.samples):
                counts[_UNCOUNTED_S + SAMPLES] += step.total_s
            else:
                counts[SAMPLES] += step.samples
            if step.counts:
                for name, amount in step.counts.items():
                    self.add_count(name, amount, step.total_s)
            self.steps += 1

    def copy(self) -> "Totals":
        return Totals(self.steps, self.seconds.copy(), self.counts.copy())

    def since(self, earlier: "Totals") -> "Totals":
        """Returns what was added after `earlier` was copied from these."""
        change = self.copy()
        change.steps -= earlier.steps
        for label, span in earlier.seconds.items():
            change.seconds[label] -= span
        for name, amount in earlier.counts.items():
            change.counts[name] -= amount
        return change

    @property
    def total_s(self) -> float:
        return sum(self.seconds.values())

    def phases_ms(self) -> dict[str, float]:
        """Returns the mean step. Needs at least one."""
        return {phase: 1000 * span / self.steps for phase, span in by_line(self.seconds, PHASES).items()}

    def rate(self, name: str) -> float | None:
        """Returns a count for each second. None where it is 0, or is unknown for much of the time."""
        amount = self.counts.get(name, 0.0)
        counted_s = self.total_s - self.counts.get(_UNCOUNTED_S + name, 0.0)
        is_known = amount > 0 and counted_s > _LEAST_COUNTED_SHARE * self.total_s > 0
        return amount / counted_s if is_known else None
