"""The finding that a few steps took far longer than the rest."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from lightning_gpustats._account.claims import Claim, Inconclusive, Message, Seconds, spread
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.hangs import GPU_STUCK, Hang
from lightning_gpustats._records.labels import OTHER, hook_of, phase_of
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._records.stacks import GC_COLLECT
from lightning_gpustats._topics import accounting, blame, phrases
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._topics.steps import stalled_rank
from lightning_gpustats._util.units import count, duration, millis

# Stalls are few: at most this many, or this share of the steps.
FEW_STALLS = 4
FEW_SHARE = 0.05
MOST_IN_A_CALLBACK = 2
"""A callback or logger that stalls more often has a finding of its own."""
LEAST_LOST_S = 0.5
"""Any run has one full garbage collection, which may be half of a very short run."""
PERIOD_TOLERANCE = 0.1
COLLECTING_SHARE = 0.8
ALIKE_SHARE = 0.8
_MOST_LISTED_STEPS = 4
# Answers of `stalled_rank.is_own`.
_OWN = True
_UNKNOWN = None


class _Stalls(NamedTuple):
    number: int
    lost_s: float
    phase: str | None
    steps: list[int]
    """The first ones."""
    times_s: Sequence[float] = ()
    hook: str = ""
    are_collections: bool = False
    rank: int | None = None
    """In a job of several, the one whose stalls they are."""
    is_rank_unknown: bool = False
    was_gpu_busy: bool = False


def stalls(run: Summary, context: RuleContext) -> Claim | Inconclusive | None:
    culprits = _culprits(run, context)
    culprit = culprits[0] if culprits else None
    rank = culprit or run.rank_zero
    seconds = _unexplained_stalls(run, rank, context, whose=_OWN if culprit else _UNKNOWN)
    lost_s = sum(seconds.values())
    number = sum(rank.stall_counts.get(label, 0) for label in seconds)
    is_few = 0 < number <= max(FEW_STALLS, FEW_SHARE * rank.steady_steps)
    hung_s = _hung_s(run, context)
    if not (is_few and lost_s >= hung_s / 2):
        return _past_hangs(run, hung_s, context) if hung_s else None
    if culprit is None and any(past.odd_rank is not None for past in run.past_hangs):
        return _past_hangs(run, hung_s, context)

    listed = [stall for stall in rank.stalls if stall.label in seconds]
    label = accounting.largest(seconds)
    found = _Stalls(
        number=number,
        lost_s=lost_s,
        phase=phase_of(label),
        steps=[stall.step for stall in listed],
        times_s=[stall.time_s for stall in listed],
        hook=hook_of(label),
        are_collections=_are_collections(rank, seconds, number),
        rank=culprit.rank if culprit and len(culprits) == 1 < run.rank_count else None,
        is_rank_unknown=culprit is None,
        was_gpu_busy=bool(stalled_rank.was_gpu_busy(rank, label)),
    )
    where = _places(run, rank, seconds, found)
    if rank.rank:  # Rank zero has spent that time in waiting for it.
        seconds = spread(lost_s, run.rank_zero.stalled_s) or accounting.waited_for(rank, lost_s, context.left)
    if lost_s < LEAST_LOST_S and not hung_s:
        return Inconclusive(
            f"a pause took {phrases.cost(run, lost_s)}, and the run is too short to judge it", seconds, where
        )
    return Claim(
        _words(run, found, has_line=bool(where)),
        seconds,
        rank=found.rank,
        phase=found.phase,
        step=min(found.steps, default=None),
        where=where,
        lost_s=lost_s,
        is_always_a_finding=bool(hung_s),
    )


def _culprits(run: Summary, context: RuleContext) -> list[Rank]:
    """Returns the ranks with the most stalls of their own.

    Several stall together where each opens a new shard.
    """
    ranks = run.ranks if run.stage == "fit" else run.ranks[:1]
    own_s = [sum(_unexplained_stalls(run, rank, context, whose=_OWN).values()) for rank in ranks]
    most_s = max(own_s, default=0.0)
    unknown_s = sum(_unexplained_stalls(run, run.rank_zero, context, whose=_UNKNOWN).values())
    if not most_s or most_s < unknown_s / 2:  # Those are then no mere wait for these.
        return []
    return [rank for rank, span in zip(ranks, own_s, strict=True) if span >= ALIKE_SHARE * most_s]


def _unexplained_stalls(
    run: Summary, rank: Rank, context: RuleContext, *, whose: bool | None
) -> dict[str, float]:
    """Returns by label the stalls that no other finding covers, and for which `is_own` gives `whose`.

    A hook's regular pauses are left out.
    """
    seconds = {}
    for label, span in rank.stalled_s.items():
        explained_s = context.claimed.get(label, 0.0)
        is_a_habit = hook_of(label) and rank.stall_counts.get(label, 0) > MOST_IN_A_CALLBACK
        if span > 1.5 * explained_s and not is_a_habit and stalled_rank.is_own(run, rank, label) is whose:
            seconds[label] = span - explained_s
    if not context.framework.marks_everything:  # There it is a validation or a save that was not announced.
        seconds.pop(OTHER, None)
    return seconds


def _places(run: Summary, rank: Rank, stalled: Seconds, found: _Stalls) -> tuple[Place, ...]:
    if found.is_rank_unknown or found.was_gpu_busy:  # The host's line may be only where it waited.
        return ()
    spots = [spot for spot in rank.stall_hotspots if spot.label in stalled]
    if found.are_collections:  # The line that happens to set off an automatic one is not to blame.
        spots = [spot for spot in spots if spot.activity == GC_COLLECT]
    in_hangs = [
        at
        for past in run.past_hangs[:1]
        if not _was_gpu_stuck(past)
        for at in past.places
        if at.rank == rank.rank
    ]
    return blame.places(rank, spots, least_samples=3) or tuple(in_hangs[:1])


def _was_gpu_stuck(hang: Hang) -> bool:
    return any(group.doing == GPU_STUCK for group in hang.groups)


def _hung_s(run: Summary, context: RuleContext) -> float:
    """Returns the time in hangs that have ended, unless they may be unannounced validations or saves."""
    hung_s = sum(past.still_s for past in run.past_hangs)
    may_be_unannounced = run.rank_zero.stalled_s.get(OTHER, 0.0) >= hung_s
    return 0.0 if may_be_unannounced and not context.framework.marks_everything else hung_s


def _are_collections(rank: Rank, stalled: Seconds, number: int) -> bool:
    """Tells whether full garbage collections match the stalls in number, in place and in length."""
    spots = [spot for spot in rank.collections if spot.label in stalled]
    is_as_long = accounting.total_s(spots) >= COLLECTING_SHARE * sum(stalled.values())
    return is_as_long and accounting.total_samples(spots) == number


def _past_hangs(run: Summary, lost_s: float, context: RuleContext) -> Claim:
    """Returns those that were outside a step, or on another rank."""
    longest = max(run.past_hangs, key=lambda past: past.still_s)
    phase = longest.groups[0].phase if longest.groups else None
    steps = [past.step for past in run.past_hangs if past.step is not None]
    labels = context.left_of(*accounting.seconds_in_line(run.rank_zero, phase))
    seconds = {accounting.largest(labels): lost_s} if labels else {}
    if longest.odd_rank:
        seconds = spread(lost_s, run.rank_zero.stalled_s) or seconds
    if sum(min(span, context.left.get(label, 0.0)) for label, span in seconds.items()) < lost_s / 2:
        seconds = {}  # It came in warm-up, or before the loop.
    # Only the first group may be at fault. Where the ranks stood at several places, it must stand out.
    is_first_at_fault = len(longest.groups) == 1 or longest.odd_rank is not None
    was_gpu_stuck = _was_gpu_stuck(longest)
    has_line = is_first_at_fault and not was_gpu_stuck
    where = tuple(group.place for group in longest.groups[:1] if group.place and has_line)
    found = _Stalls(
        len(run.past_hangs), lost_s, phase, steps, rank=longest.odd_rank, was_gpu_busy=was_gpu_stuck
    )
    return Claim(
        _words(run, found, has_line=bool(where), has_period=False),
        seconds,
        rank=longest.odd_rank,
        phase=phase,
        step=min(steps, default=None),
        where=where,
        lost_s=lost_s,
        is_always_a_finding=True,
    )


def _period(marks: Sequence[float]) -> float | None:
    """Returns the gap between them, where there are several and all are alike."""
    gaps = [later - earlier for earlier, later in pairwise(marks)]
    if len(gaps) < 2:
        return None
    usual = median(gaps)
    return usual if all(abs(gap - usual) <= PERIOD_TOLERANCE * usual for gap in gaps) else None


def _words(run: Summary, found: _Stalls, *, has_line: bool, has_period: bool = True) -> Message:
    evidence = f"{count(found.number, 'stall')} in {found.hook or found.phase or 'an unknown phase'}"
    if found.rank is not None:
        evidence += f" on rank {found.rank}"
    evidence += f" took {phrases.cost(run, found.lost_s)}"
    if found.steps:
        evidence += f", at step {', '.join(map(str, found.steps[:_MOST_LISTED_STEPS]))}"
        evidence += " ..." if found.number > _MOST_LISTED_STEPS else ""
    evidence += "."
    if has_period and (every_steps := _period(found.steps)):
        evidence += f" They come every {every_steps:.0f} steps."
    elif every_s := _period(found.times_s):
        evidence += f" They come every {duration(every_s)}."
    if usual_ms := run.rank_zero.step_median_ms:
        evidence += f" The usual step takes {millis(usual_ms)}."

    if found.is_rank_unknown:
        evidence += " The ranks wait for each other there, and nothing shows which of them stalled."
        advice = "Look at what happens in those steps on each rank."
    elif found.was_gpu_busy:
        evidence += " The GPU was busy with work that had been queued there."
        advice = "Look at what those steps launch that the others do not, such as for a far larger input."
    elif found.are_collections:
        evidence += " The time went in Python's full garbage collection."
        advice = "Call gc.freeze() after the first step, if this recurs in a longer run."
    elif found.phase == "data":
        advice = "Find what those batches wait for, such as a new shard or a cold disk, and fetch it ahead."
    elif has_line or found.hook:
        advice = "Make that work cheaper or rarer, or move it off the training thread."
    else:
        advice = "Look at what happens in those steps, and at what else runs on the machine then."
    return Message(evidence, advice)
