"""Findings about causes that hide inside a phase: compiling, garbage, other threads and debugging."""

from lightning_gpustats._records import stacks
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.labels import WARMUP, line_of
from lightning_gpustats._records.pauses import Compiles
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import accounting, blame, phrases, rule
from lightning_gpustats._topics.rule import Diagnosis, Known, Words
from lightning_gpustats._util.frames import FRAMEWORKS
from lightning_gpustats._util.units import count, duration

MIN_RECOMPILES = 4
"""A validation and the short last batches make a healthy function compile again up to three times."""
RECOMPILE_SHARE = 0.1
RECOMPILE_S = 1.0
GARBAGE_SHARE = 0.1
MIN_COLLECTIONS = 3
UNHARMED_PCT = 90.0
"""A GPU that is this busy does not wait for the training thread."""

_PLUMBING = tuple(f"{package}/" for package in (*FRAMEWORKS, "lightning_gpustats"))
_DEBUG_MODES = {
    "anomaly": Words(
        "Anomaly detection", "Remove detect_anomaly=True and torch.autograd.set_detect_anomaly(True)."
    ),
    "launch_blocking": Words("CUDA_LAUNCH_BLOCKING=1", "Unset CUDA_LAUNCH_BLOCKING."),
    "profiler": Words("torch's profiler", "Give the profiler a schedule of a few steps, or remove it."),
    "cprofile": Words("cProfile", "Remove profiler='advanced'."),
}


@rule.grave("debug_mode", turn=120)
def debug_mode(run: Summary, known: Known) -> Diagnosis | None:
    modes = dict.fromkeys(mode for rank in run.ranks for mode in rank.debug_modes)
    if not (modes and accounting.can_judge_steps(run)):
        return None
    each = [_DEBUG_MODES[mode] for mode in modes if mode in _DEBUG_MODES]
    names = ", ".join(words.evidence for words in each)
    advice = " ".join(words.advice for words in each)
    return Diagnosis(Words(f"On for the whole run, slowing every step: {names}.", advice))


@rule.costly("gil_contention", turn=5)
def gil_contention(run: Summary, known: Known) -> Diagnosis | None:
    """It slows whichever phase runs the most Python, so no other finding about a phase can be trusted."""
    rank = next((rank for rank in run.ranks if rank.gil_holder), None)
    is_gpu_busy = (accounting.sure_util_pct(run) or 0.0) >= UNHARMED_PCT
    if rank is None or rank.gil_holder is None or is_gpu_busy or not accounting.can_judge_steps(run):
        return None
    holder = rank.gil_holder
    who = f"The thread {holder.thread!r}" if holder.thread else "Another thread"
    words = Words(
        f"{who} held Python's GIL in {holder.share:.0%} of the samples. "
        "The training thread has to wait for it after each call of torch.",
        "Move that thread's work to another process, or have it sleep when it has nothing to do.",
    )
    return Diagnosis(
        words,
        rank=rank.rank if len(run.ranks) > 1 else None,
        where=(holder.place,),
        explains={**run.rank_zero.seconds, accounting.FOR_A_STRAGGLER: run.wall_s},
    )


@rule.costly("recompiling", turn=10)
def recompiling(run: Summary, known: Known) -> Diagnosis | None:
    compiles = run.rank_zero.compiles
    lost_s = sum(each.seconds for each in compiles)
    is_costly = lost_s >= max(RECOMPILE_S, RECOMPILE_SHARE * run.wall_s)
    harmful = [
        each
        for each in compiles
        if (each.hit_limit and not _is_plumbing(each)) or (is_costly and each.recompiles >= MIN_RECOMPILES)
    ]
    if not harmful:
        return None
    where = []
    for each in sorted(compiles, key=lambda each: -each.seconds):
        share = round(each.seconds / lost_s, 3) if lost_s else None
        where.append(Place(each.file, each.line, each.function, share, rank=0))
    return Diagnosis(
        _about_recompiles(harmful[0]),
        lost_s,
        phase=WARMUP,
        step=harmful[0].step,
        where=tuple(where),
        explains={WARMUP: lost_s},
    )


def _is_plumbing(compiles: Compiles) -> bool:
    """A compiled module's self.log meets the limit inside Lightning, where little is lost by it."""
    from_package = compiles.file.replace("\\", "/").rpartition("-packages/")[2]
    return from_package.startswith(_PLUMBING)


def _about_recompiles(worst: Compiles) -> Words:
    evidence = f"torch.compile compiled {worst.function} again {count(worst.recompiles, 'time')}"
    evidence += ", then met its limit and runs it uncompiled." if worst.hit_limit else "."
    if worst.reason:
        evidence += f" torch's reason: {worst.reason}."
    if "size" in worst.reason or "stride" in worst.reason:
        advice = "Pad batches to a few shapes, or compile with dynamic=True."
    elif worst.reason.endswith("changed"):
        advice = "Keep that value out of the compiled function, or pass a number as a tensor."
    else:
        advice = "Keep what changes out of the compiled function. TORCH_LOGS=recompiles shows each reason."
    return Words(evidence, advice)


@rule.costly("garbage_collection", turn=20)
def garbage_collection(run: Summary, known: Known) -> Diagnosis | None:
    rank = max(run.ranks, key=lambda rank: accounting.total_s(rank.collections), default=run.rank_zero)
    seconds = accounting.not_hidden_by_gpu(run, rank, rank.collections)
    lost_s = sum(seconds.values())
    full = accounting.total_samples(rank.collections)
    if full < MIN_COLLECTIONS or not accounting.is_large(run, lost_s, GARBAGE_SHARE):
        return None
    total_s = accounting.total_s(rank.collections)
    explicit_s = accounting.total_s(spot for spot in rank.collections if spot.activity == "explicit")
    evidence = f"Python ran {count(full, 'full garbage collection')} in {duration(total_s)}: "
    evidence += f"{phrases.cost(run, lost_s)}."
    if explicit_s > total_s / 2:
        advice = f"Remove that call of gc.collect(), or make it once an epoch.{phrases.saving(lost_s)}"
        calls = [spot for spot in rank.hotspots if spot.activity == stacks.GC_COLLECT]
    else:
        advice = (
            "Call gc.freeze() after the first step, and raise gc.set_threshold(). Keep big lists in arrays."
        )
        calls = []
    return Diagnosis(
        Words(evidence, advice),
        lost_s,
        rank=rank.rank if len(run.ranks) > 1 else None,
        phase=line_of(accounting.largest(seconds)),
        where=blame.places(rank, calls, least_samples=2),
        explains=seconds,
    )
