"""Shortens names that are shown together, and keeps what tells each from the others."""

import re
from collections import Counter
from collections.abc import Sequence

_GAP = "..."
_MOST_LEAD_IN = 6
"""How far back a kept part may reach, to begin with a whole word."""
_SHORTEST_PART = 8


def shorten(names: Sequence[str], width: int) -> list[str]:
    """Returns names of at most `width` characters. Those that differed still do."""
    short = {name: _shorten(name, names, width) for name in names}
    uses = Counter(short.values())
    for place, (name, text) in enumerate(short.items(), 1):
        if uses[text] > 1:  # They differ in more places than there is room for.
            short[name] = f"{text[: width - len(f' #{place}')]} #{place}"
    return [short[name] for name in names]


def _shorten(name: str, names: Sequence[str], width: int) -> str:
    """Keeps the name's start, and the places where it parts from the names that start like it."""
    if len(name) <= width:
        return name
    forks = sorted({_shared_count([name, other]) for other in names if other != name})
    if not forks or forks[-1] < width - len(_GAP):
        return name[: width - len(_GAP)] + _GAP
    most_parts = max(2, width // (_SHORTEST_PART + len(_GAP)))
    starts = [0, *[_word_start(name, fork) for fork in forks if fork >= _SHORTEST_PART][1 - most_parts :]]
    size = width // len(starts) - len(_GAP)
    text = ""
    end = 0
    for start in starts:
        start = min(start, len(name) - size)
        text += _GAP if start > end else ""
        text += name[max(start, end) : start + size]
        end = start + size
    return text + _GAP * (end < len(name))


def _word_start(name: str, place: int) -> int:
    lead_in = re.search(r"[^\W_]*$", name[max(0, place - _MOST_LEAD_IN) : place])
    return place - len(lead_in[0]) if lead_in else place


def without_shared_folders(paths: Sequence[str], width: int) -> list[str]:
    """Drops the folders with which all paths begin and end, where any is longer than `width`."""
    if len(set(paths)) < 2 or max(map(len, paths)) <= width:
        return list(paths)
    parts = [path.split("/") for path in paths]
    spare = min(map(len, parts)) - 1
    first = min(spare, _shared_count(parts))
    last = min(spare - first, _shared_count([each[::-1] for each in parts]))
    before = f"{_GAP}/" if first else ""
    after = f"/{_GAP}" if last else ""
    return [before + "/".join(each[first : len(each) - last]) + after for each in parts]


def _shared_count(rows: Sequence[Sequence[str]]) -> int:
    """Returns how many items, or characters, all the rows begin with."""
    columns = enumerate(zip(*rows, strict=False))
    return next((place for place, column in columns if len(set(column)) > 1), min(map(len, rows)))
