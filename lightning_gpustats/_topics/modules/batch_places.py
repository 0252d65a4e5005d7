"""Chooses which of a step's batches to time, where gradients accumulate."""

import math

_MOST_IN_STEP = 4
_GOLDEN_SHARE = 0.618
"""Strides of this share of a circle leave no large gap, however few of them are taken."""


class BatchPlaces:
    """Goes round the places in a step, so that none is timed again before all have been.

    Tasks may take turns within a step, so neither its first batch nor a few neighbours stand for the rest.
    """

    def __init__(self) -> None:
        self.taken = 0

    def take(self, wanted: int, batches_in_step: int) -> set[int]:
        """Returns the next places, counted from a step's first batch."""
        strides = [stride for stride in range(batches_in_step) if math.gcd(stride, batches_in_step) == 1]
        stride = min(strides, key=lambda each: abs(each - _GOLDEN_SHARE * batches_in_step))
        first = self.taken
        self.taken += min(wanted, _MOST_IN_STEP, batches_in_step)
        return {turn * stride % batches_in_step for turn in range(first, self.taken)}
