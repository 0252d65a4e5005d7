"""Works out the labels of the moves that an adapter has put off in a light step."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

Entered = tuple[str | None, str]
"""An `enter` that has not been left: its key, and the label to go back to."""


@dataclass(frozen=True, eq=False)
class Move:
    """A call of the tape's `enter` or `leave`. It is hashed by identity, which is quick."""

    key: str
    label: str | None = None
    leaves: bool = False


class Outcome(NamedTuple):
    """The result of a row of moves."""

    ended: Sequence[str]
    """The label that each of its marks ends."""
    places_a_mark: Sequence[bool]
    """For each move."""
    label: str
    entered: Sequence[Entered]


@functools.lru_cache(maxsize=64)
def outcome_of(label: str, entered_before: tuple[Entered, ...], moves: tuple[Move, ...]) -> Outcome:
    """Works out the labels of these moves. Most steps make the same moves, so this seldom runs."""
    entered = list(entered_before)
    ended = []
    places_a_mark = []
    for move in moves:
        following = move.label
        if not move.leaves:
            entered.append((move.key, label))
        elif any(key == move.key for key, _ in entered):
            left = None
            while left != move.key:
                left, following = entered.pop()
        places_a_mark.append(following not in (None, label))
        if following and following != label:
            ended.append(label)
            label = following
    return Outcome(tuple(ended), tuple(places_a_mark), label, tuple(entered))
