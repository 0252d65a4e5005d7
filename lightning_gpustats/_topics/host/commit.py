"""Reads the git commit of the user's code from the repository's files, with no subprocess."""

import os
import re
import sys
from itertools import islice
from pathlib import Path

from lightning_gpustats._util.signals import ignoring

_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_DIGITS = 12
_MOST_PACKED_REFS = 100_000


def checked_out() -> str | None:
    """Returns the commit of the repository that holds the script, or else the current folder."""
    with ignoring(OSError, ValueError, RuntimeError):
        for start in (*_script_folders(), Path.cwd()):
            for folder in (start, *start.parents):
                if os.path.exists(folder / ".git"):
                    return _head_of(folder / ".git")
    return None


def _script_folders() -> list[Path]:
    """Returns none for an installed launcher, which may lie in the repository of pyenv or Homebrew."""
    script = getattr(sys.modules.get("__main__"), "__dict__", {}).get("__file__")
    if type(script) is not str:
        return []
    folder = Path(script).absolute().parent
    is_installed = "site-packages" in folder.parts or folder.name in ("bin", "Scripts")
    is_pythons = folder.is_relative_to(os.path.dirname(os.__file__))
    return [] if is_installed or is_pythons else [folder]


def _head_of(git: Path) -> str | None:
    if git.is_file():  # In a worktree or a submodule, it names the real folder.
        git = git.parent / _first_line(git).removeprefix("gitdir: ")
    head = _first_line(git / "HEAD")
    if head.startswith("ref: refs/"):
        shared = git / _first_line(git / "commondir")
        ref = head.removeprefix("ref: ")
        head = _first_line(shared / ref) or _packed(shared / "packed-refs", ref)
    return head[:_DIGITS] if _HASH.fullmatch(head) else None


def _first_line(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8") as file:
        return file.readline(4096).strip()


def _packed(path: Path, ref: str) -> str:
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8", errors="replace") as file:
        lines = (line for line in islice(file, _MOST_PACKED_REFS) if line.endswith(f" {ref}\n"))
        return next(lines, "").partition(" ")[0]
