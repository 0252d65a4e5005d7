"""The monitor's options. Each is declared here once, with its type, default, check and help."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property, partial
from typing import Any, cast

from lightning_gpustats._records import option_checks as checks
from lightning_gpustats._records.metrics import METRICS

BACKENDS = ("auto", "nvml", "nvidia-smi")
SWITCHES = (
    *("memory_utilization", "gpu_utilization", "fan_speed", "temperature"),
    *("intra_step_time", "inter_step_time", "step_breakdown"),
)
"""The options that each turn a group of charts on."""
GROUPS = (*dict.fromkeys(m.group for m in METRICS if m.group and m.group not in SWITCHES), "host")
"""The further groups, which `stats` lists."""
_MOST_SERIES = 8


def _option(default: object, check: Callable[[str, object], object], text: str) -> Any:
    """Declares an option. Where the default is None, a None needs no check."""
    return field(default=default, metadata={"check": check, "help": text})


def _check_stats(option: str, typed: object) -> tuple[str, ...]:
    groups: list[str] = []
    for item in checks.items(option, typed):
        switch = str(item).lower()
        if switch in SWITCHES:
            raise ValueError(
                f"stats: {item!r} is a switch, so pass {switch}=True. The groups are {', '.join(GROUPS)}."
            )
        group = checks.choice(option, item, (*GROUPS, "all"))
        groups += GROUPS if group == "all" else [group]
    return tuple(dict.fromkeys(groups))


@dataclass(frozen=True)
class Options:
    """The annotations say what may be typed. A wrong value raises ValueError, and the rest are made tidy."""

    memory_utilization: bool = _option(
        True, checks.flag, "Chart memory used and free (MiB), and the share of time that it was busy."
    )
    gpu_utilization: bool = _option(True, checks.flag, "Chart the share of time in which a kernel ran.")
    intra_step_time: bool = _option(
        False, checks.flag, "Chart the time from a batch's start to its end (ms)."
    )
    inter_step_time: bool = _option(False, checks.flag, "Chart the time between batches (ms).")
    fan_speed: bool = _option(False, checks.flag, "Chart the fan's speed.")
    temperature: bool = _option(False, checks.flag, "Chart the GPU's and its memory's temperature.")
    _: KW_ONLY
    stats: str | Sequence[str] = _option(
        ("power", "throttling", "allocator", "host"),
        _check_stats,
        f'The groups to chart: {", ".join(GROUPS)}, or "all".',
    )
    # A bare int is refused. It is named here so that LightningCLI lets it through to our message.
    devices: Sequence[int | str] | int | str | None = _option(
        None,
        checks.devices,
        """A list of nvidia-smi's indices or of UUIDs, or "all". None reads the trainer's GPUs.""",
    )
    backend: str = _option(
        "auto",
        partial(checks.choice, choices=BACKENDS),
        '"nvml", "nvidia-smi", or "auto" for NVML with nvidia-smi as the fallback.',
    )
    nvidia_smi_path: str | os.PathLike[str] | None = _option(
        None, checks.path, "Where to look for nvidia-smi first."
    )
    log_every_n_steps: int | None = _option(
        None, checks.whole_number, "Steps between points. None takes the trainer's."
    )
    per_device: bool | None = _option(
        None, checks.flag, "Whether each GPU has its own series. None means while the job has 8 or fewer."
    )
    step_breakdown: bool = _option(True, checks.flag, "Chart the step time and its phases (ms).")
    report: bool = _option(
        True, checks.flag, "Print the verdict at the end of a run, and write gpustats.json."
    )
    legacy_names: bool = _option(
        False, checks.flag, "Use the keys of the GPUStatsMonitor that Lightning removed in 1.7."
    )
    strict: bool = _option(
        False,
        checks.flag,
        "Raise MisconfigurationException at the start where there is no GPU, driver or logger.",
    )
    stacks: bool = _option(
        True,
        checks.flag,
        "Sample Python stacks, in DataLoader workers too, to name the lines that cost time.",
    )
    modules: bool = _option(True, checks.flag, "Time the model's parts, in a few steps.")
    hang_after_s: float | None = _option(
        None,
        checks.zero_or_more,
        "Seconds without progress that mean a hang. None learns it from the run, and 0 is off.",
    )
    on_hang: str | Callable[[Any], object] = _option(
        "warn",
        checks.on_hang,
        '"warn", "abort" to save the report and end the job, or a function that gets the summary.',
    )
    trace_steps: int = _option(
        0, checks.whole_number, "Record this many steady steps with torch.profiler, and explain them."
    )
    flops: float | str | Callable[[Any], float] | None = _option(
        None,
        checks.flops,
        """One batch's FLOPs, a function of the batch, or "count". None takes flops_per_batch.""",
    )
    peak_tflops: float | None = _option(
        None, checks.above_zero, "The card's dense peak, for MFU. None looks the card up."
    )
    price_per_gpu_hour: float | None = _option(
        None, checks.zero_or_more, "In any currency. It adds the cost to the report."
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            typed = getattr(self, option.name)
            if typed is not None or option.default is not None:
                object.__setattr__(self, option.name, option.metadata["check"](option.name, typed))
        if self.hang_after_s == 0 and self.on_hang != "warn":
            raise ValueError("on_hang needs the hang watch, which hang_after_s=0 turns off.")

    def as_dict(self) -> dict[str, object]:
        """Returns the options by name.

        Unlike dataclasses.asdict, it does not copy a function's owner, which may be the model.
        """
        return {option.name: getattr(self, option.name) for option in fields(self)}

    @cached_property
    def groups(self) -> frozenset[str]:
        """All that is charted: the switches that are on, and the groups of `stats`."""
        return frozenset(self.stats) | {switch for switch in SWITCHES if getattr(self, switch)}

    @property
    def chosen_devices(self) -> tuple[int | str, ...]:
        """The GPUs that the user has named. Empty for the GPUs that the job trains on."""
        return cast("tuple[int | str, ...]", self.devices or ())

    @property
    def smi_path(self) -> str | None:
        return cast("str | None", self.nvidia_smi_path)

    @property
    def times_batches(self) -> bool:
        return self.intra_step_time or self.inter_step_time

    @property
    def times_phases(self) -> bool:
        return self.report or self.step_breakdown

    def charts_each_of(self, job_gpus: int) -> bool:
        """Tells whether each of a job's GPUs gets a series of its own."""
        return job_gpus <= _MOST_SERIES if self.per_device is None else self.per_device


def refuse_unknown_names(given: Mapping[str, object]) -> None:
    """Raises a TypeError that suggests the nearest option."""
    names = [option.name for option in fields(Options)]
    for name in given:
        if name not in names:
            raise TypeError(f"there is no option {name!r}.{checks.did_you_mean(name, names)}")


def as_docstring() -> str:
    """Returns the "Args" section that help() and LightningCLI's --help show."""
    lines = [f"    {option.name}: {option.metadata['help']}" for option in fields(Options)]
    return "\n".join(["Args:", *lines])
