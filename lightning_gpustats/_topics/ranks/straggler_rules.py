"""The finding that one rank holds the others up.

In a fit all ranks' steps take equally long, since they wait for each other. A slow rank shows as one that has
more work of its own, while the others spend that time where ranks meet.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from statistics import median

from lightning_gpustats._account.claims import Claim, Message, Seconds, spread
from lightning_gpustats._records import stacks
from lightning_gpustats._records.findings import NOTABLE_SHARE
from lightning_gpustats._records.labels import (
    BUDGET,
    CHECKPOINT,
    COMPUTE,
    VALIDATION,
    WARMUP,
    hook_of,
    line_of,
)
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._topics import accounting, blame
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import duration, millis

_NEVER_WAITING = ("data", "transfer")
"""Ranks never meet in these, so an excess there is the rank's own. Any other phase may hold a collective."""
IDLER_SHARE = 0.3
"""A card is the straggler's where it idles for this much more of the time than the others."""
MIN_COMMON_STEPS = 8
"""Whose waits are known of all ranks."""
USUALLY_LAST_SHARE = 0.75
"""Of those steps. A rank that is last in fewer takes turns with the others."""
_STANDARD_ERRORS = 3
"""An excess that rests on samples counts only beyond so many."""

Choice = Callable[[str], bool]
"""Picks labels."""


def timed_ranks(run: Summary) -> list[Rank]:
    """Returns those with enough steps to be compared. Empty where there are not two."""
    ranks = [rank for rank in run.ranks if rank.phases_ms and rank.steady_steps >= accounting.MIN_STEPS]
    return ranks if len(ranks) > 1 else []


def straggler(run: Summary, context: RuleContext) -> Claim | None:
    if not timed_ranks(run):
        return None
    # The surest labels come first. In the last try, one rank's wait may cancel another's work.
    tries: list[tuple[Choice, float]] = [
        (_is_never_waiting, NOTABLE_SHARE),
        (_without_collectives(run), NOTABLE_SHARE),
        (lambda label: True, accounting.LARGE_SHARE if hiding_places(run) else NOTABLE_SHARE),
    ]
    found = [_straggler_in(is_chosen, least_share, run, context) for is_chosen, least_share in tries]
    found += [_idlest_card(run, context), _waited_for_in_fsdp(run, context)]
    claims = list(filter(None, found))
    most_s = max((claim.lost_s or 0.0 for claim in claims), default=0.0)
    claim = next((claim for claim in claims if (claim.lost_s or 0.0) >= most_s / 2), None)
    # Rank zero's account may not show all that another rank loses.
    return claim and replace(claim, is_always_a_finding=accounting.is_large(run, claim.lost_s or 0.0))


def _is_never_waiting(label: str) -> bool:
    return line_of(label) in _NEVER_WAITING


def _without_collectives(run: Summary) -> Choice:
    with_collectives = {label for rank in run.ranks for label in rank.collectives}
    # A validation's collectives are not counted, and DDP sends its buffers as each forward begins.
    return lambda label: (
        bool(with_collectives)
        and label not in with_collectives
        and line_of(label) not in (VALIDATION, "forward")
    )


def _straggler_in(is_chosen: Choice, least_share: float, run: Summary, context: RuleContext) -> Claim | None:
    rank, excess = _slowest(run, is_chosen)
    phase = max(excess, key=excess.__getitem__, default="")
    claimed_s = sum(
        span
        for label, span in context.claimed.items()
        if line_of(label) == phase or label in accounting.WAITING
    )
    lost_s = sum(excess.values()) - claimed_s
    if run.stage != "fit":  # Nobody waits for it, so only a large one is a finding.
        least_share = accounting.LARGE_SHARE
    unproven_s = _for_want_of_a_core_s(run, rank, excess) + _by_chance_s(run, rank, is_chosen)
    if not accounting.is_large(run, lost_s - unproven_s, least_share):
        return None
    in_phase = accounting.seconds_in_line(rank, phase)
    labels = {label: span for label, span in in_phase.items() if span > 0 and is_chosen(label)}
    if rank.rank == 0:
        seconds: dict[str, float] = {}
        for line, span in spread(lost_s, excess).items():
            seconds |= spread(
                span, context.left_of(*filter(is_chosen, accounting.seconds_in_line(rank, line)))
            )
    else:
        seconds = _waits_for(run, rank, lost_s, context) if run.stage == "fit" else {}
    # Unless its GPU is known to have idled, the host's lines may be only where it waited for that.
    has_idled = lost_s / 2 <= _idle_s(run, rank) < math.inf
    may_be_the_gpus = run.clock == "device" and phase in COMPUTE and not has_idled
    return Claim(
        _words(run, rank, accounting.largest(labels), excess[phase]),
        seconds,
        rank=rank.rank,
        phase=phase,
        where=() if may_be_the_gpus else blame.lines_under(rank, *labels),
        lost_s=lost_s,
    )


