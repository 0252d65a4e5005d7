"""Findings about the phase in which the time went. They get what the rules about causes have left."""

from collections import defaultdict

from lightning_gpustats._records import stacks
from lightning_gpustats._records.framework import NO_BATCH_SEEN, Framework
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
from lightning_gpustats._topics import accounting, blame, phrases, rule
from lightning_gpustats._topics.accounting import A_FREE_CORE, MOSTLY_WAITING_CORES
from lightning_gpustats._topics.rule import Diagnosis, Known, Remark, Seconds, Words
from lightning_gpustats._util.units import count, duration, millis

SLOW_START_SHARE = 0.25
SLOW_START_S = 5.0
UNEXPLAINED_SHARE = 0.4
UNEXPLAINED_MS_PER_STEP = 5.0
# Work that a failed run has not saved counts from this many steps, or from this long.
UNSAVED_STEPS = 20
UNSAVED_S = 60.0


@rule.grave("unsaved_progress", turn=70)
def unsaved_progress(run: Summary, known: Known) -> Diagnosis | None:
    work = run.unsaved
    if work is None or run.status not in ("interrupted", "failed"):
        return None
    if work.steps < UNSAVED_STEPS and not (work.steps and work.wall_s >= UNSAVED_S):
        return None
    amount = phrases.unsaved_work(work)
    if work.never_saved:
        evidence = f"The monitor saw no checkpoint in the run's {amount}."
    else:
        evidence = f"The last {amount} came after the last checkpoint that the monitor saw."
    evidence += " Unless you saved in another way, that work is lost."
    return Diagnosis(Words(evidence, known.framework.save_more_often(run.settings)), work.wall_s)


@rule.costly("callback_heavy", turn=110)
def callback_heavy(run: Summary, known: Known) -> Diagnosis | None:
    loggers = str(run.settings.get("loggers")).split(", ")
    in_hooks = accounting.unexplained(run, known.explained, f"{OTHER}/", f"{VALIDATION}/{OTHER}/")
    # A callback's work in a validation is that validation's, but a logger is as slow there as anywhere.
    seconds = {
        label: span
        for label, span in in_hooks.items()
        if (label.startswith(OTHER) and hook_of(label)) or hook_of(label) in loggers
    }
    lost_s = sum(seconds.values())
    if not (seconds and accounting.is_large(run, lost_s)):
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
        words = _about_logger(run, evidence, worst, seconds)
    else:
        words = Words(evidence, _cure_for_callback(worst, sync, known.framework))
    where = blame.lines_under(run.rank_zero, *seconds)
    return Diagnosis(words, lost_s, phase=OTHER, where=where, explains=seconds)


def _about_logger(run: Summary, evidence: str, logger: str, seconds: Seconds) -> Words:
    every = run.settings.get("log_every_n_steps")
    calls_by_steps = run.steps / every if isinstance(every, int) and every else 0
    in_validation_s = sum(span for label, span in seconds.items() if label.startswith(VALIDATION))
    if run.rank_zero.epochs > calls_by_steps or in_validation_s > sum(seconds.values()) / 2:
        return Words(
            f"{evidence} It is called at the end of every epoch and validation.",
            "Make epochs longer, log nothing with on_epoch=True, or have it send in the background.",
        )
    return Words(evidence, f"Raise log_every_n_steps{phrases.now(every)}, or send less to {logger}.")


def _cure_for_callback(name: str, sync: Words, framework: Framework) -> str:
    if name == hook_of(OWN_CALLS):
        return "Raise the monitor's log_every_n_steps, since its own calls of a slow logger cost this."
    for ending, cure in framework.cures_for_callbacks.items():
        if name.endswith(ending):
            return cure
    return f"Run {name}'s work less often, or off the training thread.{sync.advice}"


@rule.costly("checkpoint_heavy", turn=130)
def checkpoint_heavy(run: Summary, known: Known) -> Diagnosis | None:
    own = run.rank_zero
    own_s = sum(accounting.unexplained(run, known.explained, CHECKPOINT).values())
    # Ranks leave a save together, so the one that came last has spent no time there waiting for another.
    lost_s = min([own_s, *(rank.seconds.get(CHECKPOINT, 0.0) for rank in run.ranks if rank.checkpoints)])
    if not (own.checkpoints and accounting.is_large(run, lost_s)):
        return None
    evidence = f"{count(own.checkpoints, 'checkpoint')} took {phrases.cost(run, lost_s)}."
    cure = "or save less."
    # To save in the background helps only where a save mostly waits, or a core is free to do its work.
    mostly_waits = (own.saving_cores or 0.0) < MOSTLY_WAITING_CORES
    would_overlap = mostly_waits or accounting.spare_cores(run) >= A_FREE_CORE
    if known.framework.async_saving and would_overlap and not run.settings.get("async_checkpoints"):
        cure = f"to a faster disk, or through {known.framework.async_saving}."
    advice = f"Save less often{phrases.now(known.framework.saving_settings(run.settings))}, {cure}"
    return Diagnosis(
        Words(evidence, advice), lost_s, phase=CHECKPOINT, where=blame.lines_under(own, CHECKPOINT)
    )


