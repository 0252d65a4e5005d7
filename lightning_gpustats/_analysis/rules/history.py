"""Rules about the run over time: it stopped, it stalled, or it became slower."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import mean, median, quantiles

from lightning_gpustats._analysis import account, hangs
from lightning_gpustats._analysis.account import Seconds
from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._records.evidence import GC_COLLECT
from lightning_gpustats._records.phases import OTHER, PHASES, line_of
from lightning_gpustats._records.summary import Hang, Place, Rank, Summary, TimelinePoint

# Stalls are a few steps. A callback or logger that stalls again and again has a finding of its own.
FEW_STALLS, FEW_SHARE, MOST_IN_A_CALLBACK = 4, 0.05, 2
PERIOD_TOLERANCE, COLLECTING_SHARE = 0.1, 0.8

SLOWER_FACTOR, SLOWER_MS, SLOWDOWN_SHARE = 1.25, 2.0, 0.1
# Shared machines have such spells. Until one costs this much, it must be steeper, with a core to run on.
SPELL_S, SPELL_FACTOR = 30.0, 1.6
LASTING_SHARE, LASTING_S, MIN_POINTS = 0.25, 300.0, 24
# While the run goes on, a noisy spell that has just begun looks like a slowdown.
LEAST_LOST_S, LEAST_LOST_RUNNING_S = 0.5, 2.0
_CHANGES = {"sm_clock_mhz": -0.1, "gpu_processes": 0.2, "mem_used_mib": 0.1, "host_mib": 0.2}


def _places(hang: Hang) -> tuple[Place, ...]:
    return tuple(group.place for group in hang.groups if group.place)[: account.MOST_PLACES]


def hang(run: Summary) -> Diagnosis | None:
    if not (run.hang and run.hang.groups):
        return None
    first, *others = run.hang.groups
    is_explicit = first.doing in (hangs.SYNC_DIST, hangs.COLLECTIVE)
    facts = {"hang": run.hang, "was_skipped": is_explicit and bool(others)}
    return Diagnosis(
        "hang", facts, run.hang.still_s, run.hang.odd_rank, first.phase, run.hang.step, _places(run.hang)
    )


def stalls(run: Summary, explained: Seconds) -> Diagnosis | None:
    own = run.rank_zero
    seconds = {
        label: span - explained.get(label, 0.0)
        for label, span in own.stalled_s.items()
        if label not in account.WAITING and span > 1.5 * explained.get(label, 0.0)
        if not label.startswith(f"{OTHER}/") or own.stall_counts.get(label, 0) <= MOST_IN_A_CALLBACK
    }
    if len(run.ranks) > 1 and own.backward_wait_ms is None:  # There it may be another rank's stall.
        seconds.pop("backward", None)
    if run.front_end != "trainer":  # There it is a validation or a save that the loop did not announce.
        seconds.pop(OTHER, None)
    count, lost_s = sum(own.stall_counts.get(label, 0) for label in seconds), sum(seconds.values())
    is_few = 0 < count <= max(FEW_STALLS, FEW_SHARE * own.steady_steps)
    hung_s = sum(past.still_s for past in run.past_hangs)
    if run.front_end != "trainer" and own.stalled_s.get(OTHER, 0.0) >= hung_s:
        hung_s = 0.0
    if not (is_few and lost_s >= hung_s / 2 and (hung_s or account.is_large(run, lost_s))):
        return _past_hangs(run, hung_s) if hung_s else None
    listed = [stall for stall in own.stalls if stall.label in seconds]
    steps, label = [stall.step for stall in listed], max(seconds, key=seconds.__getitem__)
    facts = {
        "count": count,
        "steps": steps,
        "every_steps": _period(steps),
        "every_s": _period([stall.time_s for stall in listed]),
        "hook": label.partition(f"{OTHER}/")[2],
        "is_collecting": _are_collections(own, seconds, count),
    }
    spots = [spot for spot in own.stall_hotspots if spot.label in seconds]
    if facts["is_collecting"]:  # The line that happens to set off an automatic one is not to blame.
        spots = [spot for spot in spots if spot.activity == GC_COLLECT]
    where = account.places(own, spots, least_samples=3)
    where = where or (_places(run.past_hangs[0])[:1] if run.past_hangs else ())
    # Any run has one full garbage collection, which may be half of a very short one.
    first, is_shown = min(steps, default=None), bool(hung_s) or lost_s >= LEAST_LOST_S
    return Diagnosis("stalls", facts, lost_s, None, line_of(label), first, where, seconds, is_shown)


def _are_collections(rank: Rank, stalled: Seconds, count: int) -> bool:
    """Too few for `garbage_collection`, but they match the stalls in number, in place and in length."""
    spots = [spot for spot in rank.collections if spot.label in stalled]
    is_as_long = sum(spot.seconds for spot in spots) >= COLLECTING_SHARE * sum(stalled.values())
    return is_as_long and sum(spot.samples for spot in spots) == count


def _past_hangs(run: Summary, lost_s: float) -> Diagnosis:
    """Those that were outside a step, or on another rank."""
    longest = max(run.past_hangs, key=lambda past: past.still_s)
    phase = longest.groups[0].phase if longest.groups else None
    steps = [past.step for past in run.past_hangs if past.step is not None]
    facts = {"count": len(run.past_hangs), "steps": steps}
    # The watch's clock starts a little after the stall does.
    labels = {label: s for label, s in run.rank_zero.seconds.items() if line_of(label) == phase}
    explains = {max(labels, key=labels.__getitem__): lost_s + len(steps)} if labels else {}
    where = _places(longest)[:1]
    return Diagnosis(
        "stalls", facts, lost_s, longest.odd_rank, phase, min(steps, default=None), where, explains
    )


def _period(marks: Sequence[float]) -> float | None:
    gaps = [later - earlier for earlier, later in pairwise(marks)]
    is_regular = len(gaps) > 1 and all(
        abs(gap - median(gaps)) <= PERIOD_TOLERANCE * median(gaps) for gap in gaps
    )
    return median(gaps) if is_regular else None


def slowdown(run: Summary, explained: Seconds) -> Diagnosis | None:
    points = [point for point in run.timeline if point.steps and point.phases_ms]
    if len(points) < MIN_POINTS:
        return None
    times, edge = [sum(point.phases_ms.values()) for point in points], max(5, len(points) // 7)
    early, late = points[:edge], points[-edge:]
    before_ms, after_ms = median(times[:edge]), median(times[-edge:])
    is_clear = quantiles(times[-edge:])[0] > quantiles(times[:edge])[2]
    if not is_clear or after_ms < max(SLOWER_FACTOR * before_ms, before_ms + SLOWER_MS):
        return None
    growths = (after / before for before, after in zip(_sizes(early), _sizes(late), strict=False) if before)
    if any(growth**2 >= 0.8 * after_ms / before_ms for growth in growths):  # The batches grew.
        return None
    reach = edge // 3 + 1
    smooth = [median(times[max(0, n - reach) : n + reach + 1]) for n in range(len(times))]
    start = 1 + max(
        n for n, ms in enumerate(smooth) if n == 0 or ms < before_ms + 0.15 * (after_ms - before_ms)
    )
    slow = points[start:]
    # It may also have been this slow before, as where each epoch goes from short batches to long ones.
    if not slow or median(sorted(smooth[:start])[-edge // 2 :]) > (before_ms + after_ms) / 2:
        return None
    lost_s = sum((ms - before_ms) * point.steps for ms, point in zip(times[start:], slow, strict=True)) / 1000
    is_lasting = len(slow) >= LASTING_SHARE * len(points) or slow[-1].time_s - slow[0].time_s >= LASTING_S
    least_s = LEAST_LOST_RUNNING_S if run.status == "running" else LEAST_LOST_S
    growth = {p: median(_ms(late, p)) - median(_ms(early, p)) for p in PHASES}
    phase = max(growth, key=growth.__getitem__)
    labels = {label: s for label, s in run.rank_zero.seconds.items() if line_of(label) == phase}
    # The timeline is without stalls already.
    lost_s -= sum(max(0.0, explained.get(k, 0.0) - run.rank_zero.stalled_s.get(k, 0.0)) for k in labels)
    starved_ms = mean(p.starved_ms for p in late) - mean(p.starved_ms for p in early)
    is_starved = starved_ms > (after_ms - before_ms) / 3
    if lost_s < SPELL_S and (is_starved or after_ms < SPELL_FACTOR * before_ms):
        return None
    if not (is_lasting and lost_s >= least_s and account.is_large(run, lost_s, SLOWDOWN_SHARE)):
        return None
    changes = {name: both for name in _CHANGES if (both := _change(early, late, name))}
    facts = {
        "before_ms": before_ms,
        "after_ms": after_ms,
        "is_gradual": median(times[start:][:edge]) < (before_ms + after_ms) / 2,
        "starved_ms": starved_ms if is_starved else None,
        "growth_ms": growth[phase],
        "changes": {n: (a, b) for n, (a, b) in changes.items() if (b / a - 1) / _CHANGES[n] >= 1},
    }
    spots = (spot for spot in run.rank_zero.growth_hotspots if line_of(spot.label) == phase)
    explains = account.spread(lost_s, labels)
    where = account.places(run.rank_zero, spots, least_samples=6)
    return Diagnosis("slowdown", facts, lost_s, None, phase, points[start - 1].step + 1, where, explains)


def _ms(points: Sequence[TimelinePoint], phase: str) -> list[float]:
    return [point.phases_ms.get(phase, 0.0) for point in points]


def _sizes(points: Sequence[TimelinePoint]) -> list[float]:
    """The mean of each tensor of a batch."""
    rows = [(point.batch_elements, *point.other_elements) for point in points if point.batch_elements]
    return [mean(sizes) for sizes in zip(*rows, strict=False)]


def _change(
    early: Sequence[TimelinePoint], late: Sequence[TimelinePoint], name: str
) -> tuple[float, float] | None:
    before, after = (
        [value for point in points if (value := getattr(point, name))] for points in (early, late)
    )
    return (mean(before), mean(after)) if before and after else None
