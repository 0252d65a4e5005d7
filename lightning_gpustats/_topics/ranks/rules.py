"""Findings about ranks that wait with no one rank to blame, and doubts about ranks that were not heard."""

from statistics import mean, median
from typing import NamedTuple

from lightning_gpustats._records.labels import hook_of
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import accounting, phrases, rule
from lightning_gpustats._topics.ranks.straggler_rules import (
    MIN_COMMON_STEPS,
    hiding_places,
    steps_with_fsdp_waits,
    timed_ranks,
)
from lightning_gpustats._topics.rule import Diagnosis, Known, Remark, Words
from lightning_gpustats._util.units import count, duration, millis

LEAST_WAIT_MS = 5.0
"""Meeting costs even two ranks on one host a few milliseconds."""
DOUBTFUL_WAIT_SHARE = 0.3
STALL_SHARE = 0.02
"""Below this share of a rank's time, stalls are the jitter of any loader."""


class _Waits(NamedTuple):
    """In a mean step."""

    of_last_ms: float
    """What even the last rank to arrive waits."""
    beyond_ms: float
    """What the others wait beyond that."""


def _waits(run: Summary) -> _Waits | None:
    """None where backward hides the wait, or too few steps are known of all ranks."""
    ranks = timed_ranks(run)
    if not ranks or run.stage != "fit" or any(rank.backward_wait_ms is None for rank in ranks):
        return None
    common_steps = set.intersection(*(set(rank.waits_ms) for rank in ranks))
    if len(common_steps) < MIN_COMMON_STEPS:
        return None
    all_ms = mean((rank.backward_wait_ms or 0.0) + rank.phases_ms.get("rank_wait", 0.0) for rank in ranks)
    shortest_waits_ms = [min(rank.waits_ms[step] for rank in ranks) for step in common_steps]
    of_last_ms = min(all_ms, median(shortest_waits_ms))
    return _Waits(of_last_ms, all_ms - of_last_ms)


def _starved_s(run: Summary) -> float:
    """Of the two ranks that waited longest for a core. On a crowded host, the others wait for those."""
    return sum(sorted(rank.starved_s for rank in run.ranks)[-2:])


def _cost_if_large(run: Summary, wait_ms: float, explained_s: float = 0.0) -> float | None:
    lost_s = accounting.over_all_steps_s(run, wait_ms)
    is_large = accounting.is_large(run, lost_s - explained_s - _starved_s(run))
    return lost_s if is_large and wait_ms >= LEAST_WAIT_MS else None


@rule.costly("communication_bound", turn=70)
def communication_bound(run: Summary, known: Known) -> Diagnosis | None:
    waits = _waits(run)
    # The reductions of self.log(sync_dist=True) have a finding of their own.
    explained_s = known.explained.get("rank_wait", 0.0)
    lost_s = _cost_if_large(run, waits.of_last_ms, explained_s) if waits else None
    if not (waits and lost_s):
        return None
    evidence = (
        f"Even the last rank to arrive waits {millis(waits.of_last_ms)} "
        f"of each {millis(run.rank_zero.step_ms)} step for the gradients: {phrases.cost(run, lost_s)}."
    )
    batches = run.settings.get("accumulate_grad_batches")
    cures = ["Accumulate gradients under no_sync()"]
    if type(batches) is int:
        cures = [f"Set accumulate_grad_batches={4 * batches} (now {batches})"]
    if not run.settings.get("ddp_comm_hook"):
        cures.append("compress the gradients with DDP's fp16_compress_hook")
    if run.settings.get("nodes") == 1:
        cures.append("or check the links between the cards (nvidia-smi topo -m)")
    else:
        cures.append("or check that NCCL uses the fast network between nodes")
    return Diagnosis(Words(evidence, f"{', '.join(cures)}."), lost_s, phase="backward")


