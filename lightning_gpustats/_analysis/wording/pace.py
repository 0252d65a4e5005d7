"""Words about the phase in which the time went."""

from lightning_gpustats._analysis.diagnosis import Diagnosis
from lightning_gpustats._analysis.rules.loading import SlowLoader
from lightning_gpustats._analysis.wording import loading
from lightning_gpustats._analysis.wording.common import Words, cost, of_step, quote
from lightning_gpustats._base.units import count, duration, millis
from lightning_gpustats._records import evidence as activities
from lightning_gpustats._records.evidence import Hotspot
from lightning_gpustats._records.summary import Summary, Unsaved

_START = {
    activities.HYPERPARAMETERS: (
        "writing the hyperparameters",
        "Keep large objects out of them, with save_hyperparameters(ignore=[...]).",
    ),
    activities.COMPILE: (
        "compiling",
        "Keep TORCHINDUCTOR_CACHE_DIR between runs, or compile less of the model.",
    ),
    "loader": ("starting a loader", "Make the data set cheaper to copy and to open, or use fewer workers."),
    activities.RESTORE: ("restoring a checkpoint", "Keep the checkpoint on a local disk."),
    activities.SANITY_CHECK: ("the sanity check", "Set num_sanity_val_steps=0."),
    activities.COLLECTIVE: (
        "waiting for other ranks",
        "Look at what the other ranks do before their first step.",
    ),
}


def _checkpointing(run: Summary) -> str:
    return quote(run, "checkpoint_every_n_train_steps", "checkpoint_every_n_epochs").replace(
        "checkpoint_", ""
    )


def _waiting(wait: Hotspot | None) -> Words:
    if wait is None:
        return "", ""
    where = f"at {wait.file}:{wait.line}" if wait.file else "in the progress bar"
    return (
        f" The host waits for the GPU {where}, so this cannot hide behind compute.",
        " Also keep .item() and .cpu() out of most steps there."
        if wait.file
        else " Also log without prog_bar=True.",
    )


def input_bound(run: Summary, found: Diagnosis, slow: SlowLoader | None, wait: Hotspot | None) -> Words:
    waiter = "The GPU" if run.clock == "device" else "The model"
    (more, advice), (why, also) = loading.explain(run, slow), _waiting(wait)
    evidence = f"{waiter} waited for batches for {of_step(run, found.lost_s)}: {cost(run, found.lost_s)}."
    return evidence + more + why, advice + also


def transfer_bound(run: Summary, found: Diagnosis) -> Words:
    evidence = f"Moving batches to the device took {of_step(run, found.lost_s)}: {cost(run, found.lost_s)}."
    cure = "send less (uint8 images, converted on the device), in fewer tensors"
    if run.clock != "device":
        return evidence, "Nothing is copied on the CPU, so look at the code that moves the batch."
    if run.settings.get("pin_memory") is False:
        return evidence, f"pin_memory=False: set it to True, and {cure}."
    return evidence, f"{quote(run, 'pin_memory', 'batch_size') or 'Use pinned memory'}: {cure}."


def validation_heavy(
    run: Summary, found: Diagnosis, loading_s: float | None, slow: SlowLoader | None, hook: str | None
) -> Words:
    evidence = f"Validation took {cost(run, found.lost_s)}."
    if loading_s:
        more, advice = loading.explain(run, slow)
        return evidence + (more or f" It waited for batches for {duration(loading_s)}."), advice
    if hook:
        return f"{evidence} Most of it was in {hook}.", f"Run {hook}'s work less often, or make it cheaper."
    setting = quote(run, "val_check_interval", "check_val_every_n_epoch", "limit_val_batches")
    return evidence, f"{f'{setting}: validate' if setting else 'Validate'} less often, or on fewer batches."


def checkpoint_heavy(run: Summary, found: Diagnosis) -> Words:
    can_defer = run.front_end == "trainer" and not run.settings.get("async_checkpoints")
    cure = (
        "less often, to a faster disk, or through AsyncCheckpointIO."
        if can_defer
        else "less often, or save less."
    )
    evidence = f"{count(run.rank_zero.checkpoints, 'checkpoint')} took {cost(run, found.lost_s)}."
    return evidence, f"ModelCheckpoint({setting}): save {cure}" if (
        setting := _checkpointing(run)
    ) else f"Save {cure}"


def callback_heavy(
    run: Summary,
    found: Diagnosis,
    named_s: dict[str, float],
    is_logger: bool,
    by_epochs: bool,
    wait: Hotspot | None,
) -> Words:
    worst, parts = next(iter(named_s)), ", ".join(f"{name} {duration(s)}" for name, s in named_s.items())
    why, also = _waiting(wait)
    evidence = f"Callbacks and loggers took {cost(run, found.lost_s)}: {parts}.{why}"
    if worst == "GPUStatsMonitor":
        return evidence, "The monitor's own calls of a slow logger cost this: raise its log_every_n_steps."
    if is_logger and by_epochs:
        return (
            f"{evidence} It is called at the end of every epoch and validation.",
            "Make epochs longer, log nothing with on_epoch=True, or have it send in the background.",
        )
    if is_logger:
        return evidence, f"{quote(run, 'log_every_n_steps')}: raise it, or send less to {worst}."
    if worst == "TQDMProgressBar":  # Other bars mean other things by refresh_rate.
        return evidence, f"Raise {worst}'s refresh_rate, or set enable_progress_bar=False."
    if worst.endswith("ProgressBar"):
        return evidence, "Set enable_progress_bar=False, or use TQDMProgressBar(refresh_rate=50)."
    return evidence, f"Run {worst}'s work less often, or off the training thread.{also}"


def slow_start(run: Summary, found: Diagnosis, share: float, activity: str | None) -> Words:
    own = run.rank_zero
    evidence = f"Warm-up cost {share:.0%} of the run. "
    if activity in _START:
        return f"{evidence}Most of it went to {_START[activity][0]}.", _START[activity][1]
    evidence += (
        f"The first step took {millis(own.first_step_ms or 0.0)}, and a steady one {millis(own.step_ms)}."
    )
    cure = "Do that line's work once and keep the result. " if found.where else ""
    return evidence, f"{cure}It is paid once, so it matters most for short runs and tuner trials."


def unsaved_progress(run: Summary, found: Diagnosis, work: Unsaved) -> Words:
    why = "it wrote no checkpoint" if work.never_saved else "they came after its last checkpoint"
    evidence = f"The run loses {count(work.steps, 'step')} and {duration(work.wall_s)}: {why}."
    if run.front_end != "trainer":
        return (
            evidence,
            'Save more often, inside monitor.phase("checkpoint") so that the monitor knows of it.',
        )
    on_error = (
        ""
        if "OnExceptionCheckpoint" in str(run.settings.get("callbacks"))
        else ", or add OnExceptionCheckpoint"
    )
    setting = _checkpointing(run) or "No ModelCheckpoint is set"
    return evidence, f"{setting}: save more often with ModelCheckpoint(train_time_interval=...){on_error}."