def _waits_for(run: Summary, rank: Rank, lost_s: float, context: RuleContext) -> dict[str, float]:
    """Returns the time that rank zero waited for that rank.

    Where ranks meet inside a phase, all take equally long there, and the wait is a part of that.
    """
    seconds = accounting.waited_for(rank, lost_s, context.left) if rank.rank else {}
    sampled = accounting.seconds_in_collectives(run.rank_zero) if rank.rank else {}
    for waits in (sampled, context.left_of(*hiding_places(run))):
        unclaimed = {
            label: min(span, context.left.get(label, 0.0) - seconds.get(label, 0.0))
            for label, span in waits.items()
        }
        for label, span in spread(lost_s - sum(seconds.values()), unclaimed).items():
            seconds[label] = seconds.get(label, 0.0) + span
    return seconds


def _for_want_of_a_core_s(run: Summary, rank: Rank, excess: Seconds) -> float:
    """Returns how much of this excess may be the rank's wait for a core.

    On a GPU, only what left the card idle.
    """
    if run.clock != "device":
        return rank.starved_s
    # A host can have held its GPU up in a phase only for as long as it was in that phase.
    on_host_s = 0.0
    for line, span in excess.items():
        host_s = accounting.over_all_steps_s(run, rank.host_phases_ms.get(line, math.inf))
        on_host_s += max(0.0, min(span, host_s))
    return min(rank.starved_s, on_host_s, _idle_s(run, rank) - _idle_on_all_s(run))


def _by_chance_s(run: Summary, rank: Rank, is_chosen: Choice) -> float:
    """Returns how much excess the luck of the samples may give to a rank that has none.

    Only samples tell a wait in a collective from the work under the same label.
    """
    ranks = timed_ranks(run)
    sampled = {spot.label for each in ranks for spot in accounting.doing(each, stacks.COLLECTIVE)}
    labels = [label for label in sampled if is_chosen(label) and _is_compared(rank, label)]

    def error_s(of: Rank) -> float:
        return math.hypot(*(accounting.sampling_error_s(of, label, stacks.COLLECTIVE) for label in labels))

    of_peers_s = median(error_s(peer) for peer in ranks if peer is not rank)
    return _STANDARD_ERRORS * math.hypot(error_s(rank), of_peers_s)


def _idle_on_all_s(run: Summary) -> float:
    """Returns the idle time that all cards share.

    A card that waits in NCCL is busy. So idle time that all cards share made none of them wait.
    """
    least_s = min(_idle_s(run, rank) for rank in run.ranks)
    return least_s if run.settings.get("gpu_collectives") == "nccl" and least_s < math.inf else 0.0


def _idle_s(run: Summary, rank: Rank) -> float:
    """Returns how long its GPU had nothing to do in the steady steps. Infinite where that is not known."""
    gpu = run.gpu_of(rank)
    if gpu is None or not accounting.is_util_sure(run, gpu):
        return math.inf
    return accounting.steady_s(run) * (1 - (gpu.util_pct or 0.0) / 100)


def _slowest(run: Summary, is_chosen: Choice) -> tuple[Rank, dict[str, float]]:
    """Returns the rank with the most work under these labels, and its excess over the others in each line."""
    ranks = timed_ranks(run)
    works = [_work_s(run, rank, is_chosen) for rank in ranks]
    place = max(range(len(ranks)), key=lambda place: sum(works[place].values()))
    own = works[place]
    peers = works[:place] + works[place + 1 :]
    seen = [line for line in BUDGET if any(line in work for work in works)]
    excess = {line: own.get(line, 0.0) - median(work.get(line, 0.0) for work in peers) for line in seen}
    return ranks[place], excess


def _work_s(run: Summary, rank: Rank, is_chosen: Choice) -> dict[str, float]:
    """Returns a rank's work by line of the budget, for as many steps as rank zero made."""
    seconds = defaultdict[str, float](float)
    for label, span in accounting.own_seconds(rank).items():
        if is_chosen(label) and _is_compared(rank, label):
            seconds[line_of(label)] += span * run.rank_zero.steady_steps / rank.steady_steps
    return dict(seconds)


def _is_compared(rank: Rank, label: str) -> bool:
    """Tells whether the rank's time under a label counts as its work, beside that of the others."""
    line = line_of(label)
    # Without that figure, its own work in backward cannot be told from its wait.
    may_hold_a_wait = line == "backward" and rank.backward_wait_ms is None
    return not (line in (WARMUP, CHECKPOINT) or label in accounting.WAITING or may_hold_a_wait)


