"""Tells the work without gradients that belongs to a loop's forward from a validation."""

import sys
from traceback import walk_stack

from lightning_gpustats._util import frames

_USUAL_STREAK = 8
"""A teacher runs in every batch. Work that skips some may be a validation, however often it comes."""

_Line = tuple[str, int]


class NoGradLines:
    """The lines that switch gradients off, and in how many batches in a row each has."""

    def __init__(self) -> None:
        self._batches = 0
        self._streaks: dict[_Line, int] = {}
        self._in_this_batch: set[_Line] = set()

    def is_callers_line_usual(self) -> bool:
        line = _callers_line()
        self._in_this_batch.add(line)
        return self._streaks.get(line, 0) >= min(self._batches, _USUAL_STREAK)

    def end_batch(self) -> None:
        self._batches += 1
        if self._in_this_batch or self._streaks:
            self._streaks = {line: self._streaks.get(line, 0) + 1 for line in self._in_this_batch}
            self._in_this_batch = set()


def _callers_line() -> _Line:
    for frame, number in walk_stack(sys._getframe(1)):
        file = frame.f_code.co_filename
        if frames.author_of(file, frame.f_globals.get("__name__", "")) != frames.PLUMBING:
            return file, number
    return "", 0
