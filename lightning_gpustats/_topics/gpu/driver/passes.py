"""Which passes may be brief. Each driver call hands the GIL back and forth, so a fast loop makes fewer."""

import math

from lightning_gpustats._util.counters import MIN_SPAN_S

FIRST_FULL_PASSES = 16
"""By then even a short run has its evidence for the rules."""


class PassSchedule:
    """Plans the passes over the driver.

    A pass is full whenever the counters could give a rate. There is one pass at a time.
    """

    def __init__(self) -> None:
        self.last_was_brief = False
        self._full_passes = 0
        self._baseline_at = -math.inf
        self._full_due_at = -math.inf

    def is_brief(self, now: float) -> bool:
        return now < self._full_due_at and self._full_passes > FIRST_FULL_PASSES

    def note(self, *, brief: bool, asked_at: float, answered_at: float) -> None:
        self.last_was_brief = brief
        if brief:
            return
        self._full_passes += 1
        # A counter keeps its baseline until it has given a rate, and so does this.
        if answered_at - self._baseline_at >= MIN_SPAN_S:
            self._baseline_at = answered_at
            self._full_due_at = asked_at + MIN_SPAN_S
