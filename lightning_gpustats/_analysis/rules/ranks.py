"""Rules about several ranks.

In a fit all ranks' steps take equally long, since they wait for each other. A slow rank shows as one that has
more work of its own, while the others spend that time where ranks meet.
"""

from collections import defaultdict
from statistics import mean, median

from lightning_gpustats._analysis import account
from lightning_gpustats._analysis.account import Seconds
from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._records.phases import CHECKPOINT, WARMUP, line_of
from lightning_gpustats._records.summary import Rank, Summary

# Ranks never meet in these, so an excess there is the rank's own. Any other phase may hold a collective.
_NEVER_WAITING = ("data", "transfer")
# Meeting costs even two ranks on one host a few milliseconds.
LEAST_WAIT_MS, MIN_COMMON_STEPS = 5.0, 8
# Below this share of a rank's time, stalls are the jitter of any loader.
STALL_SHARE = 0.02


def _timed(run: Summary) -> list[Rank]:
    ranks = [rank for rank in run.ranks if rank.phases_ms and rank.steady_steps >= account.MIN_STEPS]
    return ranks if len(ranks) > 1 else []


def _work_s(run: Summary, rank: Rank) -> dict[str, float]:
    """By line of the budget, for as many steps as rank zero made."""
    seconds = defaultdict[str, float](float)
    for label, span in account.own_seconds(rank).items():
        seconds[line_of(label)] += span * run.rank_zero.steady_steps / rank.steady_steps
    hidden = ("backward",) if rank.backward_wait_ms is None else ()
    return {line: span for line, span in seconds.items() if line not in (WARMUP, CHECKPOINT, *hidden)}


def _slowest(run: Summary, ranks: list[Rank], lines: tuple[str, ...] | None) -> tuple[Rank, dict[str, float]]:
    """The rank with the most work in these lines, or in all, and its excess over the others by line."""
    works = [{k: s for k, s in _work_s(run, rank).items() if lines is None or k in lines} for rank in ranks]
    place = max(range(len(ranks)), key=lambda place: sum(works[place].values()))
    own, peers = works[place], works[:place] + works[place + 1 :]
    names = {line for work in works for line in work}
    return ranks[place], {k: own.get(k, 0.0) - median(work.get(k, 0.0) for work in peers) for k in names}


def straggler(run: Summary, explained: Seconds) -> Diagnosis | None:
    ranks = _timed(run)
    for lines in (_NEVER_WAITING, None) if ranks else ():
        rank, excess = _slowest(run, ranks, lines)
        lost_s = sum(excess.values())
        phase = max(excess, key=excess.__getitem__, default="")
        known_s = sum(span for label, span in explained.items() if line_of(label) == phase)
        if account.is_large(run, lost_s - rank.starved_s - known_s):
            labels = {label: s for label, s in rank.seconds.items() if line_of(label) == phase and s > 0}
            facts = {"rank": rank, "excess_s": excess[phase], "label": max(labels, key=labels.__getitem__)}
            explains = account.spread(excess[phase], labels) if rank.rank == 0 else {}
            explains[account.FOR_A_STRAGGLER] = lost_s
            where = account.lines_under(rank, phase)
            return Diagnosis("straggler", facts, lost_s, rank.rank, phase, where=where, explains=explains)
    return None


def _waits_ms(run: Summary) -> tuple[float, float] | None:
    """In a mean step: what even the last rank to arrive waits, and what the others wait beyond that."""
    ranks = _timed(run)
    if not ranks or run.stage != "fit" or any(rank.backward_wait_ms is None for rank in ranks):
        return None
    common = set.intersection(*(set(rank.waits_ms) for rank in ranks))
    if len(common) < MIN_COMMON_STEPS:
        return None
    all_ms = mean((rank.backward_wait_ms or 0.0) + rank.phases_ms.get("rank_wait", 0.0) for rank in ranks)
    least_ms = min(all_ms, median(min(rank.waits_ms[step] for rank in ranks) for step in common))
    return least_ms, all_ms - least_ms


def _costly_wait(run: Summary, wait_ms: float, known_s: float = 0.0) -> float | None:
    """Its seconds. On a host that is short of cores, ranks also wait for whichever of them has none."""
    lost_s = _over_run_s(run, wait_ms)
    is_large = account.is_large(run, lost_s - known_s - _starved_s(run))
    return lost_s if is_large and wait_ms >= LEAST_WAIT_MS else None


def _starved_s(run: Summary) -> float:
    return sum(sorted(rank.starved_s for rank in run.ranks)[-2:])


def communication_bound(run: Summary, explained: Seconds) -> Diagnosis | None:
    waits = _waits_ms(run)
    if not (waits and (lost_s := _costly_wait(run, waits[0]))):
        return None
    return Diagnosis("communication_bound", {"wait_ms": waits[0]}, lost_s, phase="backward")


def uneven_ranks(run: Summary, explained: Seconds) -> Diagnosis | None:
    waits, ranks = _waits_ms(run), _timed(run)
    if not ranks or run.stage != "fit" or account.FOR_A_STRAGGLER in explained:
        return None
    # Where backward hides the wait, only that between steps is seen.
    wait_ms = waits[1] if waits else median(rank.phases_ms.get("rank_wait", 0.0) for rank in ranks)
    if not (lost_s := _costly_wait(run, wait_ms, sum(explained.values()))):
        return None
    is_loading = mean(rank.stall_s for rank in ranks) > lost_s / 3
    return Diagnosis("uneven_ranks", {"wait_ms": wait_ms, "is_loading": is_loading}, lost_s)


def doubt(run: Summary) -> Diagnosis | None:
    if absent := set(run.missing_ranks) - {rank.rank for rank in run.ranks}:
        return Diagnosis("absent_ranks", {"ranks": len(absent)})
    if run.stage != "fit" and run.missing_ranks and run.status != "running":
        return Diagnosis("unfinished_ranks", {"ranks": len(run.missing_ranks)})
    if run.stage != "fit" or not (ranks := _timed(run)):
        return None
    if waits := _waits_ms(run):
        is_waiting = sum(waits) >= LEAST_WAIT_MS and account.is_large(run, _over_run_s(run, sum(waits)), 0.3)
        return (
            Diagnosis("ranks_wait", {"wait_ms": sum(waits), "starved_s": _starved_s(run)})
            if is_waiting
            else None
        )
    # Every rank waits out every other's stall, in backward. Whether the stalls coincide is not known.
    stalls_s = [rank.stall_s for rank in ranks]
    waiting_s = _over_run_s(run, sum(run.rank_zero.phases_ms.get(p, 0.0) for p in ("backward", "rank_wait")))
    at_most_s = min(sum(stalls_s), stalls_s[0] + waiting_s)
    if median(stalls_s) < STALL_SHARE * account.steady_s(run) or not account.is_large(run, at_most_s):
        return None
    return Diagnosis("loaders_stall", {"at_most_s": at_most_s})


def _over_run_s(run: Summary, ms_per_step: float) -> float:
    return ms_per_step * run.rank_zero.steady_steps / 1000
