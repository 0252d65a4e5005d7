"""From sampled stacks to the lines that a finding shows."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from lightning_gpustats._account.claims import Message, Seconds
from lightning_gpustats._records import stacks
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.labels import RESTART, WARMUP
from lightning_gpustats._records.loading import Loader
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._records.stacks import Hotspot
from lightning_gpustats._topics import phrases
from lightning_gpustats._topics.accounting import MIN_SAMPLES, WAITING, total_s, total_samples
from lightning_gpustats._topics.rule import RuleContext

MOST_PLACES = 5
LEAST_SHARE = 0.05
LEAST_SHARE_IN_LIBRARY = 0.2
_LEAST_SAMPLES_OUTSIDE_TORCH = 3
MOST_OF_A_LINE = 0.6
_CLAIMED_BEFORE_STALLS = (stacks.METRIC, stacks.GC_COLLECT)
_PLAIN = ("", stacks.OUTSIDE_TORCH, stacks.UNCALLED_BY_MODEL)


class _Part(NamedTuple):
    line: Hotspot
    share: float
    """Of the time of the spot that it stands for."""
    workers: int


def loader_of(rank: Rank, spot: Hotspot) -> Loader | None:
    """Returns the one that the training thread was inside, or was waiting for."""
    index = spot.activity.removeprefix(stacks.LOADER)
    return rank.loaders[int(index)] if index.isdecimal() and int(index) < len(rank.loaders) else None


def without_stalls(run: Summary, labels: Collection[str]) -> Summary:
    """Returns the run without the stalls' lines under these labels, for the rules after their claim."""
    own = run.rank_zero
    left = [
        spot
        for spot in own.hotspots
        if not (spot.is_in_stall and spot.label in labels) or spot.activity.startswith(_CLAIMED_BEFORE_STALLS)
    ]
    return replace(run, ranks=(replace(own, hotspots=tuple(left)), *run.ranks[1:]))


def lines_under(rank: Rank, *starts: str) -> tuple[Place, ...]:
    """Returns the largest lines of the rank's own work, under the labels that begin with these."""
    spots = [
        spot
        for spot in rank.hotspots
        if spot.label.startswith(starts) and spot.label not in WAITING and spot.activity != stacks.COLLECTIVE
    ]
    return places(rank, spots)


def outside_torch(rank: Rank, *labels: str) -> list[Hotspot]:
    """Returns the lines under these labels that ran no operation of torch's. Empty where too few show."""
    spots = [spot for spot in rank.hotspots if spot.label in labels and spot.activity == stacks.OUTSIDE_TORCH]
    return spots if total_samples(spots) >= _LEAST_SAMPLES_OUTSIDE_TORCH else []


def unclaimed(rank: Rank, spots: Iterable[Hotspot], context: RuleContext) -> dict[str, float]:
    """Returns by label the time at these lines outside torch, less what earlier claims have taken of it."""
    seconds = defaultdict[str, float](float)
    for spot in spots:
        seconds[spot.label] += spot.seconds
    in_claims = rank.growth_hotspots if "slowdown" in context.found else ()
    for label in seconds:
        of_label = [spot for spot in rank.hotspots if spot.label == label]
        # Time with an activity of its own, such as a metric's, is known to be other time.
        apart_s = total_s(spot for spot in of_label if spot.activity not in _PLAIN)
        # The lines of stalls have left the hotspots.
        claimed_s = max(0.0, context.claimed_but_for(label, "stalls") - apart_s)
        # A claim with no lines of its own is taken to be like the rest of its label.
        claimed_spots = [spot for spot in in_claims if spot.label == label] or of_label
        overlap_s = claimed_s * _share_outside_torch(claimed_spots)
        seconds[label] = min(context.left.get(label, 0.0), seconds[label] - overlap_s)
    return {label: span for label, span in seconds.items() if span > 0}


def _share_outside_torch(spots: list[Hotspot]) -> float:
    plain_s = total_s(spot for spot in spots if spot.activity in _PLAIN)
    return (
        total_s(spot for spot in spots if spot.activity == stacks.OUTSIDE_TORCH) / plain_s if plain_s else 0.0
    )


