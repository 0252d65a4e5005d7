"""Rules about where the time went."""

from lightning_gpustats._base.units import count, duration, millis
from lightning_gpustats._records.summary import Finding, Summary

# Enough evidence: this many steady steps, or fewer that took long.
MIN_STEPS = 50
MIN_LONG_STEPS, MIN_LONG_S = 10, 60.0

# A part is large at this share of the time after warm-up. Lightning's own work takes a few tenths of
# a millisecond, which is a large share of a toy's step, so it must also be long: per step, or in all.
LARGE_SHARE = 0.2
LARGE_MS_PER_STEP, LARGE_S = 1.0, 30.0

SLOW_START_SHARE, SLOW_START_S = 0.25, 5.0
UNEXPLAINED_SHARE, UNEXPLAINED_MS_PER_STEP = 0.4, 5.0
UNSAVED_STEPS, UNSAVED_S = 20, 60.0


def doubt(run: Summary) -> str | None:
    """Why the step times cannot bear a verdict, if they cannot."""
    steps = run.rank_zero.steady_steps
    if run.clock == "off":
        return "the steps were not timed"
    if run.clock == "untrusted":
        return f"only the host's clock was at hand on {run.settings.get('accelerator')}"
    if steps < MIN_STEPS and not (steps >= MIN_LONG_STEPS and steady_s(run) >= MIN_LONG_S):
        return f"{count(steps, 'steady step')}, and {MIN_STEPS} are needed"
    return None


def steady_s(run: Summary) -> float:
    return run.rank_zero.step_ms * run.rank_zero.steady_steps / 1000


def _share(run: Summary, seconds: float) -> float:
    after_warmup_s = run.wall_s - run.budget_s.get("warmup", 0.0)
    return seconds / after_warmup_s if after_warmup_s > 0 else 0.0


def is_large(run: Summary, seconds: float) -> bool:
    long_enough = min(LARGE_S, LARGE_MS_PER_STEP * run.rank_zero.steady_steps / 1000)
    return not doubt(run) and _share(run, seconds) >= LARGE_SHARE and seconds >= long_enough


def _cost(run: Summary, seconds: float) -> str:
    return f"{_share(run, seconds):.0%} of the time after warm-up"


def _of_step(run: Summary, phase: str) -> str:
    own = run.rank_zero
    return f"{millis(own.phases_ms.get(phase, 0.0))} of each {millis(own.step_ms)} step"


def _quote(run: Summary, *names: str) -> str:
    return ", ".join(f"{name}={run.settings[name]}" for name in names if run.settings.get(name) is not None)


def _checkpointing(run: Summary) -> str:
    quoted = _quote(run, "checkpoint_every_n_train_steps", "checkpoint_every_n_epochs")
    return quoted.replace("checkpoint_", "")


def input_bound(run: Summary) -> Finding | None:
    lost_s = run.budget_s.get("data", 0.0)
    if not is_large(run, lost_s):
        return None
    waiter = "The GPU" if run.clock == "device" else "The model"
    evidence = f"{waiter} waited for batches for {_of_step(run, 'data')}: {_cost(run, lost_s)}."
    workers, cores = run.settings.get("num_workers"), run.settings.get("cpu_cores")
    restart_s = run.rank_zero.restart_s
    if not isinstance(workers, int) or not isinstance(cores, int | float):
        advice = "Load batches ahead in other processes, or make each cheaper. section() shows what is slow."
    elif restart_s >= lost_s / 2 and (workers or run.settings.get("reload_dataloaders_every_n_epochs")):
        evidence += f" Starting the loader at each epoch took {duration(restart_s)}."
        setting = _quote(run, "num_workers", "persistent_workers", "reload_dataloaders_every_n_epochs")
        can_persist = workers and not run.settings.get("persistent_workers")
        advice = f"{setting}: {'set persistent_workers=True, or ' if can_persist else ''}make epochs longer."
    else:
        local_ranks = max(1, sum(rank.host == run.rank_zero.host for rank in run.ranks))
        sharing = f", beside {count(local_ranks - 1, 'other rank')}" if local_ranks > 1 else ""
        cure = (
            "raise num_workers"
            if workers == 0 or workers * local_ranks < cores
            else "get more cores, or make each sample cheaper to read and decode"
        )
        advice = f"num_workers={workers}, and this process may use {cores:g} cores{sharing}: {cure}."
    return Finding("input_bound", evidence, advice, lost_s)


