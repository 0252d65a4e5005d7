"""The account's rows for callbacks and checkpoints, and the rules about a run's start and its steps."""

from collections import defaultdict

from lightning_gpustats._account.claims import Claim, Inconclusive, Message, Seconds, spread
from lightning_gpustats._records import stacks
from lightning_gpustats._records.cures import Advice, Change, Cure, Remedy
from lightning_gpustats._records.findings import HEALTHY_SHARE
from lightning_gpustats._records.framework import NO_BATCH_SEEN, ON_ANOTHER_THREAD, Framework
from lightning_gpustats._records.labels import (
    CHECKPOINT,
    MEASURING,
    OTHER,
    OWN_CALLS,
    VALIDATION,
    WARMUP,
    hook_of,
)
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import accounting, blame, phrases
from lightning_gpustats._topics.accounting import A_FREE_CORE, MOSTLY_WAITING_CORES
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import count, duration, millis

SLOW_START_SHARE = 1 - HEALTHY_SHARE
"""Of the whole run. A loss of this size rules out health anywhere else too."""
SLOW_START_S = 5.0
"""Any run may take this long to import, to start workers and ranks, and to compile or tune kernels."""
NEEDLESS_START_S = 1.0
"""For work that a usual start does not have."""


def callback_heavy(run: Summary, context: RuleContext) -> Claim | None:
    loggers = str(run.settings.get("loggers")).split(", ")
    in_hooks = context.left_under(f"{OTHER}/", f"{VALIDATION}/{OTHER}/")
    # A callback's work in a validation is that validation's, but a logger is as slow there as anywhere.
    seconds = {
        label: span
        for label, span in in_hooks.items()
        if hook_of(label) and (label.startswith(OTHER) or hook_of(label) in loggers)
    }
    lost_s = sum(seconds.values())
    if not seconds:
        return None
    by_hook = defaultdict[str, float](float)
    for label, span in seconds.items():
        by_hook[hook_of(label)] += span
    worst, *others = sorted(by_hook, key=lambda hook: -by_hook[hook])
    named = [worst, *(hook for hook in others[:2] if by_hook[hook] >= lost_s / 10)]
    parts = ", ".join(f"{hook} {duration(by_hook[hook])}" for hook in named)
    sync = blame.about_gpu_sync(run, seconds)
    evidence = f"Callbacks and loggers took {phrases.cost(run, lost_s)}: {parts}.{sync.evidence}"
    if worst in loggers:
        message = _about_logger(run, evidence, worst, seconds)
    else:
        message = Message(evidence, _cure_for_callback(worst, sync, context.framework))
    where = blame.lines_under(run.rank_zero, *seconds)
    return Claim(message, seconds, phase=OTHER, where=where)


def _about_logger(run: Summary, evidence: str, logger: str, seconds: Seconds) -> Message:
    if run.stage != "fit":  # Lightning then logs every batch, whatever log_every_n_steps is.
        return Message(evidence, f"Log with on_step=False, or send less to {logger}.")
    every = run.settings.get("log_every_n_steps")
    calls_by_steps = run.steps / every if isinstance(every, int) and every else 0
    in_validation_s = sum(span for label, span in seconds.items() if label.startswith(VALIDATION))
    if run.rank_zero.epochs > calls_by_steps or in_validation_s > sum(seconds.values()) / 2:
        return Message(
            f"{evidence} It is called at the end of every epoch and validation.",
            "Make epochs longer, log nothing with on_epoch=True, or have it send in the background.",
        )
    return Message(
        evidence, Cure("Raise ", Change("log_every_n_steps", now=every), f", or send less to {logger}.")
    )


def _cure_for_callback(name: str, sync: Message, framework: Framework) -> Advice:
    if name == hook_of(OWN_CALLS):
        return "Raise the monitor's log_every_n_steps, since its own calls of a slow logger cost this."
    for ending, cure in framework.cures_for_callbacks.items():
        if name.endswith(ending):
            return cure
    return (
        f"Make {name}'s work cheaper. If training does not depend on it, run it less often, or off the "
        "training thread."
    ) + sync.advice


def checkpoint_heavy(run: Summary, context: RuleContext) -> Claim | None:
    own = run.rank_zero
    seconds = context.left_under(CHECKPOINT)
    # Ranks leave a save together, so the one that came last has spent no time there waiting for another.
    lost_s = min(
        [
            sum(seconds.values()),
            *(rank.seconds.get(CHECKPOINT, 0.0) for rank in run.ranks if rank.checkpoints),
        ]
    )
    if not (own.checkpoints and seconds):
        return None
    evidence = f"{count(own.checkpoints, 'checkpoint')} took {phrases.cost(run, lost_s)}."
    cure = "or save less."
    # To save in the background helps only where a save mostly waits, or a core is free to do its work.
    mostly_waits = (own.saving_cores or 0.0) < MOSTLY_WAITING_CORES
    would_overlap = mostly_waits or accounting.spare_cores(run) >= A_FREE_CORE
    if context.framework.async_saving and would_overlap and not run.settings.get("async_checkpoints"):
        faster_disk = "to a faster disk, " if mostly_waits else ""
        cure = f"{faster_disk}or through {context.framework.async_saving}."
    advice = f"Save less often{phrases.now(context.framework.saving_settings(run.settings))}, {cure}"
    return Claim(
        Message(evidence, advice),
        spread(lost_s, seconds),
        phase=CHECKPOINT,
        where=blame.lines_under(own, CHECKPOINT),
    )


