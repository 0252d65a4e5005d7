"""How far the host runs ahead of the GPU at the tape's marks, and the lines at which the GPU stands idle."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter
from statistics import median

from lightning_gpustats._core.step import Block
from lightning_gpustats._records import stacks
from lightning_gpustats._records.labels import COMPUTE

MOST_STEPS = 300
LONGEST_S = 600.0
"""The two clocks drift apart, so leads are read only early in a run."""
_DRIFT = 2e-5
_CAUGHT_UP_S = 0.001


class Leads:
    """The smallest difference between the two clocks that was ever seen counts as a lead of zero."""

    def __init__(self) -> None:
        self.steps = 0
        self._device_s = 0.0
        self._least_s = float("inf")
        self._first_at: float | None = None
        self._last_at = 0.0
        self._leads_s = defaultdict[str, list[float]](list)
        """By phase, at the end of each of its stretches."""
        self._host_s = defaultdict[str, float](float)

    @property
    def is_done(self) -> bool:
        return self.steps >= MOST_STEPS or self._last_at - (self._first_at or 0.0) > LONGEST_S

    def follow(self, block: Block) -> list[float]:
        """The lead at each of the block's marks."""
        if not block.times:
            return []
        if self._first_at is None:
            self._first_at = self._last_at = block.times[0]
        reached_s = list(accumulate(block.spans, initial=self._device_s))[1:]
        self._device_s = reached_s[-1]
        ahead_s = [device_s - host_at for device_s, host_at in zip(reached_s, block.times, strict=True)]
        self._least_s = min(self._least_s + _DRIFT * (block.times[-1] - self._last_at), *ahead_s)
        leads_s = [each - self._least_s for each in ahead_s]
        if block.steps and all(map(attrgetter("is_steady"), block.steps)):
            self._note(block, leads_s)
        self._last_at = block.times[-1]
        return leads_s

    def _note(self, block: Block, leads_s: list[float]) -> None:
        self.steps += len(block.steps)
        began = (self._last_at, *block.times)
        for label, began_at, ended_at, lead_s in zip(block.labels, began, block.times, leads_s, strict=False):
            if label in COMPUTE:
                self._leads_s[label].append(lead_s)
                self._host_s[label] += ended_at - began_at

    def leads_ms(self) -> dict[str, float]:
        return {phase: round(1000 * median(leads), 3) for phase, leads in self._leads_s.copy().items()}

    def host_ms(self) -> dict[str, float]:
        return {
            phase: round(1000 * span / max(1, self.steps), 3) for phase, span in self._host_s.copy().items()
        }


def idle_ones(kinds: Sequence[str], lead_at_end_s: float) -> list[bool]:
    """For each sample of one stretch, in order: whether the host worked by itself while the GPU had nothing.

    A sync empties the GPU's queue, so host work after one idles it. Host work before one was hidden, since
    the host still had to wait. With no sync, the GPU ran dry if the host ends the stretch with no lead.
    """
    syncs = [place for place, kind in enumerate(kinds) if kind == stacks.SYNCS]
    if not syncs and lead_at_end_s >= _CAUGHT_UP_S:
        return [False] * len(kinds)
    first = max(syncs, default=0)
    return [
        place >= first and kind in (stacks.ON_HOST, stacks.FREES_CACHE) for place, kind in enumerate(kinds)
    ]
