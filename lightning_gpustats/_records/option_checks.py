"""Checks for the options. Each takes a name and a value as people type it, and returns the tidy value.

A wrong value raises a ValueError that says what would be right.
"""

import difflib
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real

_NUMBER = re.compile(r"\s*(\d+\.?\d*|\.\d+)(e[+-]?\d+)?\s*", re.IGNORECASE)
_UUID = re.compile(r"(GPU-|MIG-)[0-9a-z/-]+|[0-9a-f]{8}[0-9a-f-]*", re.IGNORECASE)
_MOST_GPUS_TO_LIST = 16


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns a sentence with a leading space, or nothing where no choice is near."""
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def flag(option: str, typed: object) -> bool:
    if typed not in (True, False):
        raise ValueError(f"{option}: {typed!r} is not one of True, False.")
    return bool(typed)


def choice(option: str, typed: object, choices: Sequence[str]) -> str:
    word = str(typed).strip().lower().replace("_", "-")
    if word not in choices:
        hint = did_you_mean(word, choices, cutoff=0.4)
        raise ValueError(f"{option}: {typed!r} is not one of {', '.join(choices)}.{hint}")
    return word


def above_zero(option: str, typed: object) -> float:
    value = _as_number(typed)
    if not value > 0:
        raise ValueError(f"{option}: {typed!r} is not a number above 0, or None.")
    return value


def zero_or_more(option: str, typed: object) -> float:
    value = _as_number(typed)
    if not value >= 0:
        raise ValueError(f"{option}: {typed!r} is not a number of 0 or more, or None.")
    return value


def flops(option: str, typed: object) -> object:
    if callable(typed):
        return typed
    if str(typed).strip().lower() == "count":
        return "count"
    value = _as_number(typed)
    if not value > 0:
        raise ValueError(f"{option}: {typed!r} is not a number above 0, a function, 'count', or None.")
    return value


def on_hang(option: str, typed: object) -> object:
    return typed if callable(typed) else choice(option, typed, ("warn", "abort"))


def _as_number(typed: object) -> float:
    """Returns the number, or NaN for whatever is no finite one.

    Text counts, since YAML reads 1e12 as text.
    """
    is_text = isinstance(typed, str) and _NUMBER.fullmatch(typed)
    is_number = isinstance(typed, Real) and not isinstance(typed, bool)
    if not (is_text or is_number):
        return math.nan
    value = float(str(typed))
    return value if math.isfinite(value) else math.nan


def whole_number(option: str, typed: object) -> int:
    if not isinstance(typed, int) or isinstance(typed, bool) or typed < 0:
        raise ValueError(f"{option}: {typed!r} is not a whole number of 0 or more.")
    return typed


def path(option: str, typed: object) -> str | None:
    if not isinstance(typed, str | os.PathLike):
        raise ValueError(f"{option}: {typed!r} is not a path, or None.")
    return os.fsdecode(typed) or None


def items(option: str, typed: object) -> list[object]:
    """Returns the items of a list, or of a string with commas. The strings in a list may have commas too."""
    if isinstance(typed, str):
        return re.findall(r"[^\s,;\[\]()'\"]+", typed)
    if not isinstance(typed, Iterable) or isinstance(typed, Mapping | bytes):
        raise ValueError(f"{option}: {typed!r} is not a list, or a string with commas.")
    found: list[object] = []
    for item in typed:
        found += items(option, item) if isinstance(item, str) else [item]
    return found


def devices(option: str, typed: object) -> tuple[int | str, ...]:
    """Checks the devices: nvidia-smi's indices and UUIDs, or "all" alone."""
    if re.fullmatch(r"\s*-?\d+\s*", str(typed)):
        raise ValueError(_why_no_bare_number(typed))
    chosen = tuple(dict.fromkeys(map(_device, items(option, typed))))
    if not chosen:
        raise ValueError("devices is empty. Leave it out for the trainer's GPUs.")
    return ("all",) if "all" in chosen else chosen


def _why_no_bare_number(typed: object) -> str:
    number = int(str(typed))
    as_count = '"all" for all'
    if 0 < number <= _MOST_GPUS_TO_LIST:
        as_count = f"{list(range(number))} for the first {number}"
    return (
        f"devices={typed!r} is ambiguous: Lightning reads a number as a count. "
        f"Write devices=[{max(number, 0)}] for that one GPU, or devices={as_count}."
    )


def _device(typed: object) -> int | str:
    word = str(typed).strip()
    if re.fullmatch(r"\d{1,4}", word):
        return int(word)
    if _UUID.fullmatch(word):
        return word
    if word.lower() == "all":
        return "all"
    raise ValueError(
        f"devices: {typed!r} is not an index as nvidia-smi shows it, a UUID (GPU-...) or 'all'."
        f"{did_you_mean(word.lower(), ['all'])} Leave devices out for the trainer's GPUs."
    )
