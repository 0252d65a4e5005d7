"""Shortens the names of runs, and keeps what tells them apart."""

import re
from collections.abc import Sequence

_WORDS = re.compile(r"[^\W_]+(?:\.\d+)?|[\W_]")
_CUT = "~"


def of(names: Sequence[str], width: int) -> list[str]:
    """Words that all the names have go first. What is still too long loses its start."""
    if max(map(len, names), default=0) <= width:
        return list(names)
    words = [_WORDS.findall(name) for name in names]
    shared = set(words[0]).intersection(*words) if len(set(names)) > 1 else set()
    short = [_without(own, shared) or name for name, own in zip(names, words, strict=True)]
    if len(set(short)) < len(set(names)):  # They differ only in the order of their words.
        short = list(names)
    return [_cut(name, short, width) for name in short]


def _without(words: list[str], shared: set[str]) -> str:
    """Each run of shared words becomes one mark. A single separator stays."""
    marked = "".join(_CUT if word in shared and word.isalnum() else word for word in words)
    return re.sub(rf"[\W_]*{_CUT}[\W_]*", _CUT, marked).strip(_CUT)


def _cut(name: str, names: Sequence[str], width: int) -> str:
    """Keeps its end, or else the part where it first differs from the names that end alike."""
    if len(name) <= width:
        return name
    end = name[1 - width :]
    alike = [other for other in names if other.endswith(end)]
    if len(set(alike)) == 1:
        return _CUT + end
    same_at = [len(set(letters)) == 1 for letters in zip(*alike, strict=False)]
    start = max(0, [*same_at, False].index(False) - width // 4)
    return _CUT + name[start : start + width - 2] + _CUT
