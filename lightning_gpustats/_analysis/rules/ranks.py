"""Rules about several ranks.

All ranks' steps take equally long, since they wait for each other. A slow rank shows as one that spends
longer in some phase while the others spend that time in a phase where ranks meet.
"""

from statistics import median

from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.rules import pace
from lightning_gpustats._records.summary import PHASES, Rank, Summary

# Ranks never meet in these, so an excess there is the rank's own.
_NEVER_WAITING = ("data", "transfer")
# These may hold a collective (buffers, FSDP, sync_dist), so an excess there may be a wait for someone else.
_MAYBE_WAITING = ("forward", "optimizer", "other")
_WAITING = ("backward", "rank_wait")
# Below this share of a rank's time, stalls are the jitter of any loader.
STALL_SHARE = 0.02


def doubt(run: Summary) -> Diagnosis | None:
    absent = set(run.missing_ranks) - {rank.rank for rank in run.ranks}
    if absent:
        return Diagnosis("absent_ranks", {"ranks": len(absent)})
    if run.stage != "fit" or len(run.ranks) < 2:
        return None
    # Every rank waits out every other's stall, in backward. Whether the stalls coincide is not known.
    stalls_s = [rank.stall_s for rank in run.ranks]
    waiting_s = _over_run_s(run, _ms(run.rank_zero, _WAITING))
    at_most_s = min(sum(stalls_s), stalls_s[0] + waiting_s)
    if median(stalls_s) < STALL_SHARE * pace.steady_s(run) or not pace.is_large(run, at_most_s):
        return None
    return Diagnosis("loaders_stall", {"at_most_s": at_most_s})


def straggler(run: Summary) -> Diagnosis | None:
    ranks = [rank for rank in run.ranks if rank.phases_ms]
    if run.stage != "fit" or len(ranks) < 2:
        return None
    for phases in (_NEVER_WAITING, _MAYBE_WAITING):
        slowest = max(ranks, key=lambda rank: _ms(rank, phases))
        peers = [rank for rank in ranks if rank is not slowest]
        excess = {p: _ms(slowest, (p,)) - median(_ms(peer, (p,)) for peer in peers) for p in PHASES}
        late_ms = sum(excess[phase] for phase in phases)
        peers_wait = -sum(excess[phase] for phase in _WAITING) >= late_ms / 2
        if pace.is_large(run, _over_run_s(run, late_ms)) and (phases is _NEVER_WAITING or peers_wait):
            phase = max(phases, key=lambda phase: excess[phase])
            facts = {"rank": slowest, "excess_ms": excess[phase]}
            return Diagnosis("straggler", facts, _over_run_s(run, late_ms), slowest.rank, phase)
    # Waiting that no one rank accounts for: between steps, or as ranks that differ in where their time goes.
    gaps = {p: max(_ms(r, (p,)) for r in ranks) - min(_ms(r, (p,)) for r in ranks) for p in PHASES}
    gaps["rank_wait"] = max(gaps["rank_wait"], median(_ms(rank, ("rank_wait",)) for rank in ranks))
    phase = max(gaps, key=lambda phase: gaps[phase])
    if not pace.is_large(run, _over_run_s(run, gaps[phase])):
        return None
    return Diagnosis(
        "straggler", {"rank": None, "excess_ms": gaps[phase]}, _over_run_s(run, gaps[phase]), phase=phase
    )


def _over_run_s(run: Summary, ms_per_step: float) -> float:
    return ms_per_step * run.rank_zero.steady_steps / 1000


def _ms(rank: Rank, phases: tuple[str, ...]) -> float:
    return sum(rank.phases_ms.get(phase, 0.0) for phase in phases)
