"""Findings about ranks that wait with no one rank to blame, and about ranks that were not heard."""

from statistics import mean, median
from typing import NamedTuple

from lightning_gpustats._account.claims import Claim, Inconclusive, Message, Seconds, spread
from lightning_gpustats._records import stacks
from lightning_gpustats._records.cures import Advice, Change, Cure
from lightning_gpustats._records.labels import COMPUTE, hook_of
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._records.stacks import Hotspot
from lightning_gpustats._topics import accounting, blame, phrases
from lightning_gpustats._topics.ranks.straggler_rules import (
    MIN_COMMON_STEPS,
    USUALLY_LAST_SHARE,
    hiding_places,
    steps_with_fsdp_waits,
    timed_ranks,
)
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import count, duration, millis

STALL_SHARE = 0.02
"""Below this share of a rank's time, stalls are the jitter of any loader."""
_AT_ANY_LINE = ("cpu_contention", "gil_contention", "garbage_collection", "stalls")
"""What these have claimed of a phase need not be the time of its metrics or hooks."""


class _Waits(NamedTuple):
    """The ranks' waits in a mean step."""

    of_last_ms: float
    """What even the last rank to arrive waits."""
    beyond_ms: float
    """What the others wait beyond that."""


def _waits(run: Summary) -> _Waits | None:
    """Returns the ranks' waits.

    None where backward hides the wait, or too few steps are known of all ranks.
    """
    ranks = timed_ranks(run)
    if not ranks or run.stage != "fit" or any(rank.backward_wait_ms is None for rank in ranks):
        return None
    common_steps = set.intersection(*(set(rank.waits_ms) for rank in ranks))
    if len(common_steps) < MIN_COMMON_STEPS:
        return None
    all_ms = mean(map(_waiting_ms, ranks))
    shortest_waits_ms = [min(rank.waits_ms[step] for rank in ranks) for step in common_steps]
    of_last_ms = min(all_ms, median(shortest_waits_ms))
    return _Waits(of_last_ms, all_ms - of_last_ms)


def _starved_s(run: Summary) -> float:
    """Sums the wait of the two ranks that waited longest for a core.

    On a crowded host, the others wait for those.
    """
    return sum(sorted(rank.starved_s for rank in run.ranks)[-2:]) + _transport_starved_s(run)


def _transport_starved_s(run: Summary) -> float:
    """Returns how long gloo's threads waited for a core.

    It can explain no more than what even the last rank waits.
    """
    starved_s = sum(sorted(rank.transport_starved_s for rank in run.ranks)[-2:])
    waits = _waits(run)
    return min(starved_s, accounting.over_all_steps_s(run, waits.of_last_ms)) if waits else starved_s


def waits_on_a_crowded_host(run: Summary, context: RuleContext) -> Inconclusive | None:
    waiting = context.left_of(*accounting.WAITING)
    wait_ms = 1000 * sum(waiting.values()) / max(1, run.rank_zero.steady_steps)
    text = (
        f"ranks wait for each other for {millis(wait_ms)} of a step, "
        f"and waited {duration(_starved_s(run))} for a free core"
    )
    return Inconclusive(text, spread(_starved_s(run), waiting))


def communication_bound(run: Summary, context: RuleContext) -> Claim | None:
    own = run.rank_zero
    waits = _waits(run)
    # The last rank waits in the reductions of logged values too, and those hold no gradients.
    in_reductions_s = context.found.get("metrics_heavy", {}).get("rank_wait", 0.0)
    of_last_s = accounting.over_all_steps_s(run, waits.of_last_ms) - in_reductions_s if waits else 0.0
    waiting = spread(of_last_s - _transport_starved_s(run), context.left_of(*accounting.WAITING))
    on_every_rank_s = accounting.on_every_rank_s(run, _in_communication_hook)
    in_hook = spread(on_every_rank_s, _own_time_in_hook(run, context))
    waiting_s = sum(waiting.values())
    in_hook_s = sum(in_hook.values())
    sentences = []
    if waits and waiting_s > 0:
        sentences.append(
            f"Even the last rank to arrive waits {phrases.of_each_step(run, of_last_s)} "
            f"for the gradients: {phrases.cost(run, waiting_s)}."
        )
    if in_hook_s > 0:
        sentences.append(f"DDP's communication hook took {phrases.cost(run, in_hook_s)}.")
    if not sentences:
        return None
    is_mostly_hook = in_hook_s > waiting_s
    if is_mostly_hook:
        sentences.reverse()
    where = blame.places(own, _in_communication_hook(own)) if is_mostly_hook else ()
    message = Message(" ".join(sentences), _cure_for_communication(run, is_mostly_hook=is_mostly_hook))
    return Claim(message, {**waiting, **in_hook}, phase="backward", where=where)


def _in_communication_hook(rank: Rank) -> list[Hotspot]:
    return accounting.doing(rank, stacks.COMMUNICATION_HOOK)


