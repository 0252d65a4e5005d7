"""Findings about causes that hide inside a phase: compiling, garbage, other threads and debugging."""

from collections.abc import Callable, Iterable

from lightning_gpustats._account.claims import Claim, Message, Seconds
from lightning_gpustats._records import stacks
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.labels import WARMUP, line_of
from lightning_gpustats._records.pauses import Compiles
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._records.stacks import Hotspot
from lightning_gpustats._topics import accounting, blame, phrases
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.frames import FRAMEWORKS
from lightning_gpustats._util.units import count, duration

MIN_RECOMPILES = 4
"""A validation and the short last batches make a healthy function compile again up to three times."""
RECOMPILE_SHARE = 0.1
RECOMPILE_S = 1.0
MIN_COLLECTIONS = 3

_PLUMBING = tuple(f"{package}/" for package in (*FRAMEWORKS, "lightning_gpustats"))
_DEBUG_MODES = {
    "anomaly": Message(
        "Anomaly detection", "Remove detect_anomaly=True and torch.autograd.set_detect_anomaly(True)."
    ),
    "launch_blocking": Message("CUDA_LAUNCH_BLOCKING=1", "Unset CUDA_LAUNCH_BLOCKING."),
    "profiler": Message("torch's profiler", "Give the profiler a schedule of a few steps, or remove it."),
    "cprofile": Message("cProfile", "Remove profiler='advanced'."),
}


def debug_mode(run: Summary, context: RuleContext) -> Claim | None:
    modes = dict.fromkeys(mode for rank in run.ranks for mode in rank.debug_modes)
    if not (modes and accounting.can_judge_steps(run)):
        return None
    each = [_DEBUG_MODES[mode] for mode in modes if mode in _DEBUG_MODES]
    names = ", ".join(message.evidence for message in each)
    advice = " ".join(str(message.advice) for message in each)
    return Claim(Message(f"On for most or all of the run, which slows its steps: {names}.", advice))


def gil_contention(run: Summary, context: RuleContext) -> Claim | None:
    rank = _most_paused(run, lambda rank: sum(rank.gil_waits_s.values()))
    holder = rank.gil_holder
    if holder is None:
        return None
    waits = [Hotspot(label, seconds=span) for label, span in rank.gil_waits_s.items()]
    seconds = _cost_to_rank_zero(run, rank, waits, context)
    lost_s = sum(seconds.values())
    if lost_s <= 0:
        return None
    who = f"The thread {holder.thread!r}" if holder.thread else "Another thread"
    message = Message(
        f"{who} keeps taking Python's GIL, and the training thread waits for it after its calls of torch: "
        f"{phrases.cost(run, lost_s)}.",
        _cure_for_thread(run, holder.place),
    )
    return Claim(message, seconds, rank=rank.rank if len(run.ranks) > 1 else None, where=(holder.place,))


def _cure_for_thread(run: Summary, place: Place) -> str:
    if phrases.is_in_library(place):
        return (
            "It is a library's thread. "
            "Give it less to do: fewer tensors to pin, values to log or bars to draw."
        )
    if accounting.cores_of_rank(run) < 2:
        return "Give that thread less to do. There is no second core to move its work to."
    return "Move that thread's work to another process, or have it sleep longer when it has nothing to do."


def _most_paused(run: Summary, paused_s: Callable[[Rank], float]) -> Rank:
    """Returns the rank that pauses most.

    Where all pause alike, it is rank zero, whose time the account has.
    """
    worst = max(run.ranks, key=paused_s, default=run.rank_zero)
    return worst if paused_s(worst) > 2 * paused_s(run.rank_zero) else run.rank_zero


def _cost_to_rank_zero(run: Summary, rank: Rank, pauses: Iterable[Hotspot], context: RuleContext) -> Seconds:
    if rank is run.rank_zero:
        return accounting.not_hidden_by_gpu(run, rank, pauses, context.left)
    lost_s = sum(accounting.not_hidden_by_gpu(run, rank, pauses, rank.seconds).values())
    return accounting.waited_for(rank, lost_s, context.left)


def recompiling(run: Summary, context: RuleContext) -> Claim | None:
    compiles = run.rank_zero.compiles
    lost_s = sum(each.seconds for each in compiles)
    is_costly = lost_s >= max(RECOMPILE_S, RECOMPILE_SHARE * run.awake_s)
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
    return Claim(
        _about_recompiles(harmful[0]),
        lost_s=lost_s,
        phase=WARMUP,
        step=harmful[0].step,
        where=tuple(where),
        is_always_a_finding=True,
    )


def _is_plumbing(compiles: Compiles) -> bool:
    """Tells whether the function is a framework's.

    A compiled module's self.log meets the limit inside Lightning, where little is lost by it.
    """
    from_package = compiles.file.replace("\\", "/").rpartition("-packages/")[2]
    return from_package.startswith(_PLUMBING)


def _about_recompiles(worst: Compiles) -> Message:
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
    return Message(evidence, advice)


def garbage_collection(run: Summary, context: RuleContext) -> Claim | None:
    rank = _most_paused(run, lambda rank: accounting.total_s(rank.collections))
    seconds = _cost_to_rank_zero(run, rank, rank.collections, context)
    lost_s = sum(seconds.values())
    full = accounting.total_samples(rank.collections)
    if full < MIN_COLLECTIONS or lost_s <= 0:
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
    return Claim(
        Message(evidence, advice),
        seconds,
        rank=rank.rank if len(run.ranks) > 1 else None,
        phase=line_of(max(rank.collections, key=lambda spot: spot.seconds).label),
        where=blame.places(rank, calls, least_samples=2),
    )
