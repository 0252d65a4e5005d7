"""Checks the monitor's options, and accepts them as people type them."""

import difflib
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from lightning_gpustats._records.keys import METRICS

GPU_SWITCHES = ("memory_utilization", "gpu_utilization", "fan_speed", "temperature")
GROUPS = (*dict.fromkeys(m.group for m in METRICS if m.group and m.group not in GPU_SWITCHES), "host")
BACKENDS = ("auto", "nvml", "nvidia-smi")
MAX_SERIES = 8
SWITCHES = {
    "memory_utilization": True,
    "gpu_utilization": True,
    "intra_step_time": False,
    "inter_step_time": False,
    "fan_speed": False,
    "temperature": False,
    "step_breakdown": True,
}
DEFAULTS = {
    **SWITCHES,
    **dict.fromkeys(("devices", "nvidia_smi_path", "log_every_n_steps", "per_device", "hang_after_s")),
    **dict.fromkeys(("flops", "peak_tflops", "price_per_gpu_hour")),
    "stats": ("power", "throttling", "allocator", "host"),
    "backend": "auto",
    "report": True,
    "legacy_names": False,
    "strict": False,
    "stacks": True,
}


@dataclass(frozen=True)
class Options:
    groups: frozenset[str]
    """The switches that are on, and the groups of `stats`."""
    devices: tuple[int | str, ...] | None
    backend: str
    nvidia_smi_path: str | None
    log_every_n_steps: int | None
    per_device: bool | None
    report: bool
    legacy_names: bool
    strict: bool
    stacks: bool = True
    hang_after_s: float | None = None
    flops: float | str | None = None
    peak_tflops: float | None = None
    price_per_gpu_hour: float | None = None

    @property
    def times_batches(self) -> bool:
        return not self.groups.isdisjoint(("intra_step_time", "inter_step_time"))

    @property
    def times_phases(self) -> bool:
        return self.report or "step_breakdown" in self.groups

    def charts_each_of(self, job_gpus: int) -> bool:
        return job_gpus <= MAX_SERIES if self.per_device is None else self.per_device


def parse(**given: object) -> Options:
    """Raises ValueError for a wrong value, and TypeError for a wrong name."""
    for name in given.keys() - DEFAULTS.keys():
        nearest = difflib.get_close_matches(name, DEFAULTS, n=1)
        raise TypeError(f"there is no option {name!r}." + "".join(f" Did you mean {n!r}?" for n in nearest))
    typed = {**DEFAULTS, **given}
    counts_flops = str(typed["flops"]).strip().lower() == "count"
    return Options(
        groups=groups(typed["stats"], {name: typed[name] for name in SWITCHES}),
        devices=devices(typed["devices"]),
        backend=choice("backend", typed["backend"], BACKENDS),
        nvidia_smi_path=path(typed["nvidia_smi_path"]),
        log_every_n_steps=interval(typed["log_every_n_steps"]),
        per_device=None if typed["per_device"] is None else flag("per_device", typed["per_device"]),
        hang_after_s=amount("hang_after_s", typed["hang_after_s"], may_be_zero=True),
        flops="count" if counts_flops else amount("flops", typed["flops"], besides=", 'count'"),
        peak_tflops=amount("peak_tflops", typed["peak_tflops"]),
        price_per_gpu_hour=amount("price_per_gpu_hour", typed["price_per_gpu_hour"], may_be_zero=True),
        **{name: flag(name, typed[name]) for name in ("report", "legacy_names", "strict", "stacks")},
    )


def amount(option: str, typed: object, *, may_be_zero: bool = False, besides: str = "") -> float | None:
    if typed is None:
        return None
    # YAML reads 1e12 as text.
    is_text = isinstance(typed, str) and re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)(e[+-]?\d+)?\s*", typed, re.I)
    if is_text or (isinstance(typed, Real) and not isinstance(typed, bool)):
        value = float(str(typed))
        if math.isfinite(value) and (value > 0 or (may_be_zero and value == 0)):
            return value
    least = "of 0 or more" if may_be_zero else "above 0"
    raise ValueError(f"{option}: {typed!r} is not a number {least}{besides}, or None.")


def choice(option: str, typed: object, choices: Sequence[str]) -> str:
    word = str(typed).strip().lower().replace("_", "-")
    if word in choices:
        return word
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0.4)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"{option}: {typed!r} is not one of {', '.join(choices)}.{hint}")


def flag(option: str, value: object) -> bool:
    if value not in (True, False):
        raise ValueError(f"{option}: {value!r} is not one of True, False.")
    return bool(value)


def groups(stats: object, switches: Mapping[str, object]) -> frozenset[str]:
    chosen = {name for name, value in switches.items() if flag(name, value)}
    for typed in _items("stats", stats):
        if (switch := str(typed).lower()) in switches:
            raise ValueError(
                f"stats: {typed!r} is a switch, so pass {switch}=True. The groups are {', '.join(GROUPS)}."
            )
        group = choice("stats", typed, (*GROUPS, "all"))
        chosen.update(GROUPS if group == "all" else [group])
    return frozenset(chosen)


def devices(typed: object) -> tuple[int | str, ...] | None:
    if typed is None:
        return None
    if re.fullmatch(r"\s*-?\d+\s*", str(typed)):
        number = int(str(typed))
        as_count = f"{list(range(number))} for the first {number}" if 0 < number <= 16 else '"all" for all'
        raise ValueError(
            f"devices={typed!r} is ambiguous: Lightning reads a number as a count. "
            f"Write devices=[{max(number, 0)}] for that one GPU, or devices={as_count}."
        )
    chosen = tuple(dict.fromkeys(map(_device, _items("devices", typed))))
    if not chosen:
        raise ValueError("devices is empty. Leave it out for the trainer's GPUs.")
    return ("all",) if "all" in chosen else chosen


def _device(typed: object) -> int | str:
    word = str(typed).strip()
    if re.fullmatch(r"\d{1,4}", word):
        return int(word)
    if re.fullmatch(r"(GPU-|MIG-)[0-9a-z/-]+|[0-9a-f]{8}[0-9a-f-]*", word, re.IGNORECASE):
        return word
    if word.lower() == "all":
        return "all"
    hint = " Did you mean 'all'?" if difflib.get_close_matches(word.lower(), ["all"]) else ""
    raise ValueError(
        f"devices: {typed!r} is not an index as nvidia-smi shows it, a UUID (GPU-...) or 'all'.{hint} "
        "Leave devices out for the trainer's GPUs."
    )


def interval(typed: object) -> int | None:
    if typed is None or (isinstance(typed, int) and not isinstance(typed, bool) and typed >= 0):
        return typed
    raise ValueError(f"log_every_n_steps: {typed!r} is not a whole number of 0 or more, or None.")


def path(typed: object) -> str | None:
    if typed is None or isinstance(typed, str | os.PathLike):
        return os.fsdecode(typed) if typed else None
    raise ValueError(f"nvidia_smi_path: {typed!r} is not a path, or None.")


def _items(option: str, typed: object) -> list[object]:
    if isinstance(typed, str):
        return re.findall(r"[^\s,;\[\]()'\"]+", typed)
    if isinstance(typed, Iterable) and not isinstance(typed, Mapping | bytes):
        return [
            part for item in typed for part in (_items(option, item) if isinstance(item, str) else [item])
        ]
    raise ValueError(f"{option}: {typed!r} is not a list, or a string with commas.")
