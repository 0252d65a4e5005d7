"""The finding that one rank holds the others up.

In a fit all ranks' steps take equally long, since they wait for each other. A slow rank shows as one that has
more work of its own, while the others spend that time where ranks meet.
"""

from collections import defaultdict
from statistics import median

from lightning_gpustats._records.labels import BUDGET, CHECKPOINT, VALIDATION, WARMUP, hook_of, line_of
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._topics import accounting, blame, rule
from lightning_gpustats._topics.rule import Diagnosis, Known, Words
from lightning_gpustats._util.units import duration, millis

_NEVER_WAITING = ("data", "transfer")
"""Ranks never meet in these, so an excess there is the rank's own. Any other phase may hold a collective."""


def timed_ranks(run: Summary) -> list[Rank]:
    """Those with enough steps to be compared. Empty where there are not two."""
    ranks = [rank for rank in run.ranks if rank.phases_ms and rank.steady_steps >= accounting.MIN_STEPS]
    return ranks if len(ranks) > 1 else []


@rule.costly("straggler", turn=50)
def straggler(run: Summary, known: Known) -> Diagnosis | None:
    if not timed_ranks(run):
        return None
    return _straggler_in(_NEVER_WAITING, run, known) or _straggler_in(BUDGET, run, known)


def _straggler_in(lines: tuple[str, ...], run: Summary, known: Known) -> Diagnosis | None:
    rank, excess = _slowest(run, lines)
    lost_s = sum(excess.values())
    phase = max(excess, key=excess.__getitem__, default="")
    explained_s = sum(span for label, span in known.explained.items() if line_of(label) == phase)
    if not accounting.is_large(run, lost_s - rank.starved_s - explained_s):
        return None
    labels = {label: span for label, span in accounting.seconds_in_line(rank, phase).items() if span > 0}
    explains = accounting.spread(excess[phase], labels) if rank.rank == 0 else {}
    explains[accounting.FOR_A_STRAGGLER] = lost_s
    return Diagnosis(
        _words(run, rank, accounting.largest(labels), excess[phase]),
        lost_s,
        rank=rank.rank,
        phase=phase,
        where=blame.lines_under(rank, phase),
        explains=explains,
    )


def _slowest(run: Summary, lines: tuple[str, ...]) -> tuple[Rank, dict[str, float]]:
    """The rank with the most work in these lines of the budget, and its excess over the others in each."""
    ranks = timed_ranks(run)
    works = [_work_s(run, rank, lines) for rank in ranks]
    place = max(range(len(ranks)), key=lambda place: sum(works[place].values()))
    own = works[place]
    peers = works[:place] + works[place + 1 :]
    seen = [line for line in lines if any(line in work for work in works)]
    excess = {line: own.get(line, 0.0) - median(work.get(line, 0.0) for work in peers) for line in seen}
    return ranks[place], excess


def _work_s(run: Summary, rank: Rank, lines: tuple[str, ...]) -> dict[str, float]:
    """By line of the budget, for as many steps as rank zero made."""
    left_out = {WARMUP, CHECKPOINT}
    if rank.backward_wait_ms is None:  # Its own work there cannot be told from its wait.
        left_out.add("backward")
    seconds = defaultdict[str, float](float)
    for label, span in accounting.own_seconds(rank).items():
        line = line_of(label)
        if line in lines and line not in left_out:
            seconds[line] += span * run.rank_zero.steady_steps / rank.steady_steps
    return dict(seconds)


def _words(run: Summary, rank: Rank, label: str, excess_s: float) -> Words:
    who = f"Rank {rank.rank} on {rank.host}"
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
        advice = f"Check the disk, free cores and shard of data of rank {rank.rank}."
    else:
        advice = (
            f"Look at what rank {rank.rank} does differently: its batches, its code, or its GPU's clocks."
        )
    return Words(evidence, advice)
