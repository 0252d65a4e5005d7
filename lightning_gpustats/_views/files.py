"""gpustats.json: naming, writing and finding it, on any file system that fsspec knows."""

import dataclasses
import json
import os
import posixpath
import re
from contextlib import suppress
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_gpustats._records import decode
from lightning_gpustats._records.summary import FORMAT, Summary

MAX_BYTES = 16 * 2**20
_NAME = re.compile(r"gpustats(?:-(\d+))?\.json")
_SEARCH_DEPTH = 4
_MAX_RANKS_TO_INDENT = 64


class UnreadableReport(Exception):
    """The message is one line for the user."""


def to_json(summary: Summary) -> str:
    indent = 1 if len(summary.ranks) <= _MAX_RANKS_TO_INDENT else None
    return json.dumps(dataclasses.asdict(summary), indent=indent) + "\n"


def from_json(data: bytes) -> Summary:
    if len(data) > MAX_BYTES:
        raise UnreadableReport("it is larger than 16 MiB")
    if not data.strip():
        raise UnreadableReport("it is empty")
    try:
        value = json.loads(data)  # Given bytes, this tells UTF-8, a BOM and UTF-16 apart.
    except RecursionError:
        raise UnreadableReport("it is nested too deeply to be a report") from None
    except ValueError as error:
        raise UnreadableReport(f"it is cut off, or is not JSON ({error})") from None
    if not isinstance(value, dict) or type(value.get("format")) is not int or value["format"] < 1:
        raise UnreadableReport("it is not a lightning-gpustats report")
    if value["format"] > FORMAT:
        raise UnreadableReport(f"it has format {value['format']}; upgrade lightning-gpustats to read it")
    try:
        return decode.load(Summary, value)
    except ValueError as error:
        raise UnreadableReport(f"it is damaged, or is not a lightning-gpustats report ({error})") from None


class ReportFile:
    """One run's file in a folder that other runs may share. Blocks."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._name: str | None = None

    def write(self, summary: Summary) -> str:
        """Whole or not at all. Returns the path."""
        fs, folder = fsspec.core.url_to_fs(self._folder)
        fs.makedirs(folder, exist_ok=True)
        # Two runs that start together may pick one name. The one that finds the other's file moves on.
        if self._name is None or _is_another_runs(fs, f"{folder}/{self._name}", summary.run_id):
            number = max(map(_number, fs.ls(folder, detail=False)), default=0) + 1
            self._name = "gpustats.json" if number == 1 else f"gpustats-{number}.json"
        path, draft = f"{folder}/{self._name}", f"{folder}/.gpustats-{summary.run_id}.tmp"
        try:
            fs.pipe_file(draft, to_json(summary).encode())
            (os.replace if isinstance(fs, LocalFileSystem) else fs.mv)(draft, path)
        except OSError:
            with suppress(OSError):
                fs.rm_file(draft)
            raise
        return os.path.join(self._folder, self._name)


def _is_another_runs(fs: Any, path: str, run_id: str) -> bool:
    try:
        return run_id.encode() not in fs.cat_file(path)
    except FileNotFoundError:
        return False


def _number(path: str) -> int:
    """1 for gpustats.json, 2 for gpustats-2.json, and 0 for any other file."""
    match = _NAME.fullmatch(posixpath.basename(path))
    return int(match[1] or 1) if match else 0


def read(location: str) -> Summary:
    """The report in this file, or the latest fit in or below this folder."""
    path = location
    try:
        fs, path = fsspec.core.url_to_fs(location)
        latest = None
        for path in _newest_first(fs, path) if fs.isdir(path) else [path]:  # noqa: B020
            with fs.open(path, "rb") as file:
                summary = from_json(file.read(MAX_BYTES + 1))
            if summary.stage == "fit":
                return summary
            latest = latest or summary
        if latest is None:
            raise UnreadableReport("the folder holds no gpustats.json")
    except FileNotFoundError:
        raise UnreadableReport(f"cannot read {location}: no such file or folder") from None
    # The last two come from a protocol that fsspec does not know, or has no package for.
    except (UnreadableReport, OSError, ValueError, ImportError) as error:
        raise UnreadableReport(f"cannot read {path}: {error}") from None
    return latest


def _newest_first(fs: Any, folder: str) -> list[str]:
    """The folder's own reports; failing those, all that lie below it."""
    if own := [path for path in fs.ls(folder, detail=False) if _number(path)]:
        return sorted(own, key=_number, reverse=True)
    below = [path for path in fs.find(folder, maxdepth=_SEARCH_DEPTH) if _number(path)]
    return sorted(below, key=lambda path: (fs.modified(path), len(path), path), reverse=True)
