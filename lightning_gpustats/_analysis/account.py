"""Sums over a rank's evidence that several rules share."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from lightning_gpustats._records import evidence
from lightning_gpustats._records.evidence import Hotspot, Loader
from lightning_gpustats._records.phases import BACKWARD_WAIT, RESTART, WARMUP
from lightning_gpustats._records.summary import Place, Rank, Summary

Seconds = Mapping[str, float]
"""By label."""

WAITING = (BACKWARD_WAIT, "rank_wait")
FOR_A_STRAGGLER = "waiting for a straggler"
"""Stands for a label in `Diagnosis.explains`, since that wait may lie in any phase."""
MIN_SAMPLES, MOST_PLACES, LEAST_SHARE = 12, 5, 0.05

# A part is large at this share of the time after warm-up. Lightning's own work takes a few tenths of
# a millisecond, which is a large share of a toy's step, so it must also be long: per step, or in all.
LARGE_SHARE = 0.2
LARGE_MS_PER_STEP, LARGE_S = 1.0, 30.0

# Enough evidence: this many steady batches, or fewer steps that took long.
MIN_BATCHES, MIN_STEPS = 50, 5
MIN_LONG_STEPS, MIN_LONG_S = 10, 60.0


def steady_s(run: Summary) -> float:
    return run.rank_zero.step_ms * run.rank_zero.steady_steps / 1000


def has_enough_steps(run: Summary) -> bool:
    steps = run.rank_zero.steady_steps
    has_batches = max(steps, run.rank_zero.steady_batches) >= MIN_BATCHES and steps >= MIN_STEPS
    return has_batches or (steps >= MIN_LONG_STEPS and steady_s(run) >= MIN_LONG_S)


def is_timed(run: Summary) -> bool:
    return run.clock in ("device", "host")


def share(run: Summary, seconds: float) -> float:
    after_warmup_s = run.wall_s - run.budget_s.get(WARMUP, 0.0)
    return seconds / after_warmup_s if after_warmup_s > 0 else 0.0


def is_large(run: Summary, seconds: float, least_share: float = LARGE_SHARE) -> bool:
    long_enough = min(LARGE_S, LARGE_MS_PER_STEP * run.rank_zero.steady_steps / 1000)
    return (
        is_timed(run)
        and has_enough_steps(run)
        and share(run, seconds) >= least_share
        and seconds >= long_enough
    )


def by_label(hotspots: Iterable[Hotspot]) -> dict[str, float]:
    seconds = defaultdict[str, float](float)
    for hotspot in hotspots:
        seconds[hotspot.label] += hotspot.seconds
    return dict(seconds)


def doing(rank: Rank, *activities: str) -> list[Hotspot]:
    """After warm-up, and empty where too few samples show it."""
    found = [spot for spot in rank.hotspots if spot.label != WARMUP and spot.activity.startswith(activities)]
    return found if sum(spot.samples for spot in found) >= MIN_SAMPLES else []


def own_seconds(rank: Rank) -> dict[str, float]:
    """By label, less what was seen to be waiting for other ranks."""
    waiting = by_label(doing(rank, evidence.COLLECTIVE))
    return {label: s - waiting.get(label, 0.0) for label, s in rank.seconds.items() if label not in WAITING}


def left(run: Summary, explained: Seconds, *starts: str) -> dict[str, float]:
    """Rank zero's own seconds under these labels that no earlier finding explains."""
    own = own_seconds(run.rank_zero)
    return {k: max(0.0, s - explained.get(k, 0.0)) for k, s in own.items() if k.startswith(starts)}


def spread(seconds: float, over: Seconds) -> dict[str, float]:
    """Over labels, in proportion to their own seconds."""
    return {label: seconds * span / sum(over.values()) for label, span in over.items() if span > 0}


def loader_of(rank: Rank, spot: Hotspot) -> Loader | None:
    index = spot.activity.removeprefix(evidence.LOADER)
    return rank.loaders[int(index)] if index.isdecimal() and int(index) < len(rank.loaders) else None


def lines_under(rank: Rank, *starts: str) -> tuple[Place, ...]:
    spots = (spot for spot in rank.hotspots if spot.activity != evidence.COLLECTIVE)
    return places(
        rank, [spot for spot in spots if spot.label.startswith(starts) and spot.label not in WAITING]
    )


def places(rank: Rank, hotspots: Iterable[Hotspot], least_samples: int = MIN_SAMPLES) -> tuple[Place, ...]:
    """The largest lines. Time in waiting for a loader's workers goes to the lines that they ran."""
    spots = list(hotspots)
    total_s = sum(spot.seconds for spot in spots)
    if total_s <= 0 or sum(spot.samples for spot in spots) < least_samples:
        return ()
    seconds = defaultdict[tuple[str, int, int], float](float)
    functions: dict[tuple[str, int], str] = {}
    for spot in spots:
        for line, part, workers in _lines_of(rank, spot):
            seconds[line.file, line.line, workers] += part * spot.seconds
            # A comprehension has the same line as its function, and the worse name.
            functions[line.file, line.line] = max(line.function, functions.get((line.file, line.line), ""))
    return tuple(
        Place(file, line, functions[file, line], round(span / total_s, 3), rank.rank, workers)
        for (file, line, workers), span in sorted(seconds.items(), key=lambda item: -item[1])
        if file and span >= LEAST_SHARE * total_s
    )[:MOST_PLACES]


def _lines_of(rank: Rank, spot: Hotspot) -> list[tuple[Hotspot, float, int]]:
    """Each with its part of the spot's time, and the number of workers that run it."""
    loader = None if spot.file else loader_of(rank, spot)
    if not (loader and isinstance(workers := loader.settings.get("num_workers"), int)):
        return [(spot, 1.0, 0)]
    is_restart = spot.label.endswith(RESTART) and not loader.settings.get("persistent_workers")
    task = "start" if is_restart or spot.label == WARMUP else "fetch"
    theirs = [line for line in loader.hotspots if line.label == task and line.seconds > 0]
    if sum(line.samples for line in theirs) < MIN_SAMPLES:
        return []
    return [(line, line.seconds / sum(other.seconds for other in theirs), workers) for line in theirs]