def _idlest_card(run: Summary, context: RuleContext) -> Claim | None:
    """Finds the rank with the idlest card.

    Where ranks meet inside a phase, all take equally long there. But a card that waits reads as busy.
    """
    in_use = accounting.cards_in_use(run)
    cards = [(gpu.util_pct or 0.0, rank) for gpu, rank in in_use if accounting.is_util_sure(run, gpu)]
    if len(cards) < 2 or not hiding_places(run):
        return None
    (lowest_pct, rank), *others = sorted(cards, key=lambda card: card[0])
    usual_pct = median(pct for pct, _ in others)
    lost_s = accounting.steady_s(run) * (usual_pct - lowest_pct) / 100
    if not accounting.is_large(run, lost_s - rank.starved_s - sum(context.claimed.values()), IDLER_SHARE):
        return None
    message = Message(
        f"The GPU of rank {rank.rank} (on host {rank.host}) ran a kernel {lowest_pct:.0f}% of the time, and "
        f"the others {usual_pct:.0f}%. "
        "A card reads as busy while it waits in a collective, so they wait for it.",
        f"Look at what keeps the host of rank {rank.rank} from feeding its GPU: its batches, code or cores.",
    )
    where = blame.lines_under(rank, *hiding_places(run))
    return Claim(message, _waits_for(run, rank, lost_s, context), rank=rank.rank, where=where, lost_s=lost_s)


def steps_with_fsdp_waits(run: Summary) -> set[str]:
    """Returns those in which all ranks' waits were timed. Empty where they are too few to judge by."""
    timed = [set(rank.fsdp_waits_ms) for rank in timed_ranks(run)]
    steps = set.intersection(*timed) if timed else set()
    return steps if len(steps) >= MIN_COMMON_STEPS else set()


def _waited_for_in_fsdp(run: Summary, context: RuleContext) -> Claim | None:
    ranks = timed_ranks(run)
    steps = steps_with_fsdp_waits(run)
    if not steps:
        return None
    last_in_each = [min(ranks, key=lambda rank: rank.fsdp_waits_ms[step]).rank for step in steps]
    ((number, times),) = Counter(last_in_each).most_common(1)
    (last,) = (rank for rank in ranks if rank.rank == number)
    longer_ms = median(
        median(rank.fsdp_waits_ms[step] for rank in ranks if rank is not last) - last.fsdp_waits_ms[step]
        for step in steps
    )
    lost_s = accounting.over_all_steps_s(run, longer_ms)
    surely_lost_s = lost_s - min(last.starved_s, _idle_s(run, last))
    if times < USUALLY_LAST_SHARE * len(steps) or not accounting.is_large(run, surely_lost_s):
        return None
    message = Message(
        f"Rank {number} (on host {last.host}) comes last to FSDP's collectives. The others wait for those "
        f"{millis(longer_ms)} longer than it does, in each {millis(last.step_ms)} step.",
        _look_at(last),
    )
    return Claim(message, _waits_for(run, last, lost_s, context), rank=number, lost_s=lost_s)


def _look_at(rank: Rank) -> str:
    return f"Look at what rank {rank.rank} does differently: its batches, its code, or its GPU's clocks."


def hiding_places(run: Summary) -> list[str]:
    """Returns the large labels in which the ranks meet in most steps, so that a slow one holds all up."""
    own = run.rank_zero
    labels = [label for label, count in own.collectives.items() if count >= accounting.EVERY_STEP]
    if run.clock != "device" and any(accounting.doing(rank, stacks.COLLECTIVE) for rank in run.ranks):
        # Outside backward, the stacks have shown the wait.
        labels = [label for label in labels if label == "backward"]
    return labels if accounting.is_large(run, sum(own.seconds.get(label, 0.0) for label in labels)) else []


def _words(run: Summary, rank: Rank, label: str, excess_s: float) -> Message:
    who = f"Rank {rank.rank} (on host {rank.host})"
    phase = line_of(label)
    hook = hook_of(label)
    effect = "and they wait for it" if run.stage == "fit" else "and ends after them"
    if phase == VALIDATION or hook:
        evidence = f"{who} spent {duration(excess_s)} more in {phase} than the others, {effect}."
    else:
        excess = millis(1000 * excess_s / max(run.rank_zero.steady_steps, 1))
        evidence = f"{who} spends {excess} more in {phase} than the others, "
        evidence += f"in each {millis(rank.step_ms)} step, {effect}."

    if hook:
        advice = (
            f"Spread {hook}'s work on rank {rank.rank} over the ranks, or move it off the training thread."
        )
    elif label.startswith(("data", "transfer", f"{VALIDATION}/data")):
        advice = (
            f"Find out why rank {rank.rank} loads more slowly: a slower disk, fewer free CPU cores, "
            "or costlier samples in its shard."
        )
    else:
        advice = _look_at(rank)
    return Message(evidence, advice)
