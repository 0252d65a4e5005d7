"""The Trainer's own words, for advice."""

from lightning_gpustats._records.framework import Cause, Framework
from lightning_gpustats._records.host import Settings


def _saving(settings: Settings) -> str:
    """Quotes how often checkpoints are saved. Empty where no ModelCheckpoint is set."""
    intervals = {
        name: settings.get(f"checkpoint_{name}") for name in ("every_n_train_steps", "every_n_epochs")
    }
    arguments = ", ".join(f"{name}={value}" for name, value in intervals.items() if value is not None)
    return f"ModelCheckpoint({arguments})" if arguments else ""


def _save_more_often(settings: Settings) -> str:
    advice = "Save more often with ModelCheckpoint(train_time_interval=...)"
    if "OnExceptionCheckpoint" not in str(settings.get("callbacks")):
        advice += ", or add OnExceptionCheckpoint"
    return f"{advice}. Now you have {_saving(settings) or 'no ModelCheckpoint'}."


TRAINER = Framework(
    name="trainer",
    monitor_name="GPUStatsMonitor",
    marks_everything=True,
    without_logger="the Trainer has no logger, so nothing is charted",
    chose_the_cpu=Cause(
        "the Trainer's accelerator is 'cpu'", "Set accelerator='gpu', which says why if it cannot."
    ),
    use_bf16='precision="bf16-mixed"',
    use_fp16='precision="16-mixed"',
    async_saving="AsyncCheckpointIO",
    save_more_often=_save_more_often,
    validate_without_gradients=None,
    mark_the_rest=None,
    saving_settings=_saving,
    validation_settings=("val_check_interval", "check_val_every_n_epoch", "limit_val_batches"),
    cures_for_callbacks={
        # Other bars mean other things by refresh_rate.
        "TQDMProgressBar": "Raise TQDMProgressBar's refresh_rate, or set enable_progress_bar=False.",
        "ProgressBar": "Set enable_progress_bar=False, or use TQDMProgressBar(refresh_rate=50).",
    },
)
