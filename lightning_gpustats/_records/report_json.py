"""A summary as the text of gpustats.json."""

import json
from typing import Any, TypeVar

import msgspec

from lightning_gpustats._records import codec
from lightning_gpustats._records.report import FORMAT, Summary
from lightning_gpustats._util.errors import BadInput

S = TypeVar("S", bound=Summary)

MAX_BYTES = 16 * 2**20
_MOST_CONTAINERS = 600_000
"""Lists and objects. Each takes some 100 bytes once it is decoded, and as few as 3 in a file."""
_MOST_RANKS_TO_INDENT = 64
_ESSENTIALS_OF_RANK = ("phases_ms", "throughput", "crash")
"""Its other lists and objects are details."""
_SIGNIFICANT_DIGITS = 5


class UnreadableReport(BadInput):
    pass


def to_json(summary: Summary) -> str:
    """Returns strict JSON, in ASCII. One too large to read back loses details until it is not."""
    values = codec.to_plain(summary)
    text = json.dumps(values)
    if len(summary.ranks) <= _MOST_RANKS_TO_INDENT:
        text = msgspec.json.format(text, indent=1)  # json's own indenting is ten times as slow.
    text += "\n"
    if has_size_of_report(text.encode()):
        return text
    values["ranks"][1:] = map(_essentials_of_rank, values["ranks"][1:])
    values["gpus"][1:] = map(_short, values["gpus"][1:])
    while not has_size_of_report((text := _compact(values)).encode()) and _halve_the_ranks(values):
        pass
    return text


def _compact(values: dict[str, Any]) -> str:
    return json.dumps(values, separators=(",", ":")) + "\n"


def _essentials_of_rank(rank: dict[str, Any]) -> dict[str, Any]:
    details = [name for name, value in rank.items() if isinstance(value, list | dict)]
    return _short({name: rank[name] for name in rank if name in _ESSENTIALS_OF_RANK or name not in details})


def _short(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a record without its nulls, which are the defaults, and with fewer digits."""
    short = {}
    for name, value in record.items():
        if isinstance(value, dict):
            short[name] = _short(value)
        elif isinstance(value, float):
            short[name] = float(f"{value:.{_SIGNIFICANT_DIGITS}g}")  # type: ignore[assignment]
        elif value is not None:
            short[name] = value
    return short


def _halve_the_ranks(values: dict[str, Any]) -> bool:
    """Leaves out half of the ranks, but those that a finding names. Tells whether any could be left out."""
    named = {finding["rank"] for finding in values["findings"]}
    ranks = [rank for place, rank in enumerate(values["ranks"]) if place % 2 == 0 or rank["rank"] in named]
    left_out = len(values["ranks"]) - len(ranks)
    cards = {rank.get("gpu") for rank in ranks}
    values["ranks"] = ranks
    values["gpus"] = [gpu for gpu in values["gpus"] if gpu["uuid"] in cards]
    values["unlisted_ranks"] += left_out
    return left_out > 0


def has_size_of_report(data: bytes) -> bool:
    return len(data) <= MAX_BYTES and data.count(b"[") + data.count(b"{") <= _MOST_CONTAINERS


def from_json(kind: type[S], data: bytes) -> S:
    """Reads a report of that kind, or raises UnreadableReport."""
    if len(data) > MAX_BYTES:
        raise UnreadableReport("it is larger than 16 MiB")
    if not data.strip():
        raise UnreadableReport("it is empty")
    if not has_size_of_report(data):
        raise UnreadableReport("it has too many lists and objects, or is nested too deeply, to be a report")
    try:
        values = json.loads(data)  # Given bytes, this tells UTF-8, a BOM and UTF-16 apart.
    except MemoryError:
        raise UnreadableReport("it needs more memory than this process may use") from None
    except RecursionError:
        raise UnreadableReport("it is nested too deeply to be a report") from None
    except ValueError as error:
        raise UnreadableReport(f"it is cut off, or is not JSON ({error})") from None
    if not isinstance(values, dict) or type(values.get("format")) is not int or values["format"] < 1:
        raise UnreadableReport("it is not a lightning-gpustats report")
    if values["format"] > FORMAT:
        raise UnreadableReport(f"it has format {values['format']}; upgrade lightning-gpustats to read it")
    if isinstance(values.get("settings"), dict):  # 0.1.0 wrote Infinity and NaN as numbers.
        values["settings"] = codec.plain_settings(values["settings"])
    try:
        return codec.from_plain(kind, values)
    except ValueError as error:
        raise UnreadableReport(f"it is damaged, or is not a lightning-gpustats report ({error})") from None