def _own_time_in_hook(run: Summary, context: RuleContext) -> Seconds:
    spots = _in_communication_hook(run.rank_zero)
    in_backward = [spot for spot in spots if spot.label == "backward"]
    return accounting.not_hidden_by_gpu(run, run.rank_zero, in_backward, context.left)


def rest_of_communication_hook(run: Summary, context: RuleContext) -> Inconclusive | None:
    spots = _in_communication_hook(run.rank_zero)
    in_backward = [spot for spot in spots if spot.label == "backward"]
    return _set_rest_aside(run, context, in_backward, "DDP's communication hook")


def rest_of_metrics(run: Summary, context: RuleContext) -> Inconclusive | None:
    if run.rank_count == 1:
        return None
    spots = accounting.doing(run.rank_zero, *stacks.IN_METRICS)
    are_reductions = all(spot.activity == stacks.SYNC_DIST for spot in spots)
    activity = "self.log(sync_dist=True)" if are_reductions else "metrics and their reductions"
    return _set_rest_aside(run, context, spots, activity)


def _set_rest_aside(
    run: Summary, context: RuleContext, spots: list[Hotspot], activity: str
) -> Inconclusive | None:
    """Sets aside rank zero's time at these lines that no finding has taken.

    It may be a wait for another rank, so it is neither the model's work nor a callback's.
    """
    own = run.rank_zero
    labels = {spot.label for spot in spots}
    claimed_s = sum(context.claimed_but_for(label, *_AT_ANY_LINE) for label in labels)
    rest_s = accounting.total_s(spots) - claimed_s
    if rest_s <= 0:
        return None
    text = f"{duration(rest_s)} of rank 0's time in {activity} may have been a wait for another rank"
    if accounting.unheard_count(run):
        text = _about_unheard_ranks(run)
    seconds = spread(rest_s, accounting.not_hidden_by_gpu(run, own, spots, context.left))
    return Inconclusive(text, seconds, blame.places(own, spots))


def _cure_for_communication(run: Summary, *, is_mostly_hook: bool) -> Cure:
    batches = run.settings.get("accumulate_grad_batches")
    cure = Cure("Accumulate gradients over more batches, under no_sync()")
    if type(batches) is int:
        cure = Cure(
            "Set ",
            Change("accumulate_grad_batches", 4 * batches, now=batches),
            ", if a larger step suits training",
        )
    if is_mostly_hook:
        return cure + ". Or make the hook cheaper, and have it return its future without waiting."
    if not run.settings.get("ddp_comm_hook"):
        cure += ", or compress the gradients with fp16_compress_hook as DDP's only hook, and check the loss"
    if run.settings.get("nodes") != 1:
        cure += ". Check that the ranks use the fast network between nodes"
    elif run.clock == "device":
        cure += ". Check the links between the cards (nvidia-smi topo -m)"
    return cure + "."


def uneven_ranks(run: Summary, context: RuleContext) -> Claim | None:
    ranks = timed_ranks(run)
    if not ranks or run.stage != "fit":
        return None
    if waits := _waits(run):
        wait_ms = waits.beyond_ms
    else:  # Only the wait between steps is seen.
        wait_ms = median(rank.phases_ms.get("rank_wait", 0.0) for rank in ranks)
    if not _take_turns(ranks, waits.of_last_ms if waits else 0.0):
        return None
    # The mean rank's wait for what earlier rules have found is no wait for ranks that take turns.
    found_s = sum(context.claimed.get(label, 0.0) for label in accounting.WAITING)
    found_s -= accounting.over_all_steps_s(run, waits.of_last_ms if waits else 0.0)
    lost_s = accounting.over_all_steps_s(run, wait_ms) - max(0.0, found_s)
    seconds = spread(lost_s, context.left_of(*accounting.WAITING))
    lost_s = sum(seconds.values())
    if lost_s <= 0:
        return None
    advice: Advice
    evidence = (
        f"Ranks take turns being last, and on average each waits {millis(wait_ms)} of a "
        f"{millis(run.rank_zero.step_ms)} step for the others: {phrases.cost(run, lost_s)}."
    )
    if mean(rank.stall_s for rank in ranks) > lost_s / 3:
        evidence += " Their loaders stall in turn."
        advice = "Find what those batches wait for, and fetch it ahead."
        if run.settings.get("num_workers"):
            advice = Cure("Raise ", Change("prefetch_factor"), ", to ride stalls out.")
    else:
        advice = "Give the ranks equal work in each step: group batches by length, or pack them to one size."
    return Claim(Message(evidence, advice), seconds)


def _take_turns(ranks: list[Rank], of_last_ms: float) -> bool:
    """Tells whether the ranks come last in turn.

    False where one rank hardly ever waits for the others, and so comes last in most steps.
    """
    beyond_ms = [_waiting_ms(rank) - of_last_ms for rank in ranks]
    return min(beyond_ms) >= (1 - USUALLY_LAST_SHARE) * mean(beyond_ms)


def _waiting_ms(rank: Rank) -> float:
    return (rank.backward_wait_ms or 0.0) + rank.phases_ms.get("rank_wait", 0.0)


