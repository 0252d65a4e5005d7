"""Rules about the phase in which the time went. They get what the rules about causes have left."""

from collections import defaultdict

from lightning_gpustats._analysis import account
from lightning_gpustats._analysis.account import Seconds, is_large, left, lines_under, share
from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.rules import loading
from lightning_gpustats._records.evidence import Hotspot
from lightning_gpustats._records.phases import CHECKPOINT, OTHER, VALIDATION, WARMUP
from lightning_gpustats._records.summary import Summary

SLOW_START_SHARE, SLOW_START_S = 0.25, 5.0
UNEXPLAINED_SHARE, UNEXPLAINED_MS_PER_STEP = 0.4, 5.0
UNSAVED_STEPS, UNSAVED_S = 20, 60.0


def doubt(run: Summary) -> Diagnosis | None:
    """Why the step times cannot bear a verdict, if they cannot."""
    if not account.is_timed(run):
        return Diagnosis("untimed")
    needed = {"needed": account.MIN_BATCHES, "in_steps": account.MIN_STEPS}
    return None if account.has_enough_steps(run) else Diagnosis("few_steps", needed)


def _waits_for_gpu(run: Summary, lost_s: float, labels: Seconds) -> Hotspot | None:
    """A line that spends the host's lead over the GPU, so that what follows it cannot hide behind compute."""
    own = run.rank_zero
    slow = {(place.file, place.line) for place in lines_under(own, *labels) if (place.share or 0) > 0.2}
    waits = [spot for spot in own.waiting_hotspots if (spot.file, spot.line) not in slow and spot.samples > 4]
    waits = [spot for spot in waits if spot.file or spot.label.endswith("ProgressBar")]
    worst = max(waits, key=lambda spot: spot.seconds, default=None)
    return worst if worst and worst.seconds >= lost_s / 5 else None


def input_bound(run: Summary, explained: Seconds) -> Diagnosis | None:
    seconds = left(run, explained, "data")
    lost_s, slow = sum(seconds.values()), loading.slow_loader(run, "data", seconds)
    if not is_large(run, lost_s - loading.starved_s(run, slow, lost_s)):
        return None
    facts = {"slow": slow, "wait": _waits_for_gpu(run, lost_s, seconds)}
    where = lines_under(run.rank_zero, "data")
    if slow and slow.cause == "handing_over":  # Nobody waits for what the workers run.
        where = tuple(place for place in where if not place.workers)
    return Diagnosis("input_bound", facts, lost_s, phase="data", where=where)


def starved_loader(run: Summary) -> Diagnosis | None:
    """A large wait for batches that `input_bound` has put down to the machine."""
    seconds = left(run, {}, "data")
    lost_s = sum(seconds.values())
    starved_s = loading.starved_s(run, loading.slow_loader(run, "data", seconds), lost_s)
    if not (starved_s and is_large(run, lost_s)):
        return None
    return Diagnosis("starved_loader", {"share": share(run, lost_s), "starved_s": starved_s})


def transfer_bound(run: Summary, explained: Seconds) -> Diagnosis | None:
    lost_s = sum(left(run, explained, "transfer").values())
    where = lines_under(run.rank_zero, "transfer")
    return (
        Diagnosis("transfer_bound", {}, lost_s, phase="transfer", where=where)
        if is_large(run, lost_s)
        else None
    )


def callback_heavy(run: Summary, explained: Seconds) -> Diagnosis | None:
    loggers = str(run.settings.get("loggers")).split(", ")
    seconds = left(run, explained, f"{OTHER}/", *(f"{VALIDATION}/{OTHER}/{name}" for name in loggers))
    if not seconds or not is_large(run, lost_s := sum(seconds.values())):
        return None
    named_s = defaultdict[str, float](float)
    for label, span in seconds.items():
        named_s[label.partition(f"{OTHER}/")[2]] += span
    ranked = sorted(named_s.items(), key=lambda item: -item[1])
    every = run.settings.get("log_every_n_steps")
    step_calls = run.steps / every if isinstance(every, int) and every else 0
    in_validation_s = sum(span for label, span in seconds.items() if label.startswith(VALIDATION))
    facts = {
        "named_s": {name: s for name, s in ranked[:3] if s >= lost_s / 10 or name == ranked[0][0]},
        "is_logger": ranked[0][0] in loggers,
        "by_epochs": run.rank_zero.epochs > step_calls or in_validation_s > lost_s / 2,
        "wait": _waits_for_gpu(run, lost_s, seconds),
    }
    where = lines_under(run.rank_zero, *seconds)
    return Diagnosis("callback_heavy", facts, lost_s, phase=OTHER, where=where, explains=seconds)


