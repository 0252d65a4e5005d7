"""Learns how long the loop may stand still at each place before that counts as a hang."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from lightning_gpustats._core.context import Context
from lightning_gpustats._core.tape import WARMUP_STEPS
from lightning_gpustats._records import stacks
from lightning_gpustats._records.labels import (
    CHECKPOINT,
    OTHER,
    RESTART,
    VALIDATION,
    WARMUP,
    hook_of,
    line_of,
)
from lightning_gpustats._util import frames

LEAST_S = 60.0
FIRST_TIME_S = 600.0
"""For whatever has no usual time yet, and for a standstill in which the job still works."""
GAP_FACTOR = 10.0
"""The limit is at least this many times the longest pause of the same kind."""
_MOST_REMEMBERED = 512


class LoopPosition(NamedTuple):
    """Where the loop stands."""

    label: str
    activity: str
    calls: tuple[frames.Line, ...]
    """Those that are not torch's, Lightning's or Python's own, innermost first."""

    @classmethod
    def of(cls, label: str, activity: str, stack: Sequence[frames.Frame]) -> "LoopPosition":
        calls = [each.line for each in stack if not frames.is_plumbing(each)]
        return cls(label, activity, tuple(calls))

    @property
    def kinds(self) -> list[Hashable]:
        """The kinds of place that this is.

        A pause here is expected again wherever one of these fits. So one in warm-up carries over.
        """
        kinds: list[Hashable] = [line_of(self.label)]
        kinds += [(file, function) for file, _, function in self.calls[:1]]
        return [*kinds, stacks.LOADER] if self.activity.startswith(stacks.LOADER) else kinds


class Patience:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._longest_s: dict[Hashable, float] = {}
        """By a position's kinds."""
        self._paused_at: set[LoopPosition] = set()
        self._lines_passed: set[str] = set()

    def learn(self, position: LoopPosition, seconds: float) -> None:
        """Notes the length of a pause that has ended."""
        if len(self._paused_at) < _MOST_REMEMBERED:
            self._paused_at.add(position)
        for kind in position.kinds:
            if kind in self._longest_s or len(self._longest_s) < _MOST_REMEMBERED:
                self._longest_s[kind] = max(self._longest_s.get(kind, 0.0), seconds)

    def note_movement(self) -> None:
        paused_in = set(map(line_of, self._context.ledger.outside.copy()))
        self._lines_passed |= paused_in - {line_of(self._context.tape.label)}

    def learnt_s(self, position: LoopPosition) -> float:
        return GAP_FACTOR * max(self._longest_s.get(kind, 0.0) for kind in position.kinds)

    def is_first_time(self, position: LoopPosition) -> bool:
        line = line_of(position.label)
        if line == WARMUP or self._context.tape.steps < WARMUP_STEPS or position.activity == stacks.COMPILE:
            return True
        if line in (VALIDATION, CHECKPOINT) and line not in self._lines_passed:
            return True
        # A hook may do its slow work only in every thousandth step, or only as training ends.
        is_irregular = line == OTHER or hook_of(position.label) or position.label.endswith(RESTART)
        return bool(is_irregular) and position not in self._paused_at
