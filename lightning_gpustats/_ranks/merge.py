"""Holds one source's readings on rank zero until every rank has got as far."""

import time
from collections.abc import Iterator, Set

from lightning_gpustats._ranks.labels import CardValues

# A slow driver's answer is charted up to 10 s late.
PATIENCE_S = 12.0
_MAX_WAITING = 1024


class Merger:
    def __init__(self) -> None:
        self.merged_step = -1
        self.delay_s = 0.0
        """How long the last step waited for its last rank."""
        self.waiting: dict[int, tuple[float, dict[int, CardValues]]] = {}
        self._reached: dict[int, int] = {}
        self._silent: set[int] = set()

    def add(self, rank: int, step: int, cards: CardValues) -> None:
        if step > self._reached.get(rank, -1):
            self._reached[rank] = step
            self._silent.discard(rank)
        if step > self.merged_step:
            self.waiting.setdefault(step, (time.monotonic(), {}))[1][rank] = cards

    def take(self, awaited: Set[int]) -> Iterator[tuple[int, list[CardValues]]]:
        """In order. A rank that has passed a step had nothing there: ranks may disagree on stopping."""
        for step in sorted(self.waiting):
            since, by_rank = self.waiting[step]
            self.delay_s = time.monotonic() - since
            behind = {rank for rank in awaited - self._silent if self._reached.get(rank, -1) < step}
            if behind and self.delay_s < PATIENCE_S and len(self.waiting) < _MAX_WAITING:
                return
            self._silent |= behind
            self.merged_step = step
            del self.waiting[step]
            yield step, [by_rank[rank] for rank in sorted(by_rank)]