def waits_inside_other_phases(run: Summary, context: RuleContext) -> Inconclusive | None:
    """Sets aside the waits inside other phases.

    A callback or a validation must not be charged for the time in which it waited for another rank.
    """
    seconds = {
        label: run.rank_zero.seconds[label] - _surely_own_s(run, label, own_s)
        for label, own_s in accounting.own_seconds(run.rank_zero).items()
    }
    if "straggler" in context.found:  # It has taken its part of these waits.
        seconds = {label: span - context.claimed.get(label, 0.0) for label, span in seconds.items()}
    for label in COMPUTE:
        # Work that the others wait for is no proof of health, even where it is too little for a straggler.
        waited_for_s = _waited_for_by_others_s(run, label) - context.claimed.get(label, 0.0)
        seconds[label] = max(seconds.get(label, 0.0), waited_for_s)
    waits = {label: span for label, span in seconds.items() if span > 0 and context.left.get(label)}
    if not waits:
        return None
    label = accounting.largest(waits)
    where = blame.places(run.rank_zero, accounting.doing(run.rank_zero, stacks.COLLECTIVE))
    return Inconclusive(_about_meeting_in([label]), waits, where, needs_trace=True)


def _waited_for_by_others_s(run: Summary, label: str) -> float:
    """Returns how much of rank zero's work under a label the others were seen to wait for.

    They also wait there for whatever has made it late before, which has a label of its own.
    """
    others = [rank for rank in timed_ranks(run) if rank.rank]
    if not others:
        return 0.0
    waiting_s = median(accounting.seconds_in_collectives(rank)[label] for rank in others)
    working_s = median(accounting.own_seconds(rank).get(label, 0.0) for rank in others)
    return min(waiting_s, accounting.own_seconds(run.rank_zero).get(label, 0.0) - working_s)


def _surely_own_s(run: Summary, label: str, span: float) -> float:
    """Returns the part of a label's time that was no wait for another rank.

    On a GPU a collective returns at once, and the wait for it shows on no stack.
    """
    collectives = run.rank_zero.collectives.get(label)
    if run.clock != "device" or not collectives or label in COMPUTE:
        return span
    if collectives >= accounting.EVERY_STEP:  # The ranks may take turns at waiting there.
        return 0.0
    return min([span, *(rank.seconds.get(label, 0.0) for rank in accounting.heard_ranks(run))])


def waits_for_unheard_ranks(run: Summary, context: RuleContext) -> Inconclusive | None:
    """Sets the remaining waits aside where a rank sent no figures, since they may have been for it."""
    if not accounting.unheard_count(run):
        return None
    return Inconclusive(_about_unheard_ranks(run), context.left_of(*accounting.WAITING))


def _about_unheard_ranks(run: Summary) -> str:
    return f"{count(accounting.unheard_count(run), 'rank')} sent no figures"


def ranks_were_not_heard(run: Summary, context: RuleContext) -> Inconclusive | None:
    if accounting.unheard_count(run):
        return Inconclusive(_about_unheard_ranks(run))
    if run.stage != "fit" and run.missing_ranks and run.status != "running":
        return Inconclusive(f"{count(len(run.missing_ranks), 'rank')} had not finished when rank zero did")
    return None


def loaders_stall(run: Summary, context: RuleContext) -> Inconclusive | None:
    """Bounds the time that other ranks' stalls have cost.

    Every rank waits out every other's stall. Where backward hides that, only a bound on it is known.
    """
    ranks = timed_ranks(run)
    if run.stage != "fit" or not ranks or _waits(run):
        return None
    stalls_s = [rank.stall_s for rank in ranks]
    meeting_ms = sum(run.rank_zero.phases_ms.get(phase, 0.0) for phase in ("backward", "rank_wait"))
    at_most_s = min(sum(stalls_s), stalls_s[0] + accounting.over_all_steps_s(run, meeting_ms))
    if median(stalls_s) < STALL_SHARE * accounting.steady_s(run) or not accounting.is_large(run, at_most_s):
        return None
    return Inconclusive(
        f"the loaders stall now and then, which may have cost the ranks up to {duration(at_most_s)}"
    )


def ranks_meet_inside_a_phase(run: Summary, context: RuleContext) -> Inconclusive | None:
    labels = hiding_places(run) if timed_ranks(run) else []
    return Inconclusive(_about_meeting_in(labels), needs_trace=True) if labels else None


def _about_meeting_in(labels: list[str]) -> str:
    places = " and ".join(hook_of(label) or label for label in labels)
    return (
        f"the ranks run collectives inside {places}, where a slow rank or a slow network cannot be told "
        "from the model's own work"
    )


def wait_in_backward(run: Summary, context: RuleContext) -> str | None:
    is_timed = run.rank_zero.backward_wait_ms is not None or steps_with_fsdp_waits(run)
    is_hidden = len(run.ranks) > 1 and run.stage == "fit" and not is_timed
    return "a rank slow in backward (all-reduce hides it)" if is_hidden else None