def places(rank: Rank, hotspots: Iterable[Hotspot], least_samples: int = MIN_SAMPLES) -> tuple[Place, ...]:
    """Returns the largest lines. Time in waiting for a loader's workers goes to the lines that they ran."""
    spots = list(hotspots)
    all_s = total_s(spots)
    if all_s <= 0 or total_samples(spots) < least_samples:
        return ()
    seconds = defaultdict[tuple[str, int, int], float](float)
    functions = defaultdict[tuple[str, int], str](str)
    approximate = set()
    parts_at = defaultdict[tuple[str, int, int], dict[Hotspot, float]](dict)
    for spot in spots:
        for line, share, workers in _parts_of(rank, spot):
            seconds[line.file, line.line, workers] += share * spot.seconds
            parts = parts_at[line.file, line.line, workers]
            parts[line] = parts.get(line, 0.0) + share * spot.seconds
            if line.is_approximate:
                approximate.add((line.file, line.line))
            # A comprehension has the same line as its function, and a name in brackets, which sorts lower.
            functions[line.file, line.line] = max(line.function, functions[line.file, line.line])
    largest_first = sorted(seconds.items(), key=lambda entry: -entry[1])
    found = [
        Place(
            file,
            number,
            functions[file, number],
            round(span / all_s, 3),
            rank.rank,
            workers,
            (file, number) in approximate,
            _main_call(parts_at[file, number, workers]),
        )
        for (file, number, workers), span in largest_first
        if file
    ]
    return tuple([at for at in found if (at.share or 0.0) >= least_share_of(at)][:MOST_PLACES])


def _main_call(seconds_at_one_line: Mapping[Hotspot, float]) -> str:
    """Returns the known call that clearly takes most of a line's time. Empty for none."""
    least_s = MOST_OF_A_LINE * sum(seconds_at_one_line.values())
    for call in {spot.call for spot in seconds_at_one_line}:
        inside = {spot: span for spot, span in seconds_at_one_line.items() if spot.call == call}
        if sum(inside.values()) > least_s and total_samples(inside) >= MIN_SAMPLES:
            return call
    return ""


def least_share_of(at: Place) -> float:
    """Returns the share that a line needs to be shown.

    Few users would open a library's file for a small share.
    """
    return LEAST_SHARE_IN_LIBRARY if phrases.is_in_library(at) else LEAST_SHARE


def _parts_of(rank: Rank, spot: Hotspot) -> list[_Part]:
    loader = None if spot.file else loader_of(rank, spot)
    workers = loader.settings.get("num_workers") if loader else None
    if loader is None or not isinstance(workers, int):
        return [_Part(spot, 1.0, 0)]
    is_restart = spot.label.endswith(RESTART) and not loader.settings.get("persistent_workers")
    task = "start" if is_restart or spot.label == WARMUP else "fetch"
    theirs = [line for line in loader.hotspots if line.label == task and line.seconds > 0]
    if total_samples(theirs) < MIN_SAMPLES:
        return []
    return [_Part(line, line.seconds / total_s(theirs), workers) for line in theirs]


def about_gpu_sync(run: Summary, lost: Seconds) -> Message:
    """Sentences to add where a GPU sync, such as `.item()`, keeps this time from hiding behind compute.

    Each begins with a space. They are empty where no such sync was seen.
    """
    own = run.rank_zero
    slow_lines = {(place.file, place.line) for place in lines_under(own, *lost) if (place.share or 0) > 0.2}
    syncs = [
        spot
        for spot in own.waiting_hotspots
        if spot.samples > 4
        and (spot.file, spot.line) not in slow_lines
        and (spot.file or spot.label.endswith("ProgressBar"))
    ]
    worst = max(syncs, key=lambda spot: spot.seconds, default=None)
    if worst is None or worst.seconds < sum(lost.values()) / 5:
        return Message("", "")
    if worst.file:
        where = f"at {worst.file}:{worst.line}"
        advice = " Also keep .item() and .cpu() out of most steps there."
    else:
        where = "in the progress bar"
        advice = " Also log without prog_bar=True."
    return Message(
        f" The host waits for the GPU {where}, so this work cannot run while the GPU computes.", advice
    )