@rule.costly("uneven_ranks", turn=80)
def uneven_ranks(run: Summary, known: Known) -> Diagnosis | None:
    ranks = timed_ranks(run)
    if not ranks or run.stage != "fit" or accounting.FOR_A_STRAGGLER in known.explained:
        return None
    if waits := _waits(run):
        wait_ms = waits.beyond_ms
    else:  # Only the wait between steps is seen.
        wait_ms = median(rank.phases_ms.get("rank_wait", 0.0) for rank in ranks)
    lost_s = _cost_if_large(run, wait_ms, sum(known.explained.values()))
    if not lost_s:
        return None
    evidence = (
        f"Ranks take turns being last, and on average each waits {millis(wait_ms)} of a "
        f"{millis(run.rank_zero.step_ms)} step for the others: {phrases.cost(run, lost_s)}."
    )
    if mean(rank.stall_s for rank in ranks) > lost_s / 3:
        evidence += " Their loaders stall in turn."
        advice = "Raise num_workers and prefetch_factor, to ride stalls out."
    else:
        advice = "Give the ranks equal work in each step: group batches by length, or pack them to one size."
    return Diagnosis(Words(evidence, advice), lost_s)


@rule.doubt(turn=50)
def ranks_were_not_heard(run: Summary, known: Known) -> Remark | None:
    if absent := set(run.missing_ranks) - {rank.rank for rank in run.ranks}:
        return Remark(f"{count(len(absent), 'rank')} sent no figures")
    if run.stage != "fit" and run.missing_ranks and run.status != "running":
        return Remark(f"{count(len(run.missing_ranks), 'rank')} had not finished when rank zero did")
    return None


@rule.doubt(turn=60)
def ranks_wait(run: Summary, known: Known) -> Remark | None:
    """A long wait that was no finding, as where the host is short of cores."""
    wait_ms = sum(_waits(run) or ())
    waited_s = accounting.over_all_steps_s(run, wait_ms)
    if wait_ms < LEAST_WAIT_MS or not accounting.is_large(run, waited_s, DOUBTFUL_WAIT_SHARE):
        return None
    text = f"ranks wait for each other for {millis(wait_ms)} of a step"
    if _starved_s(run) >= 0.1:
        text += f", and waited {duration(_starved_s(run))} for a free core"
    return Remark(text)


@rule.doubt(turn=70)
def loaders_stall(run: Summary, known: Known) -> Remark | None:
    """Every rank waits out every other's stall. Where backward hides that, only a bound on it is known."""
    ranks = timed_ranks(run)
    if run.stage != "fit" or not ranks or _waits(run):
        return None
    stalls_s = [rank.stall_s for rank in ranks]
    meeting_ms = sum(run.rank_zero.phases_ms.get(phase, 0.0) for phase in ("backward", "rank_wait"))
    at_most_s = min(sum(stalls_s), stalls_s[0] + accounting.over_all_steps_s(run, meeting_ms))
    if median(stalls_s) < STALL_SHARE * accounting.steady_s(run) or not accounting.is_large(run, at_most_s):
        return None
    return Remark(
        f"the loaders stall now and then, which may have cost the ranks up to {duration(at_most_s)}"
    )


@rule.doubt(turn=75)
def ranks_meet_inside_a_phase(run: Summary, known: Known) -> Remark | None:
    labels = hiding_places(run) if timed_ranks(run) else []
    if not labels:
        return None
    places = " and ".join(hook_of(label) or label for label in labels)
    return Remark(
        f"the ranks run collectives inside {places}, where a slow rank or a slow network cannot be told "
        "from the model's own work"
    )


@rule.gap(turn=20)
def wait_in_backward(run: Summary, known: Known) -> str | None:
    is_timed = run.rank_zero.backward_wait_ms is not None or steps_with_fsdp_waits(run)
    is_hidden = len(run.ranks) > 1 and run.stage == "fit" and not is_timed
    return "a rank slow in backward (all-reduce hides it)" if is_hidden else None
