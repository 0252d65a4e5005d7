"""Holds one source's readings on rank zero until every rank has got as far."""

import time
from collections.abc import Iterator, Set
from typing import NamedTuple

from lightning_gpustats._core.ranks.labels import CardValues

PATIENCE_S = 12.0
"""How long a step waits for a rank. A slow driver's answer is charted up to 10 s late."""
_MOST_WAITING = 1024


class _WaitingStep(NamedTuple):
    since: float
    by_rank: dict[int, CardValues]


class Merger:
    def __init__(self) -> None:
        self.merged_step = -1
        self.delay_s = 0.0
        """How long the last step waited for its last rank."""
        self.waiting: dict[int, _WaitingStep] = {}
        self._reached_step: dict[int, int] = {}
        self._given_up_on: set[int] = set()

    def add(self, rank: int, step: int, cards: CardValues) -> None:
        if step > self._reached_step.get(rank, -1):
            self._reached_step[rank] = step
            self._given_up_on.discard(rank)
        if step > self.merged_step:
            self.waiting.setdefault(step, _WaitingStep(time.monotonic(), {})).by_rank[rank] = cards

    def take(self, awaited: Set[int]) -> Iterator[tuple[int, list[CardValues]]]:
        """Yields the steps that are ready, in order, each with the ranks' readings.

        A rank that has passed a step had nothing there: ranks may disagree on which step stops the run.
        """
        for step in sorted(self.waiting):
            since, by_rank = self.waiting[step]
            self.delay_s = time.monotonic() - since
            behind = {rank for rank in awaited - self._given_up_on if self._reached_step.get(rank, -1) < step}
            if behind and self.delay_s < PATIENCE_S and len(self.waiting) < _MOST_WAITING:
                return
            self._given_up_on |= behind
            self.merged_step = step
            del self.waiting[step]
            yield step, [by_rank[rank] for rank in sorted(by_rank)]
