"""Rules about causes that hide inside a phase: compiling, garbage, metrics and debugging."""

from collections import defaultdict
from collections.abc import Sequence

from lightning_gpustats._analysis import account
from lightning_gpustats._analysis.account import Seconds
from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.rules import device, pace
from lightning_gpustats._base.frames import FRAMEWORKS
from lightning_gpustats._records import evidence
from lightning_gpustats._records.evidence import Hotspot
from lightning_gpustats._records.phases import COMPUTE, VALIDATION, WARMUP, line_of
from lightning_gpustats._records.summary import Place, Rank, Summary

# A short last batch, and validation with its own, make a healthy function compile again up to three times.
MIN_RECOMPILES, RECOMPILE_SHARE, RECOMPILE_S = 4, 0.1, 1.0
GARBAGE_SHARE, MIN_COLLECTIONS = 0.1, 3
_PLUMBING = tuple(f"{package}/" for package in (*FRAMEWORKS, "lightning_gpustats"))


def recompiling(run: Summary, explained: Seconds) -> Diagnosis | None:
    compiles = run.rank_zero.compiles
    lost_s = sum(each.seconds for each in compiles)
    is_costly = lost_s >= max(RECOMPILE_S, RECOMPILE_SHARE * run.wall_s)
    for worst in compiles:
        # A compiled module's self.log meets the limit inside Lightning, where little is lost by it.
        is_plumbing = worst.file.replace("\\", "/").rpartition("-packages/")[2].startswith(_PLUMBING)
        if (worst.hit_limit and not is_plumbing) or (is_costly and worst.recompiles >= MIN_RECOMPILES):
            where = tuple(
                Place(
                    each.file,
                    each.line,
                    each.function,
                    round(each.seconds / lost_s, 3) if lost_s else None,
                    0,
                )
                for each in sorted(compiles, key=lambda each: -each.seconds)
            )
            return Diagnosis(
                "recompiling", {"worst": worst}, lost_s, None, WARMUP, worst.step, where, {WARMUP: lost_s}
            )
    return None


def _exposed(run: Summary, rank: Rank, spots: Sequence[Hotspot]) -> dict[str, float]:
    """By label. Where the host launches a GPU's work, its pause costs at most the GPU's idle time."""
    idle_s = float("inf")
    if run.clock == "device":
        util_pct = device.sure_util_pct(run)
        idle_s = 0.0 if util_pct is None else account.steady_s(run) * (1 - util_pct / 100)
    seconds = defaultdict[str, float](float)
    for spot in spots:
        span = spot.seconds
        if spot.label in COMPUTE or (spot.label == VALIDATION and not spot.activity.endswith(".compute()")):
            span = min(span, idle_s)
            idle_s -= span
        seconds[spot.label] += span
    return {label: min(span, rank.seconds.get(label, 0.0)) for label, span in seconds.items()}


def _main_phase(seconds: Seconds) -> str:
    return line_of(max(seconds, key=seconds.__getitem__))


def garbage_collection(run: Summary, explained: Seconds) -> Diagnosis | None:
    rank = max(
        run.ranks, key=lambda rank: sum(spot.seconds for spot in rank.collections), default=run.rank_zero
    )
    seconds = _exposed(run, rank, rank.collections)
    lost_s, full = sum(seconds.values()), sum(spot.samples for spot in rank.collections)
    if full < MIN_COLLECTIONS or not account.is_large(run, lost_s, GARBAGE_SHARE):
        return None
    total_s = sum(spot.seconds for spot in rank.collections)
    is_explicit = sum(spot.seconds for spot in rank.collections if spot.activity == "explicit") > total_s / 2
    calls = (spot for spot in rank.hotspots if spot.activity == evidence.GC_COLLECT)
    return Diagnosis(
        "garbage_collection",
        {"full": full, "total_s": total_s, "is_explicit": is_explicit},
        lost_s,
        rank.rank if len(run.ranks) > 1 else None,
        _main_phase(seconds),
        where=account.places(rank, calls, least_samples=2) if is_explicit else (),
        explains=seconds,
    )


def metrics_heavy(run: Summary, explained: Seconds) -> Diagnosis | None:
    own = run.rank_zero
    spots = account.doing(own, evidence.METRIC, evidence.SYNC_DIST)
    seconds = _exposed(run, own, spots)
    # A rank may stand in a reduction only because another is late. What all of them spend there is its cost.
    theirs = (
        account.doing(rank, evidence.METRIC, evidence.SYNC_DIST) for rank in run.ranks[1:] if rank.hotspots
    )
    lost_s = min([sum(seconds.values()), *(sum(spot.seconds for spot in each) for each in theirs)])
    if not spots or not account.is_large(run, lost_s):
        return None
    by_call = defaultdict[str, float](float)
    for spot in spots:
        by_call[spot.activity.removeprefix(evidence.METRIC)] += spot.seconds
    facts = {"call": max(by_call, key=by_call.__getitem__)}
    where = account.places(own, spots)
    return Diagnosis(
        "metrics_heavy", facts, lost_s, phase=_main_phase(seconds), where=where, explains=seconds
    )


def debug_mode(run: Summary) -> Diagnosis | None:
    modes = dict.fromkeys(mode for rank in run.ranks for mode in rank.debug_modes)
    return Diagnosis("debug_mode", {"modes": tuple(modes)}) if modes and not pace.doubt(run) else None
