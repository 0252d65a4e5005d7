"""Follows each resource that can run out, over a run of any length, in bounded memory."""

from collections import deque
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from lightning_gpustats._core.tape import WARMUP_STEPS, Tape
from lightning_gpustats._records.labels import VALIDATION, line_of
from lightning_gpustats._records.memory import Surge
from lightning_gpustats._records.resources import Climb, Resource
from lightning_gpustats._util import clock
from lightning_gpustats._util.series import BoundedSeries

SURGE_MIB = 768.0
SURGE_S = 3.0
_RECENT_READINGS = 48
"""About 20 s of ticks."""
_LATE_READINGS = 16
_MOST_READINGS = 24
_PARTS_OF_SURGE = 4
_LEAST_RISE_OF_PART = 0.1


class ResourceReading(NamedTuple):
    at: float
    step: int
    level: float
    line: str
    """Of the budget."""


class Track:
    """One resource. One thread calls `add` and `start_again`. Any may read it, or `note` a level."""

    def __init__(self, tape: Tape, *, surges: bool = False) -> None:
        """Makes an empty track.

        With `surges`, a track looks for fast climbs, which evenly spaced readings would show too late.
        """
        self.last: float | None = None
        self.peak = 0.0
        self.surge: Surge | None = None
        self._tape = tape
        self._looks_for_surges = surges
        self._first = 0.0
        self._settled: float | None = None
        self._peak_phase: str | None = None
        self._limit: float | None = None
        self.fullest_share: float | None = None
        self._readings = BoundedSeries[ResourceReading](_MOST_READINGS)
        self._recent: deque[ResourceReading] = deque(maxlen=_RECENT_READINGS)
        self._highest_before_recent = 0.0
        self._earlier_climb: Climb | None = None

    def note(self, level: float, peak: float | None = None) -> None:
        """Takes a level that counts only as the first, the highest or the last. `peak` is of any phase."""
        highest = max(level, peak or 0.0)
        if self.last is None:
            self._first = level
        if self._settled is None and self._tape.steps >= WARMUP_STEPS:
            self._settled = highest
        if highest > self.peak:
            self.peak = highest
            self._peak_phase = line_of(self._tape.label) if peak is None else None
        self.last = level

    def note_limit(self, limit: float, used: float) -> None:
        """Notes the limit, and how full it is. `used` is by all that share the limit."""
        self._limit = limit
        self.fullest_share = max(self.fullest_share or 0.0, round(used / limit, 3))

    def add(self, level: float) -> None:
        self.note(level)
        reading = ResourceReading(clock.now(), self._tape.step or 0, level, line_of(self._tape.label))
        kept = self._readings.items()
        if not kept or reading.at - kept[-1].at >= (reading.at - kept[0].at) / _MOST_READINGS:
            self._readings.add(reading)
        if len(self._recent) == _RECENT_READINGS:
            self._highest_before_recent = max(self._highest_before_recent, self._recent[0].level)
        self._recent.append(reading)
        if self._looks_for_surges:
            self.surge = _surge_in(list(self._recent), self._highest_before_recent)

    def has_lately_risen_by(self, amount: float) -> bool:
        """Tells whether it stands that much above where it was, and has risen at its last two readings."""
        levels = [reading.level for reading in self._recent.copy()][-_LATE_READINGS:]
        late = levels[-3:]
        still_rises = len(late) == 3 and all(earlier < later for earlier, later in pairwise(late))
        return still_rises and levels[-1] - max(levels[: len(levels) // 2]) >= amount

    def start_again(self) -> None:
        """Forgets the readings. They say nothing of later ones once the holders were replaced."""
        self._earlier_climb = self.climb()
        self._readings = BoundedSeries[ResourceReading](_MOST_READINGS)
        self._recent = deque(maxlen=_RECENT_READINGS)

    def climb(self) -> Climb | None:
        """Returns its levels from the start, or those between two restarts that rose the most."""
        readings = list(dict.fromkeys([*self._readings.items(), *list(self._recent.copy())[-1:]]))
        climbs = [self._earlier_climb] if self._earlier_climb else []
        if len(readings) > 1:
            times, steps, levels, _ = zip(*readings, strict=True)
            climbs.append(Climb(tuple(round(level, 1) for level in levels), steps, times[-1] - times[0]))
        return max(climbs, key=lambda climb: climb.rise, default=None)

    def record(self) -> Resource | None:
        """Returns what is stored of it. None before the first level."""
        if self.last is None:
            return None
        return Resource(
            first=round(self._first, 1),
            peak=round(self.peak, 1),
            last=round(self.last, 1),
            limit=self._limit and round(self._limit),
            fullest_share=self.fullest_share,
            settled=self._settled and round(self._settled, 1),
            peak_phase=self._peak_phase,
            surge=self.surge,
        )


def _surge_in(readings: list[ResourceReading], highest_before: float) -> Surge | None:
    """Returns the longest last stretch in which memory has risen steadily, to a height that is new."""
    last = readings[-1]
    old_height = highest_before
    for start, first in enumerate(readings[:-_PARTS_OF_SURGE]):
        rise = last.level - first.level
        old_height = max(old_height, first.level)
        if last.level - old_height < SURGE_MIB / 2 or last.at - first.at < SURGE_S:
            return None  # No later start can do better.
        if rise < SURGE_MIB:
            continue
        span = len(readings) - 1 - start
        places = [start + span * part // _PARTS_OF_SURGE for part in range(_PARTS_OF_SURGE + 1)]
        levels = tuple(round(readings[place].level, 1) for place in places)
        if all(later - earlier >= _LEAST_RISE_OF_PART * rise for earlier, later in pairwise(levels)):
            pairs = pairwise(readings[start:])
            in_validation = sum(
                later.level - earlier.level for earlier, later in pairs if later.line == VALIDATION
            )
            return Surge(
                levels, last.at - first.at, first.step, last.step - first.step, in_validation > rise / 2
            )
    return None


class Resources:
    """A track for each resource."""

    def __init__(self, tape: Tape) -> None:
        self.gpu_memory_mib = Track(tape)
        self.host_memory_mib = Track(tape, surges=True)
        self.workers_memory_mib = Track(tape)
        self.open_files = Track(tape)
        self.threads = Track(tape)

    def fingerprint(self) -> object:
        """Returns a value that changes when any resource gets higher or fuller. `records` is much slower."""
        return list(map(attrgetter("peak", "fullest_share", "surge"), vars(self).values()))

    def records(self) -> dict[str, Resource]:
        """Returns the records of those that have been read, by name."""
        return {name: record for name, track in vars(self).items() if (record := track.record())}
