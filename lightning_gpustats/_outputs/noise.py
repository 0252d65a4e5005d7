"""Tells whether a difference between runs is more than chance, by Student's t test."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from lightning_gpustats._outputs import work
from lightning_gpustats._records.report import Summary

CONFIDENCE = 0.95
LEAST_SPREAD = 0.01
"""Runs of one program have at least this standard deviation, as a share of their time, however long."""
MOST_NOISE = 0.25
"""Where every run of one side is slower than every run of the other, a larger change is never noise."""

REPEATS = "the repeats"
INSIDE_RUNS = "the spread inside each run"
ASSUMED = "assumption, since the runs have too short a timeline"

_BLOCKS = 8
_FEWEST_BLOCKS = 4
_FREEDOM_INSIDE_RUNS = 4
"""Fewer than the blocks would give, since neighbouring blocks share the machine's load."""
_LEAST_FREEDOM_OF_REPEATS = 2


@dataclass(frozen=True)
class Noise:
    pct: float
    """One side may take this much longer than the other by chance."""
    is_exceeded: bool
    confidence: float
    """That the side which took longer is the slower one, from 0.5 to 1."""
    source: str


def between(a: Sequence[Summary], b: Sequence[Summary], unit: str) -> Noise:
    """Judges two sides, each of one or more runs that have a rate in this unit."""
    a_s, b_s = ([1 / (work.rate(run, unit) or math.inf) for run in side] for side in (a, b))
    spread, freedom = _spread_of_repeats(a_s, b_s)
    source = REPEATS
    if freedom < _LEAST_FREEDOM_OF_REPEATS:
        inside = [error for run in (*a, *b) if (error := _standard_error(run, unit)) is not None]
        spread = max(spread, math.sqrt(fmean(error**2 for error in inside)) if inside else 0.0)
        freedom = _FREEDOM_INSIDE_RUNS
        source = INSIDE_RUNS if inside else ASSUMED

    # All is in logarithms, so that A against B is as sure as B against A.
    error = max(spread, LEAST_SPREAD) * math.sqrt(1 / len(a) + 1 / len(b))
    change = abs(math.log(fmean(b_s) / fmean(a_s)))
    limit = _critical_t(freedom) * error
    if min(b_s) > max(a_s) or min(a_s) > max(b_s):
        limit = min(limit, math.log1p(MOST_NOISE))
    return Noise(100 * math.expm1(limit), change > limit, _share_below(change / error, freedom), source)


def _spread_of_repeats(*sides: list[float]) -> tuple[float, int]:
    """Returns the pooled standard deviation as a share of the mean, and its degrees of freedom."""
    freedom = sum(len(side) - 1 for side in sides)
    squares = sum((seconds / fmean(side) - 1) ** 2 for side in sides for seconds in side)
    return math.sqrt(squares / max(freedom, 1)), freedom


def _standard_error(run: Summary, unit: str) -> float | None:
    """Returns the error of the run's pace as a share of it, from a few long blocks of its timeline."""
    points = [point for point in run.timeline if work.in_point(point, unit) >= 1 and point.phases_ms]
    blocks = min(_BLOCKS, len(points))
    if blocks < _FEWEST_BLOCKS:
        return None
    paces = []
    for number in range(blocks):
        block = points[number * len(points) // blocks : (number + 1) * len(points) // blocks]
        # An epoch's start comes in every run alike, so it is no noise.
        ms = sum(point.steps * (sum(point.phases_ms.values()) + point.stall_ms) for point in block)
        paces.append(max(ms, 0.0) / sum(work.in_point(point, unit) for point in block))
    return stdev(paces) / fmean(paces) / math.sqrt(blocks) if fmean(paces) > 0 else None


def _share_below(t: float, freedom: int) -> float:
    """Returns Student's cumulative distribution, by its finite series for whole degrees of freedom."""
    angle = math.atan(t / math.sqrt(freedom))
    is_odd = freedom % 2
    term = math.cos(angle) if is_odd else 1.0
    series = 0.0
    for power in range(is_odd, freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    central = math.sin(angle) * series
    if is_odd:
        central = 2 / math.pi * (angle + central)
    return (1 + central) / 2


@functools.cache
def _critical_t(freedom: int) -> float:
    """Returns the t that chance stays below with CONFIDENCE, by bisection."""
    low = 0.0
    high = 100.0
    while high - low > 1e-6:
        middle = (low + high) / 2
        if _share_below(middle, freedom) < CONFIDENCE:
            low = middle
        else:
            high = middle
    return high