_STARTING = {
    stacks.HYPERPARAMETERS: Message(
        "writing the hyperparameters",
        "Keep large objects out of them, with save_hyperparameters(ignore=[...]).",
    ),
    stacks.COMPILE: Message(
        "compiling", "Keep TORCHINDUCTOR_CACHE_DIR between runs, or compile less of the model."
    ),
    stacks.LOADER: Message(
        "starting a loader", "Make the data set cheaper to copy and to open, or use fewer workers."
    ),
    stacks.RESTORE: Message("restoring a checkpoint", "Keep the checkpoint on a local disk."),
    stacks.SANITY_CHECK: Message("the sanity check", "Set num_sanity_val_steps=0."),
    stacks.COLLECTIVE: Message(
        "waiting for other ranks", "Look at what the other ranks do before their first step."
    ),
}
"""By the activity that filled a slow start."""
_WITHOUT_WORKERS = (
    "Load less before the first step. To resume, skip batches in the sampler, so that they are never loaded."
)


def _has_workers(run: Summary) -> bool:
    return any(loader.settings.get("num_workers") for loader in run.rank_zero.loaders)


def _main_activity_of_warmup(run: Summary, lost_s: float) -> str | None:
    """Returns the activity that took most of what warm-up lost."""
    warming = [spot for spot in run.rank_zero.hotspots if spot.label == WARMUP]
    for activity in _STARTING:
        if accounting.total_s(spot for spot in warming if spot.activity.startswith(activity)) > lost_s / 2:
            return activity
    return None


def slow_start(run: Summary, context: RuleContext) -> Claim | None:
    own = run.rank_zero
    # The first steps did their share of the work, so only their excess is lost.
    useful_s = own.warmup_steps * own.step_ms / 1000
    warmup_s = run.budget_s.get(WARMUP, 0.0) - own.seconds.get(MEASURING, 0.0)
    lost_s = warmup_s - useful_s
    if "recompiling" in context.found:
        lost_s -= sum(each.seconds for each in own.compiles)
    if not accounting.can_judge_steps(run) or run.awake_s <= 0:
        return None
    activity = _main_activity_of_warmup(run, lost_s)
    is_needless = activity == stacks.HYPERPARAMETERS or (activity == stacks.LOADER and not _has_workers(run))
    if lost_s < max(NEEDLESS_START_S if is_needless else SLOW_START_S, SLOW_START_SHARE * run.awake_s):
        return None
    where = blame.lines_under(own, WARMUP)
    evidence = f"Warm-up cost {lost_s / run.awake_s:.0%} of the run."
    if activity:
        doing, advice = _STARTING[activity]
        if activity == stacks.LOADER:
            advice = Cure(Remedy("a quicker resume", str(advice) if _has_workers(run) else _WITHOUT_WORKERS))
        message = Message(f"{evidence} Most of it went to {doing}.", advice)
    else:
        cure = "Do that line's work once and keep the result." if where else "Ignore it in a long run."
        message = Message(
            f"{evidence} The first step took {millis(own.first_step_ms or 0.0)}, "
            f"and a steady one {millis(own.step_ms)}.",
            f"{cure} It is paid once, so it matters most for short runs and tuner trials.",
        )
    return Claim(message, lost_s=lost_s, phase=WARMUP, where=where, is_always_a_finding=True)


def untimed(run: Summary, context: RuleContext) -> Inconclusive | None:
    if accounting.is_timed(run):
        return None
    if run.clock == "off":
        return Inconclusive("the steps were not timed")
    return Inconclusive(f"only the host's clock was at hand on {run.settings.get('accelerator')}")


def no_batch_seen(run: Summary, context: RuleContext) -> Inconclusive | None:
    if ON_ANOTHER_THREAD in run.not_measured and not run.steps:
        return Inconclusive(
            "the batches were taken on another thread. Enter watch() on the thread that trains"
        )
    if NO_BATCH_SEEN not in run.not_measured:
        return None
    return Inconclusive(f"no batch was seen. {context.framework.without_batches.removesuffix('.')}")


def too_few_steps(run: Summary, context: RuleContext) -> Inconclusive | None:
    if accounting.has_enough_steps(run):
        return None
    own = run.rank_zero
    seen = count(own.steady_steps, "steady step")
    if own.steady_batches <= own.steady_steps:
        return Inconclusive(f"{seen}, and {accounting.MIN_BATCHES} are needed")
    return Inconclusive(
        f"{seen} of {own.steady_batches} batches in all, "
        f"and {accounting.MIN_STEPS} steps of {accounting.MIN_BATCHES} in all are needed"
    )


def outside_every_phase(run: Summary, context: RuleContext) -> Inconclusive | None:
    seconds = context.left_of(OTHER)
    share = accounting.share(run, sum(seconds.values()))
    text = f"{share:.0%} of the time after warm-up is not loading, forward, backward or the optimizer"
    if context.framework.mark_the_rest:
        text += f". {context.framework.mark_the_rest}"
    own = run.rank_zero
    spots = [spot for spot in own.hotspots if spot.label == OTHER and spot.activity != stacks.OUTSIDE_TORCH]
    return Inconclusive(text, seconds, blame.places(own, spots))


def queued_steps(run: Summary, context: RuleContext) -> str | None:
    steps = run.rank_zero.queued_steps
    return f"the last {count(steps, 'step')} (still queued on the GPU at the end)" if steps else None


def uncounted_samples(run: Summary, context: RuleContext) -> str | None:
    own = run.rank_zero
    is_lacking = own.steady_steps and own.samples_per_s is None
    return "samples a second (no batch size was told)" if is_lacking else None
