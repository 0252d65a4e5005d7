"""Turns the paths that a user names into files to read."""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from lightning_gpustats._traces.blocks import GZIP_MAGIC
from lightning_gpustats._traces.errors import UnreadableTrace

_SUFFIXES = (".json", ".gz")
_SEARCH_DEPTH = 4
_START_BYTES = 2**16
_SIGN_OF_TRACE = re.compile(rb'"(?:traceEvents|schemaVersion)"\s*:')


class TracePath(NamedTuple):
    """One path that the user named."""

    path: Path
    levels: list[list[Path]]
    """The files that may be traces: first a folder's own, then those one level below it, and so on."""
    is_folder: bool


def find(paths: Iterable[str | Path]) -> list[TracePath]:
    """Lists the traces at these paths. A mistyped one raises UnreadableTrace, before any long read."""
    sources = []
    for typed in paths:
        try:
            sources.append(_source(Path(typed).expanduser()))
        except (OSError, RuntimeError) as error:  # The second is for "~nobody".
            raise UnreadableTrace(f"cannot read {typed}: {error}") from None
    return sources


def has_trace(typed: str) -> bool:
    """Tells whether the path is a file that begins like a trace, or a folder with one. It reads little."""
    try:
        (source,) = find([typed])
    except UnreadableTrace:
        return False
    return any(_begins_like_a_trace(path) for level in source.levels for path in level)


def _begins_like_a_trace(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
        if start.startswith(GZIP_MAGIC):
            start = zlib.decompressobj(wbits=31).decompress(start, _START_BYTES)  # 31 stands for gzip.
    except (OSError, zlib.error):
        return False
    return bool(_SIGN_OF_TRACE.search(start))


def _source(path: Path) -> TracePath:
    if path.is_file():
        return TracePath(path, [[path]], is_folder=False)
    if path.is_dir():
        levels = [_candidates(path, depth) for depth in range(_SEARCH_DEPTH)]
        return TracePath(path, levels, is_folder=True)
    reason = "it is not a regular file" if path.exists() else "no such file or folder"
    raise UnreadableTrace(f"cannot read {path}: {reason}")


def _candidates(folder: Path, depth: int) -> list[Path]:
    found = folder.glob("*/" * depth + "[!.]*")
    return sorted((path for path in found if path.name.endswith(_SUFFIXES) and path.is_file()), key=_in_order)


def _in_order(path: Path) -> str:
    """Puts worker2 before worker10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
