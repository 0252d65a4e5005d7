"""Looks for reports below a folder, through links too, and says where it gave up."""

import os
from collections import deque
from collections.abc import Callable
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from lightning_gpustats._outputs.locations import number_of

DEEPEST = 12
MOST_ENTRIES_OF_FOLDER = 20_000
"""A folder with more is a data set."""
MOST_ENTRIES = 500_000
_NEVER_HOLD_RUNS = frozenset((".git", "__pycache__", "node_modules", "site-packages"))

OnSkip = Callable[[str, str], object]
"""Is given a folder that was not searched, or not to its end, and the reason."""


def reports_below(fs: Any, top: str, on_skip: OnSkip) -> list[str]:
    if not isinstance(fs, LocalFileSystem):
        return [path for path in fs.find(top) if number_of(path)]
    reports = []
    entries_left = MOST_ENTRIES
    seen = set()
    # Links come last, so that a run that can be reached in both ways has its real name.
    folders = deque([(top, 1)])
    links: deque[tuple[str, int]] = deque()
    while folders or links:
        folder, depth = (folders or links).popleft()
        real_path = os.path.realpath(folder)
        if real_path in seen:
            continue
        seen.add(real_path)
        if depth > DEEPEST or entries_left <= 0:
            on_skip(folder, "it lies too deep" if entries_left > 0 else "there are too many files before it")
            continue
        entries = _entries_of(folder, on_skip)
        entries_left -= len(entries)
        for entry in entries:
            path = f"{folder.rstrip('/')}/{entry.name}"
            if number_of(path):
                reports.append(path)
            elif entry.name not in _NEVER_HOLD_RUNS and _is_folder(entry):
                (links if entry.is_symlink() else folders).append((path, depth + 1))
    return reports


def _entries_of(folder: str, on_skip: OnSkip) -> list[os.DirEntry[str]]:
    entries: list[os.DirEntry[str]] = []
    try:
        with os.scandir(folder) as listing:
            for entry in listing:
                if len(entries) == MOST_ENTRIES_OF_FOLDER:
                    on_skip(folder, f"it has more than {MOST_ENTRIES_OF_FOLDER:,} entries")
                    break
                entries.append(entry)
    except OSError as error:
        on_skip(folder, str(error.strerror).lower())
    return entries


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that leads in a circle.
        return False
