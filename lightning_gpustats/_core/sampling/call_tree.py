"""Sampled time by call path, in bounded memory."""

from collections.abc import Iterator, Sequence

from lightning_gpustats._records.stacks import Call
from lightning_gpustats._util import frames
from lightning_gpustats._util.frames import Frame, Line

Path = tuple[Line, ...]
"""Outermost first. It begins with the thread and perhaps a phase, which have a name and no file."""

_MOST_PATHS = 2000
_DEEPEST = 40
_LONGEST_NAME = 200
_MOST_CALLS = 300
_LEAST_SHARE = 0.001


def path_of(stack: Sequence[Frame], *roots: str) -> Path:
    """Returns a stack as a call path.

    Of the plumbing it keeps only the innermost frame, which tells what a line has called.
    """
    kept = [frame for frame in stack if not frames.is_plumbing(frame)]
    if stack and stack[0] not in kept[:1]:
        kept.insert(0, stack[0])
    del kept[_DEEPEST // 2 : -_DEEPEST // 2]  # The middle of a deep stack tells least.
    lines = [frame.line for frame in reversed(kept)]
    return (*(("", 0, root) for root in roots), *lines)


class CallTree:
    """Sampled time by call path. One thread adds, and any may take `records`."""

    def __init__(self) -> None:
        self._seconds: dict[Path, float] = {}

    def add(self, path: Path, seconds: float) -> None:
        if path not in self._seconds and len(self._seconds) >= _MOST_PATHS:
            self._seconds = _pruned(self._seconds, _MOST_PATHS // 2)
        self._seconds[path] = self._seconds.get(path, 0.0) + seconds

    def records(self, first_place: int = 0) -> tuple[Call, ...]:
        """Returns the largest calls, each after its caller. They are to follow `first_place` others."""
        totals = _with_callees(self._seconds.copy())
        least_s = _LEAST_SHARE * max(totals.values(), default=0.0)
        places: dict[Path, int] = {}
        calls: list[Call] = []
        for path in sorted(path for path in _largest(totals, _MOST_CALLS) if totals[path] >= least_s):
            places[path] = first_place + len(calls)
            file, line, name = path[-1]
            seconds = round(totals[path], 4)
            if len(path) == 1:
                calls.append(Call(None, seconds, thread=name))
            else:
                shown_file = frames.shown(file)[-_LONGEST_NAME:]
                calls.append(Call(places[path[:-1]], seconds, name[:_LONGEST_NAME], shown_file, line))
        return tuple(calls)


def _callers(path: Path) -> Iterator[Path]:
    """Yields the path itself, and then each shorter one."""
    return (path[:length] for length in range(len(path), 0, -1))


def _with_callees(seconds: dict[Path, float]) -> dict[Path, float]:
    totals: dict[Path, float] = {}
    for path, span in seconds.items():
        for caller in _callers(path):
            totals[caller] = totals.get(caller, 0.0) + span
    return totals


def _largest(totals: dict[Path, float], most: int) -> set[Path]:
    """Returns the paths with the most time.

    No call takes longer than its caller, so each of these has its caller among them.
    """
    return set(sorted(totals, key=lambda path: (-totals[path], len(path)))[:most])


def _pruned(seconds: dict[Path, float], most: int) -> dict[Path, float]:
    """Keeps the largest paths.

    The time of a small call stays with its caller. That of a thread too small to keep is dropped.
    """
    kept = _largest(_with_callees(seconds), most)
    pruned: dict[Path, float] = {}
    for path, span in seconds.items():
        if caller := next(filter(kept.__contains__, _callers(path)), None):
            pruned[caller] = pruned.get(caller, 0.0) + span
    return pruned
