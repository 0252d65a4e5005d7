"""gpustats.json: naming, writing and finding it, on any file system that fsspec knows."""

import json
import os
import posixpath
import re
import sys
import tarfile
import uuid
import zipfile
from contextlib import suppress
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_gpustats._outputs.summary import Summary
from lightning_gpustats._records import report
from lightning_gpustats._records.report_json import MAX_BYTES, UnreadableReport, from_json, to_json

_NAME = re.compile(r"gpustats(?:-(\d+))?\.json")
_SEARCH_DEPTH = 4
_ARCHIVES = ("zip", "tar")
_COLONS = "\ue000"
"""Hides "::" from fsspec, which takes it for a chain of file systems."""


class ReportFile:
    """One file in a folder that other runs may share. Each write replaces the one before. Blocks."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._name: str | None = None
        self._run_id = ""

    def write(self, summary: report.Summary) -> str:
        """Whole or not at all. Returns the path."""
        fs, folder = _locate(self._folder)
        data = to_json(summary).encode()
        fs.makedirs(folder, exist_ok=True)
        # On a store that cannot claim a name, the run that finds another's report in its file moves on.
        if self._name is None or _is_another_runs(fs, f"{folder}/{self._name}", self._run_id):
            self._name = _write_new(fs, folder, data)
        else:
            _put(fs, f"{folder}/{self._name}", data, claim=False)
        self._run_id = summary.run_id
        return os.path.join(self._folder, self._name)


def _locate(location: str) -> tuple[Any, str]:
    """The file system and the path on it. "::" is part of a name, unless it joins protocols."""
    protocol, *rest = location.split("://")
    is_chain = len(rest) > 1 or (rest and ("::" in protocol or protocol in _ARCHIVES))
    fs, path = fsspec.core.url_to_fs(location if is_chain else location.replace("::", _COLONS))
    fs.invalidate_cache()  # Other processes write here too.
    return fs, path.replace(_COLONS, "::")


def _write_new(fs: Any, folder: str, data: bytes) -> str:
    """Under the first number after those that the folder has. Returns the name."""
    number = 0
    with suppress(FileNotFoundError):  # An object store has no empty folders.
        number = max(map(_number, fs.ls(folder, detail=False)), default=0)
    while True:
        number += 1
        name = "gpustats.json" if number == 1 else f"gpustats-{number}.json"
        with suppress(FileExistsError):
            _put(fs, f"{folder}/{name}", data, claim=True)
            return name


def _put(fs: Any, path: str, data: bytes, *, claim: bool) -> None:
    """With `claim`, raises FileExistsError where the name is taken."""
    is_local = isinstance(fs, LocalFileSystem)
    if claim and not is_local:
        try:
            fs.pipe_file(path, data, mode="create")
            return
        except FileExistsError:
            raise
        except (OSError, TypeError, ValueError, NotImplementedError):
            pass  # An older fsspec, or a store with no conditional write.
    if fs.async_impl:  # An object store shows an object only once it is whole.
        fs.pipe_file(path, data)
        return
    draft = f"{posixpath.dirname(path)}/.gpustats-{uuid.uuid4().hex}.tmp"
    try:
        fs.pipe_file(draft, data)
        if not is_local:
            fs.mv(draft, path)
        elif claim:
            _link(draft, path)
        else:
            os.replace(draft, path)
    finally:
        with suppress(OSError):
            fs.rm_file(draft)


def _link(draft: str, path: str) -> None:
    """Raises FileExistsError where the name is taken."""
    try:
        os.link(draft, path)
    except OSError:  # Without hard links, an empty file holds the name for an instant.
        open(path, "x").close()
        os.replace(draft, path)


def _is_another_runs(fs: Any, path: str, run_id: str) -> bool:
    try:
        return json.dumps(run_id).encode() not in fs.cat_file(path)
    except FileNotFoundError:
        return False


def _number(path: str) -> int:
    """1 for gpustats.json, 2 for gpustats-2.json, and 0 for any other file."""
    match = _NAME.fullmatch(posixpath.basename(path))
    return int(match[1] or 1) if match else 0


def read(location: str) -> Summary:
    """The report in this file, or the latest fit in or below this folder. Raises UnreadableReport."""
    path = location  # An error names the path that was reached last.
    try:
        fs, path = _locate(location)
        candidates = _newest_first(fs, path) if fs.isdir(path) else [path]
        latest = None
        for path in candidates:
            with fs.open(path, "rb") as file:
                summary = from_json(Summary, file.read(MAX_BYTES + 1))
            if summary.stage == "fit":
                return summary
            latest = latest or summary
        if latest is None:
            raise UnreadableReport("the folder holds no gpustats.json")
    except FileNotFoundError:
        raise UnreadableReport(f"cannot read {location}: no such file or folder") from None
    except _reading_errors() as error:
        raise UnreadableReport(f"cannot read {path}: {error}") from None
    return latest


def _reading_errors() -> tuple[type[Exception], ...]:
    """Beyond OSError: an unknown protocol, a missing package, a bad chain or archive, and no credentials."""
    of_s3 = getattr(sys.modules.get("botocore.exceptions"), "BotoCoreError", OSError)
    of_archives = zipfile.BadZipFile, tarfile.TarError
    return UnreadableReport, OSError, ValueError, ImportError, TypeError, *of_archives, of_s3


def _newest_first(fs: Any, folder: str) -> list[str]:
    """The folder's own reports; failing those, all that lie below it."""
    if own := [path for path in fs.ls(folder, detail=False) if _number(path)]:
        return sorted(own, key=_number, reverse=True)
    below = [path for path in fs.find(folder, maxdepth=_SEARCH_DEPTH) if _number(path)]
    return sorted(below, key=lambda path: (fs.modified(path), len(path), path), reverse=True)
