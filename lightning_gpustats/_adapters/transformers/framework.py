"""The words of TrainingArguments, for advice."""

from lightning_gpustats._records.framework import Cause, Framework
from lightning_gpustats._records.host import Settings


def _saving(settings: Settings) -> str:
    strategy = settings.get("save_strategy")
    return (
        f"save_steps={settings.get('save_steps')}" if strategy == "steps" else f'save_strategy="{strategy}"'
    )


def _less_padding(settings: Settings) -> str:
    if settings.get("packing"):
        return "Samples are packed already, so try another max_length."
    cures = []
    if settings.get("packing") is False:
        cures.append("packing=True")
    if settings.get("train_sampling_strategy") == "random":
        cures.append('train_sampling_strategy="group_by_length"')
    elif settings.get("group_by_length") is False:
        cures.append("group_by_length=True")
    return (
        f"Set {', or '.join(cures)}." if cures else "Samples come in the order that you chose, so pack them."
    )


def _quicker_resume(settings: Settings) -> str | None:
    if not settings.get("resumed_at_step") or settings.get("ignore_data_skip") is not False:
        return None
    return (
        "To resume, the Trainer loads again every batch that it has trained on. Set ignore_data_skip=True, "
        "if the data may start from its beginning."
    )


def _using_spare_memory(settings: Settings) -> str | None:
    if not settings.get("gradient_checkpointing"):
        return None
    return "Try gradient_checkpointing=False (now True), which spares a second forward, and watch the memory."


TRANSFORMERS = Framework(
    name="transformers",
    monitor_name="watch",
    marks_everything=True,
    keep_less_in_validation=(
        "Set prediction_loss_only=True, or shrink the logits with preprocess_logits_for_metrics."
    ),
    without_logger=None,
    chose_the_cpu=Cause(
        "the Trainer's device is 'cpu'", "Set use_cpu=False, and leave ACCELERATE_USE_CPU unset."
    ),
    use_bf16="bf16=True",
    use_fp16="fp16=True",
    async_saving=None,
    save_more_often=lambda settings: f"Save more often, with a lower save_steps (now {_saving(settings)}).",
    saving_settings=_saving,
    validation_settings=("eval_strategy", "eval_steps"),
    cures_for_callbacks={"ProgressCallback": "Set disable_tqdm=True."},
    validate_without_gradients=(
        "Set eval_accumulation_steps, or shrink the logits with preprocess_logits_for_metrics."
    ),
    mark_the_rest=None,
    own_names={
        "num_workers": "dataloader_num_workers",
        "pin_memory": "dataloader_pin_memory",
        "persistent_workers": "dataloader_persistent_workers",
        "prefetch_factor": "dataloader_prefetch_factor",
        "batch_size": "per_device_train_batch_size",
        "accumulate_grad_batches": "gradient_accumulation_steps",
        "log_every_n_steps": "logging_steps",
    },
    remedies={
        "the validation batch size": lambda settings: "per_device_eval_batch_size",
        "a fused AdamW": lambda settings: 'optim="adamw_torch_fused"',
        "less padding": _less_padding,
        "a quicker resume": _quicker_resume,
        "using spare memory": _using_spare_memory,
    },
)
