"""The Trainer's own words, for advice."""

from lightning_gpustats._records.framework import Cause, Framework
from lightning_gpustats._records.host import Settings
from lightning_gpustats._topics import phrases


def _save_more_often(settings: Settings) -> str:
    now = phrases.checkpoint_intervals(settings) or "No ModelCheckpoint is set"
    advice = f"{now}: save more often with ModelCheckpoint(train_time_interval=...)"
    if "OnExceptionCheckpoint" not in str(settings.get("callbacks")):
        advice += ", or add OnExceptionCheckpoint"
    return f"{advice}."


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
)