def transfer_bound(run: Summary) -> Finding | None:
    lost_s = run.budget_s.get("transfer", 0.0)
    if not is_large(run, lost_s):
        return None
    cure = "send less (uint8 images, converted on the device), in fewer tensors"
    if run.clock != "device":
        advice = (
            "Nothing is copied on the CPU, so look at your transfer_batch_to_device and the batch's to()."
        )
    elif run.settings.get("pin_memory") is False:
        advice = f"pin_memory=False: set it to True, and {cure}."
    else:
        advice = f"{_quote(run, 'pin_memory', 'batch_size') or 'Use pinned memory'}: {cure}."
    evidence = f"Moving batches to the device took {_of_step(run, 'transfer')}: {_cost(run, lost_s)}."
    return Finding("transfer_bound", evidence, advice, lost_s)


def validation_heavy(run: Summary) -> Finding | None:
    lost_s = run.budget_s.get("validation", 0.0)
    if not is_large(run, lost_s):
        return None
    setting = _quote(run, "val_check_interval", "check_val_every_n_epoch", "limit_val_batches")
    advice = f"{setting}: validate less often, or on fewer batches."
    return Finding("validation_heavy", f"Validation took {_cost(run, lost_s)}.", advice, lost_s)


def checkpoint_heavy(run: Summary) -> Finding | None:
    lost_s = run.budget_s.get("checkpoint", 0.0)
    if not is_large(run, lost_s) or not run.rank_zero.checkpoints:
        return None
    setting = _checkpointing(run)
    cure = "less often, to a faster disk, or through AsyncCheckpointIO."
    advice = f"ModelCheckpoint({setting}): save {cure}" if setting else f"Save {cure}"
    evidence = f"{count(run.rank_zero.checkpoints, 'checkpoint')} took {_cost(run, lost_s)}."
    return Finding("checkpoint_heavy", evidence, advice, lost_s)


def callback_heavy(run: Summary) -> Finding | None:
    named = sorted(run.rank_zero.other_s.items(), key=lambda item: -item[1])
    lost_s = sum(seconds for _, seconds in named)
    if not named or not is_large(run, lost_s):
        return None
    worst = named[0][0]
    parts = ", ".join(f"{name} {duration(s)}" for name, s in named[:3] if s >= lost_s / 10 or name == worst)
    if worst in str(run.settings.get("loggers")).split(", "):
        advice = f"{_quote(run, 'log_every_n_steps')}: raise it, or send less to {worst}."
    elif worst.endswith("ProgressBar"):
        advice = f"Raise {worst}'s refresh_rate, or set enable_progress_bar=False."
    else:
        advice = f"Run {worst}'s work less often, or off the training thread."
    return Finding(
        "callback_heavy", f"Callbacks and loggers took {_cost(run, lost_s)}: {parts}.", advice, lost_s
    )


def slow_start(run: Summary) -> Finding | None:
    own = run.rank_zero
    # The first steps did their share of the work, so only their excess is lost.
    lost_s = run.budget_s.get("warmup", 0.0) - own.warmup_steps * own.step_ms / 1000
    if doubt(run) or run.wall_s <= 0 or lost_s < max(SLOW_START_S, SLOW_START_SHARE * run.wall_s):
        return None
    evidence = (
        f"Warm-up cost {lost_s / run.wall_s:.0%} of the run. "
        f"The first step took {millis(own.first_step_ms or 0.0)}, and a steady one {millis(own.step_ms)}."
    )
    setting = _quote(run, "compiled", "num_workers", "num_sanity_val_steps")
    advice = f"It is paid once, so it matters only for short runs and tuner trials. Look at {setting}."
    return Finding("slow_start", evidence, advice, lost_s)


def unsaved_progress(run: Summary) -> Finding | None:
    work = run.unsaved
    if work is None or run.status not in ("interrupted", "failed"):
        return None
    if work.steps < UNSAVED_STEPS and not (work.steps and work.wall_s >= UNSAVED_S):
        return None
    why = "it wrote no checkpoint" if work.never_saved else "they came after its last checkpoint"
    evidence = f"The run loses {count(work.steps, 'step')} and {duration(work.wall_s)}: {why}."
    advice = (
        f"{_checkpointing(run) or 'No ModelCheckpoint is set'}: save more often with "
        "ModelCheckpoint(train_time_interval=...), or add OnExceptionCheckpoint."
    )
    return Finding("unsaved_progress", evidence, advice, work.wall_s)


def unexplained(run: Summary) -> str | None:
    """A run that spends much of its time where no hook shows it cannot be called healthy."""
    seconds = run.budget_s.get("other", 0.0) - sum(run.rank_zero.other_s.values())
    per_step_s = UNEXPLAINED_MS_PER_STEP * run.rank_zero.steady_steps / 1000
    if _share(run, seconds) < UNEXPLAINED_SHARE or seconds < per_step_s:
        return None
    return f"{_share(run, seconds):.0%} of the time lies outside every known phase"