def validation_heavy(run: Summary, explained: Seconds) -> Diagnosis | None:
    seconds = left(run, explained, VALIDATION)
    if not is_large(run, lost_s := sum(seconds.values())):
        return None
    data_s = {label: span for label, span in seconds.items() if label.startswith(f"{VALIDATION}/data")}
    hooks = (
        label.rpartition("/")[2]
        for label, span in seconds.items()
        if f"/{OTHER}/" in label and span > lost_s / 2
    )
    is_loading = sum(data_s.values()) > lost_s / 2
    facts = {
        "loading_s": sum(data_s.values()) if is_loading else None,
        "slow": loading.slow_loader(run, VALIDATION, data_s) if is_loading else None,
        "hook": next(hooks, None),
    }
    return Diagnosis(
        "validation_heavy", facts, lost_s, phase=VALIDATION, where=lines_under(run.rank_zero, VALIDATION)
    )


def checkpoint_heavy(run: Summary, explained: Seconds) -> Diagnosis | None:
    # Ranks leave a save together, so the one that came last has spent no time there waiting for another.
    spans = [rank.seconds.get(CHECKPOINT, 0.0) for rank in run.ranks if rank.checkpoints]
    lost_s = min([sum(left(run, explained, CHECKPOINT).values()), *spans])
    if not (run.rank_zero.checkpoints and is_large(run, lost_s)):
        return None
    return Diagnosis(
        "checkpoint_heavy", {}, lost_s, phase=CHECKPOINT, where=lines_under(run.rank_zero, CHECKPOINT)
    )


def slow_start(run: Summary, explained: Seconds) -> Diagnosis | None:
    own = run.rank_zero
    # The first steps did their share of the work, so only their excess is lost.
    lost_s = (
        run.budget_s.get(WARMUP, 0.0) - explained.get(WARMUP, 0.0) - own.warmup_steps * own.step_ms / 1000
    )
    if doubt(run) or run.wall_s <= 0 or lost_s < max(SLOW_START_S, SLOW_START_SHARE * run.wall_s):
        return None
    by_activity = defaultdict[str, float](float)
    for spot in own.hotspots:
        by_activity[spot.activity.partition(":")[0]] += spot.seconds * (spot.label == WARMUP)
    activity = next((name for name, seconds in by_activity.items() if name and seconds > lost_s / 2), None)
    facts = {"share": lost_s / run.wall_s, "activity": activity}
    return Diagnosis("slow_start", facts, lost_s, phase=WARMUP, where=lines_under(own, WARMUP))


def unsaved_progress(run: Summary) -> Diagnosis | None:
    work = run.unsaved
    if work is None or run.status not in ("interrupted", "failed"):
        return None
    if work.steps < UNSAVED_STEPS and not (work.steps and work.wall_s >= UNSAVED_S):
        return None
    return Diagnosis("unsaved_progress", {"work": work}, work.wall_s)


def unexplained(run: Summary) -> Diagnosis | None:
    """A run that spends much of its time where no hook shows it cannot be called healthy."""
    seconds = run.budget_s.get(OTHER, 0.0) - sum(run.rank_zero.other_s.values())
    per_step_s = UNEXPLAINED_MS_PER_STEP * run.rank_zero.steady_steps / 1000
    if share(run, seconds) < UNEXPLAINED_SHARE or seconds < per_step_s:
        return None
    where = account.places(run.rank_zero, (spot for spot in run.rank_zero.hotspots if spot.label == OTHER))
    return Diagnosis("unexplained", {"share": share(run, seconds)}, where=where)