_STARTING = {
    stacks.HYPERPARAMETERS: Words(
        "writing the hyperparameters",
        "Keep large objects out of them, with save_hyperparameters(ignore=[...]).",
    ),
    stacks.COMPILE: Words(
        "compiling", "Keep TORCHINDUCTOR_CACHE_DIR between runs, or compile less of the model."
    ),
    stacks.LOADER: Words(
        "starting a loader", "Make the data set cheaper to copy and to open, or use fewer workers."
    ),
    stacks.RESTORE: Words("restoring a checkpoint", "Keep the checkpoint on a local disk."),
    stacks.SANITY_CHECK: Words("the sanity check", "Set num_sanity_val_steps=0."),
    stacks.COLLECTIVE: Words(
        "waiting for other ranks", "Look at what the other ranks do before their first step."
    ),
}
"""By the activity that filled a slow start."""
_WITHOUT_WORKERS = (
    "Load less before the first step. To resume, skip batches in the sampler, so that they are never loaded."
)


def _has_workers(run: Summary) -> bool:
    return any(loader.settings.get("num_workers") for loader in run.rank_zero.loaders)


@rule.costly("slow_start", turn=140)
def slow_start(run: Summary, known: Known) -> Diagnosis | None:
    own = run.rank_zero
    # The first steps did their share of the work, so only their excess is lost.
    useful_s = own.warmup_steps * own.step_ms / 1000
    warmup_s = run.budget_s.get(WARMUP, 0.0) - own.seconds.get(MEASURING, 0.0)
    lost_s = warmup_s - known.explained.get(WARMUP, 0.0) - useful_s
    if not accounting.can_judge_steps(run) or run.wall_s <= 0:
        return None
    if lost_s < max(SLOW_START_S, SLOW_START_SHARE * run.wall_s):
        return None
    where = blame.lines_under(own, WARMUP)
    evidence = f"Warm-up cost {lost_s / run.wall_s:.0%} of the run."
    warming = [spot for spot in own.hotspots if spot.label == WARMUP]
    for activity, (doing, advice) in _STARTING.items():
        if accounting.total_s(spot for spot in warming if spot.activity.startswith(activity)) > lost_s / 2:
            is_own_loading = activity == stacks.LOADER and not _has_workers(run)
            words = Words(
                f"{evidence} Most of it went to {doing}.", _WITHOUT_WORKERS if is_own_loading else advice
            )
            break
    else:
        cure = "Do that line's work once and keep the result." if where else "Ignore it in a long run."
        words = Words(
            f"{evidence} The first step took {millis(own.first_step_ms or 0.0)}, "
            f"and a steady one {millis(own.step_ms)}.",
            f"{cure} It is paid once, so it matters most for short runs and tuner trials.",
        )
    return Diagnosis(words, lost_s, phase=WARMUP, where=where)


@rule.doubt(turn=10)
def untimed(run: Summary, known: Known) -> Remark | None:
    if accounting.is_timed(run):
        return None
    if run.clock == "off":
        return Remark("the steps were not timed")
    return Remark(f"only the host's clock was at hand on {run.settings.get('accelerator')}")


@rule.doubt(turn=15)
def no_batch_seen(run: Summary, known: Known) -> Remark | None:
    if NO_BATCH_SEEN not in run.not_measured:
        return None
    return Remark(f"no batch was seen. {known.framework.without_batches.removesuffix('.')}")


@rule.doubt(turn=20)
def too_few_steps(run: Summary, known: Known) -> Remark | None:
    if accounting.has_enough_steps(run):
        return None
    own = run.rank_zero
    seen = count(own.steady_steps, "steady step")
    if own.steady_batches <= own.steady_steps:
        return Remark(f"{seen}, and {accounting.MIN_BATCHES} are needed")
    return Remark(
        f"{seen} of {own.steady_batches} batches in all, "
        f"and {accounting.MIN_STEPS} steps of {accounting.MIN_BATCHES} in all are needed"
    )


@rule.doubt(turn=40)
def time_outside_every_phase(run: Summary, known: Known) -> Remark | None:
    own = run.rank_zero
    seconds = run.budget_s.get(OTHER, 0.0) - sum(own.other_s.values()) - own.suspended_s
    share = accounting.share(run, seconds)
    if share < UNEXPLAINED_SHARE or seconds < accounting.over_all_steps_s(run, UNEXPLAINED_MS_PER_STEP):
        return None
    text = f"{share:.0%} of the time after warm-up is not loading, forward, backward or the optimizer"
    if known.framework.mark_the_rest:
        text += f". {known.framework.mark_the_rest}"
    return Remark(text, blame.places(own, (spot for spot in own.hotspots if spot.label == OTHER)))


@rule.gap(turn=5)
def queued_steps(run: Summary, known: Known) -> str | None:
    steps = run.rank_zero.queued_steps
    return f"the last {count(steps, 'step')} (still queued on the GPU at the end)" if steps else None


@rule.gap(turn=30)
def uncounted_samples(run: Summary, known: Known) -> str | None:
    own = run.rank_zero
    is_lacking = own.steady_steps and own.samples_per_s is None
    return "samples a second (no batch size was told)" if is_lacking else None
