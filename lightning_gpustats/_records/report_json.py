"""A summary as the text of gpustats.json."""

import json
from typing import TypeVar

import msgspec

from lightning_gpustats._records import codec
from lightning_gpustats._records.report import FORMAT, Summary

S = TypeVar("S", bound=Summary)

MAX_BYTES = 16 * 2**20
_MOST_RANKS_TO_INDENT = 64
_RANK_DETAILS = (
    *("seconds", "sections_ms", "other_s", "waits_ms", "hotspots", "loaders", "collections", "compiles"),
    *("gpu_memory", "host_memory", "memory", "pids"),
)


class UnreadableReport(Exception):
    """The message is one line for the user."""


def to_json(summary: Summary) -> str:
    """Strict JSON, in ASCII. Where it would be too large to read back, only rank zero keeps its details."""
    values = codec.to_plain(summary)
    text = json.dumps(values)
    if len(summary.ranks) <= _MOST_RANKS_TO_INDENT:
        text = msgspec.json.format(text, indent=1)  # json's own indenting is ten times as slow.
    if len(text) >= MAX_BYTES:
        for rank in values["ranks"][1:]:
            for name in _RANK_DETAILS:
                del rank[name]
        text = json.dumps(values, separators=(",", ":"))
    return text + "\n"


def from_json(kind: type[S], data: bytes) -> S:
    """Raises UnreadableReport."""
    if len(data) > MAX_BYTES:
        raise UnreadableReport("it is larger than 16 MiB")
    if not data.strip():
        raise UnreadableReport("it is empty")
    try:
        values = json.loads(data)  # Given bytes, this tells UTF-8, a BOM and UTF-16 apart.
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
