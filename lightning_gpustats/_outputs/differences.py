"""Finds the settings in which runs differ."""

from collections.abc import Sequence

from lightning_gpustats._records.host import Setting, Settings
from lightning_gpustats._records.labels import COMPUTE
from lightning_gpustats._records.report import Summary

_PASSES = ("forward", "backward")
_BATCH_MAKERS = ("packing", "padding_free", "max_length", "train_sampling_strategy", "group_by_length")

EFFECTS = {
    "accelerator": (*COMPUTE, "transfer"),
    "num_workers": ("data",),
    "gpu": COMPUTE,
    **dict.fromkeys(_BATCH_MAKERS, (*COMPUTE, "data")),
    "batch_size": (*COMPUTE, "data", "transfer"),
    "accumulate_grad_batches": (*_PASSES, "data", "transfer"),
    "model": COMPUTE,
    "parameters": COMPUTE,
    "trainable_parameters": ("backward", "optimizer"),
    "gradient_checkpointing": ("backward",),
    "attention": _PASSES,
    "use_liger_kernel": _PASSES,
    "sampler": (*_PASSES, "data"),
    "detect_anomaly": COMPUTE,
    "precision": COMPUTE,
    "torch_threads": COMPUTE,
    "cpu_cores": (*COMPUTE, "data"),
    "cpu": (*COMPUTE, "data"),
    "compiled": COMPUTE,
    "world_size": ("backward", "rank_wait"),
    "nodes": ("backward", "rank_wait"),
    "strategy": (*COMPUTE, "rank_wait"),
    "persistent_workers": ("data",),
    "prefetch_factor": ("data",),
    "reload_dataloaders_every_n_epochs": ("data",),
    "pin_memory": ("transfer",),
    "matmul_precision": COMPUTE,
    "deterministic": COMPUTE,
    "cudnn_benchmark": COMPUTE,
    "callbacks": ("other",),
    "loggers": ("other",),
    "log_every_n_steps": ("other",),
    "profiler": (*COMPUTE, "other"),
    "torch": COMPUTE,
    "val_check_interval": ("validation",),
    "check_val_every_n_epoch": ("validation",),
    "limit_val_batches": ("validation",),
    "eval_steps": ("validation",),
    "eval_strategy": ("validation",),
    "optim": ("optimizer",),
    "optimizer": ("optimizer",),
    "save_steps": ("checkpoint",),
    "save_strategy": ("checkpoint",),
    "checkpoint_every_n_train_steps": ("checkpoint",),
    "checkpoint_every_n_epochs": ("checkpoint",),
}
"""The phases that each setting can move. Among those that explain as much, the earlier is the likelier."""

_NOT_ALWAYS_RECORDED = frozenset(
    (
        *_BATCH_MAKERS,
        *("parameters", "trainable_parameters", "model", "optimizer", "sampler", "attention"),
        *("gradient_checkpointing", "use_liger_kernel", "packing_strategy", "ignore_data_skip"),
        *("cpu", "git_commit"),
    )
)
"""A run that lacks one of these, as one of an earlier release does, is not known to differ in it."""


def among(runs: Sequence[Summary]) -> list[Settings]:
    """Returns each run's values of the settings that differ. A text shows as "text 1", "text 2" and so on."""
    texts = _numbered_texts(runs)
    settings = [run.settings | own_texts for run, own_texts in zip(runs, texts, strict=True)]
    names = dict.fromkeys(name for each in settings for name in each)
    differing = [name for name in names if _differs(name, settings)]
    return [{name: each.get(name) for name in differing} for each in settings]


def _differs(name: str, settings: Sequence[Settings]) -> bool:
    values = [each.get(name) for each in settings]
    if name in _NOT_ALWAYS_RECORDED:
        values = [each[name] for each in settings if name in each]
    return len(distinct(values)) > 1


def distinct(values: Sequence[Setting]) -> list[Setting]:
    """Returns each value once. NaN is not equal to itself, so it becomes text, as it does in a file."""
    return list(dict.fromkeys("nan" if value != value else value for value in values))


def _numbered_texts(runs: Sequence[Summary]) -> list[Settings]:
    if about_texts(runs):
        return [{} for _ in runs]
    numbers: dict[str, dict[str, int]] = {}
    texts: list[Settings] = []
    for run in runs:
        texts.append({})
        for name, fingerprint in run.fingerprints.items():
            seen = numbers.setdefault(name, {})
            texts[-1][name] = f"text {seen.setdefault(fingerprint, len(seen) + 1)}"
    return texts


def about_texts(runs: Sequence[Summary]) -> str:
    """Says why the hyperparameters that are text cannot be compared. Empty where they can, or are none."""
    keys = {run.fingerprint_key_id for run in runs if run.fingerprints}
    if keys and any(run.fingerprint_key_id is None for run in runs):
        return "Hyperparameters that are text were not compared, since a run has not recorded them."
    if len(keys) > 1:
        return (
            "Hyperparameters that are text were not compared, since the runs had different keys for them. "
            "Give all runs the same LIGHTNING_GPUSTATS_KEY."
        )
    return ""
