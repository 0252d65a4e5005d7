"""The process, the settings that explain its speed, and the job that it belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Setting = bool | int | float | str | None
Settings = dict[str, Setting]

_JSON_TYPES = (bool, int, float, type(None))


@dataclass(frozen=True)
class SecretText:
    """A setting of which only a fingerprint may be stored."""

    text: str = field(repr=False)


def as_settings(values: Mapping[str, Any]) -> Settings:
    """Makes values fit to store. Whatever JSON has no type for becomes text."""
    return {name: value if type(value) in _JSON_TYPES else str(value) for name, value in values.items()}


@dataclass(frozen=True)
class Job:
    kind: str
    """One of "ray_tune", "nni" or "slurm"."""
    id: str
    gpus_requested: float | None = None


@dataclass(frozen=True, kw_only=True)
class HostOfRank:
    host: str = ""
    pids: tuple[int, ...] = ()
    """Its own, then its workers'."""
    compute_cores: float | None = None
    """How many cores its threads kept busy during forward, backward and the optimizer."""
    loading_cores: float | None = None
    """How much of a core the training thread needed while it fetched batches."""
    saving_cores: float | None = None
    """The same, while it wrote checkpoints."""


@dataclass(frozen=True, kw_only=True)
class SettingsOfRun:
    settings: Settings = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    """By name, a keyed hash of each hyperparameter that is text."""
    fingerprint_key_id: str | None = None
    """Only fingerprints under one key can be compared. Empty where there are none. None before 0.4.0."""
    jobs: tuple[Job, ...] = ()
    """Innermost first: a tuner's trial may run inside a SLURM job."""
    tracker_runs: dict[str, str] = field(default_factory=dict)
    """The run's id in "wandb" or "mlflow"."""
