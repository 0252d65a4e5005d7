"""The time inside a step in which the GPU waits for the host, with its cause where that was observed."""

from dataclasses import replace

from lightning_gpustats._account.claims import Claim, Inconclusive, Message, spread
from lightning_gpustats._records import stacks
from lightning_gpustats._records.cures import Change, Cure
from lightning_gpustats._records.labels import COMPUTE, OTHER
from lightning_gpustats._records.modules import ModuleTime
from lightning_gpustats._records.report import Summary
from lightning_gpustats._records.stacks import Hotspot
from lightning_gpustats._topics import accounting, blame, phrases
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import millis

CAUSE_SHARE = 0.4
"""Of the idle time. What the host was seen to do must take this much to be called its cause."""
REPEATED_CALLS = 32
"""Of one module in one batch. Fewer may be layers that share their weights."""
_LEAST_SAMPLES = 8


def gpu_underused(run: Summary, context: RuleContext) -> Claim | Inconclusive | None:
    own = run.rank_zero
    if run.clock != "device":
        return None
    in_compute = context.left_of(*COMPUTE)
    idle_s = accounting.idle_in_compute_s(run, own, context.left)
    if own.debug_modes:
        return Inconclusive("a debug mode slows the host", spread(idle_s or 0.0, in_compute))
    if idle_s is None and _is_unnamed_host_limit(run, context):
        return _without_a_size(run)

    # Between the phases, the tape has charged only the time that the GPU did not hide.
    between = blame.outside_torch(own, OTHER)
    seconds = spread(idle_s or 0.0, in_compute) | blame.unclaimed(own, between, context)
    lost_s = sum(seconds.values())
    if lost_s <= 0:
        return None
    evidence = (
        f"The GPU waits for the host for {phrases.of_each_step(run, lost_s)}: {phrases.cost(run, lost_s)}."
    )
    if (util_pct := accounting.util_pct_of(run, own)) is not None:
        evidence += f" It ran a kernel {util_pct:.0f}% of the time."
    if seconds.get(OTHER, 0.0) > lost_s / 2:
        return _claim(run, evidence, _HOST_WORK, between, seconds)
    return _claim(run, evidence, *_cause(run, idle_s or 0.0), seconds)


def _is_unnamed_host_limit(run: Summary, context: RuleContext) -> bool:
    """Tells whether the host holds back most of the step, for a reason that no earlier rule has found."""
    left_s = sum(context.left_of(*COMPUTE).values())
    claimed_s = sum(context.claimed.get(label, 0.0) for label in COMPUTE)
    is_most = accounting.is_large(run, left_s, least_share=0.5) and claimed_s < left_s / 4
    return is_most and accounting.is_host_the_limit(run)


def _without_a_size(run: Summary) -> Claim:
    """Answers where the idle time is not known.

    The leads show that the host is the limit, and not how much that costs.
    """
    own = run.rank_zero
    evidence = (
        f"The host never gets more than {millis(max(own.leads_ms.values()))} ahead of the GPU, "
        f"in a step of {millis(own.step_ms)}: the GPU waits for it."
    )
    claim = _claim(run, evidence, *_cause(run, accounting.total_s(_in_compute(run))), {})
    return replace(claim, is_always_a_finding=True)


def _claim(
    run: Summary, evidence: str, cause: Message, spots: list[Hotspot], seconds: dict[str, float]
) -> Claim:
    where = blame.places(run.rank_zero, spots)
    phase = max(spots, key=lambda spot: spot.seconds).label if where else None
    return Claim(Message(evidence + cause.evidence, cause.advice), seconds, phase=phase, where=where)


def unproven_gpu_work(run: Summary, context: RuleContext) -> Inconclusive | None:
    own = run.rank_zero
    if run.clock != "device":
        return None
    idle_s = accounting.without_kernels_s(run, own, context.left, at_most=True)
    if idle_s is not None:
        cost = phrases.cost(run, idle_s)
        if accounting.waits_read_as_busy(run):
            text = f"the GPU may have idled for {cost}, and a card that waits for other ranks reads as busy"
        else:
            text = f"the GPU ran no kernel for {cost}, though the host kept ahead of it"
        return Inconclusive(text, spread(idle_s, context.left_of(*COMPUTE)), needs_trace=True)

    # Without readings, the GPU is known to have worked only on what was queued as the host left a phase.
    seconds = {
        phase: max(0.0, span - accounting.over_all_steps_s(run, own.covered_phases_ms.get(phase, 0.0)))
        for phase, span in context.left_of(*COMPUTE).items()
    }
    spots = blame.outside_torch(own, *COMPUTE)
    text = (
        f"the GPU may have idled for {phrases.cost(run, sum(seconds.values()))}, "
        "and its utilization was not read often enough to tell"
    )
    return Inconclusive(text, seconds, blame.places(own, spots), needs_trace=True)


def _in_compute(run: Summary) -> list[Hotspot]:
    return [
        spot
        for spot in run.rank_zero.hotspots
        if spot.label in COMPUTE
        and spot.activity in ("", stacks.OUTSIDE_TORCH, stacks.UNCALLED_BY_MODEL, stacks.FREES_CACHE)
    ]


def _is_for_each_sample(run: Summary, part: ModuleTime) -> bool:
    size = run.settings.get("batch_size")
    return (
        type(size) is int and size > 1 and part.calls >= max(size, _LEAST_SAMPLES) and part.calls % size == 0
    )


def _is_in_a_loop(run: Summary, part: ModuleTime) -> bool:
    is_once_a_sample = _is_for_each_sample(run, part) and part.calls == run.settings.get("batch_size")
    return part.calls >= REPEATED_CALLS or is_once_a_sample


_HOST_WORK = Message(" The host is busy outside torch.", phrases.CURE_FOR_HOST_WORK)
_FREEING = Message(
    " Freeing the allocator's cache makes it wait, and the memory is then allocated anew.",
    "Remove that call of torch.cuda.empty_cache(), or make it once an epoch.",
)


def _cause(run: Summary, idle_s: float) -> tuple[Message, list[Hotspot]]:
    """Returns it with its lines. The evidence begins with a space, or is empty."""
    spots = _in_compute(run)
    for activity, cause in ((stacks.FREES_CACHE, _FREEING), (stacks.OUTSIDE_TORCH, _HOST_WORK)):
        doing = [spot for spot in spots if spot.activity == activity]
        if accounting.total_s(doing) >= CAUSE_SHARE * idle_s > 0:
            return cause, doing

    compiling = "" if run.settings.get("compiled") else " torch.compile may help too."
    if repeated := next((part for part in run.modules if _is_in_a_loop(run, part)), None):
        evidence = f" {repeated.name} is called {repeated.calls:,.0f} times for each batch."
        advice = "Replace the loop by operations on the whole batch."
        if _is_for_each_sample(run, repeated):
            advice += " A larger batch would not help."
        else:
            advice += phrases.FOR_A_RECURRENCE
        return Message(evidence, advice + compiling), spots

    size = run.settings.get("batch_size")
    larger = Cure("raise ", Change("batch_size", now=size)) if size else Cure("use larger batches")
    way_to_a_trace = "See the trace for the cause." if run.trace else "To see the cause, set trace_steps=3."
    cure = Cure(
        f"{way_to_a_trace} If that line reads a value, as .item() does, keep the value on the GPU. "
        "If it is a loop, replace it by operations on the whole batch. If the operations are just small, ",
        larger,
        f".{phrases.larger_batch(run)}{compiling}",
    )
    return Message("", cure), spots
