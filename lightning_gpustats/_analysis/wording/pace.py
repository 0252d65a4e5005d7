"""Words about where the time went."""

from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.wording.common import Words, cost, of_step, quote
from lightning_gpustats._base.units import count, duration, millis
from lightning_gpustats._records.summary import Summary, Unsaved


def _checkpointing(run: Summary) -> str:
    return quote(run, "checkpoint_every_n_train_steps", "checkpoint_every_n_epochs").replace(
        "checkpoint_", ""
    )


def input_bound(run: Summary, found: Diagnosis, by_restarts: bool, local_ranks: int) -> Words:
    waiter = "The GPU" if run.clock == "device" else "The model"
    evidence = f"{waiter} waited for batches for {of_step(run, found.lost_s)}: {cost(run, found.lost_s)}."
    workers, cores = run.settings.get("num_workers"), run.settings.get("cpu_cores")
    if not isinstance(workers, int) or not isinstance(cores, int | float):
        return evidence, "Load batches ahead in other processes, or make each cheaper."
    if by_restarts:
        evidence += f" Starting the loader at each epoch took {duration(run.rank_zero.restart_s)}."
        setting = quote(run, "num_workers", "persistent_workers", "reload_dataloaders_every_n_epochs")
        can_persist = workers and not run.settings.get("persistent_workers")
        return (
            evidence,
            f"{setting}: {'set persistent_workers=True, or ' if can_persist else ''}make epochs longer.",
        )
    sharing = f", beside {count(local_ranks - 1, 'other rank')}" if local_ranks > 1 else ""
    has_room = workers == 0 or workers * local_ranks < cores
    cure = (
        "raise num_workers" if has_room else "get more cores, or make each sample cheaper to read and decode"
    )
    return evidence, f"num_workers={workers}, and this process may use {cores:g} cores{sharing}: {cure}."


def transfer_bound(run: Summary, found: Diagnosis) -> Words:
    evidence = f"Moving batches to the device took {of_step(run, found.lost_s)}: {cost(run, found.lost_s)}."
    cure = "send less (uint8 images, converted on the device), in fewer tensors"
    if run.clock != "device":
        return (
            evidence,
            "Nothing is copied on the CPU, so look at the code that moves the batch, and its to().",
        )
    if run.settings.get("pin_memory") is False:
        return evidence, f"pin_memory=False: set it to True, and {cure}."
    return evidence, f"{quote(run, 'pin_memory', 'batch_size') or 'Use pinned memory'}: {cure}."


def validation_heavy(run: Summary, found: Diagnosis) -> Words:
    setting = quote(run, "val_check_interval", "check_val_every_n_epoch", "limit_val_batches")
    return (
        f"Validation took {cost(run, found.lost_s)}.",
        f"{setting}: validate less often, or on fewer batches.",
    )


def checkpoint_heavy(run: Summary, found: Diagnosis) -> Words:
    setting, cure = _checkpointing(run), "less often, to a faster disk, or through AsyncCheckpointIO."
    evidence = f"{count(run.rank_zero.checkpoints, 'checkpoint')} took {cost(run, found.lost_s)}."
    return evidence, f"ModelCheckpoint({setting}): save {cure}" if setting else f"Save {cure}"


def callback_heavy(run: Summary, found: Diagnosis, named_s: dict[str, float]) -> Words:
    worst, parts = next(iter(named_s)), ", ".join(f"{name} {duration(s)}" for name, s in named_s.items())
    evidence = f"Callbacks and loggers took {cost(run, found.lost_s)}: {parts}."
    if worst in str(run.settings.get("loggers")).split(", "):
        return evidence, f"{quote(run, 'log_every_n_steps')}: raise it, or send less to {worst}."
    if worst.endswith("ProgressBar"):
        return evidence, f"Raise {worst}'s refresh_rate, or set enable_progress_bar=False."
    return evidence, f"Run {worst}'s work less often, or off the training thread."


def slow_start(run: Summary, found: Diagnosis, share: float) -> Words:
    own, setting = run.rank_zero, quote(run, "compiled", "num_workers", "num_sanity_val_steps")
    return (
        f"Warm-up cost {share:.0%} of the run. "
        f"The first step took {millis(own.first_step_ms or 0.0)}, and a steady one {millis(own.step_ms)}.",
        f"It is paid once, so it matters only for short runs and tuner trials. Look at {setting}.",
    )


def unsaved_progress(run: Summary, found: Diagnosis, work: Unsaved) -> Words:
    why = "it wrote no checkpoint" if work.never_saved else "they came after its last checkpoint"
    return (
        f"The run loses {count(work.steps, 'step')} and {duration(work.wall_s)}: {why}.",
        f"{_checkpointing(run) or 'No ModelCheckpoint is set'}: save more often with "
        "ModelCheckpoint(train_time_interval=...), or add OnExceptionCheckpoint.",
    )
