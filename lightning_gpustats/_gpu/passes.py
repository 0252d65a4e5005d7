"""Which passes may be brief. Each driver call hands the GIL back and forth, so a fast loop makes fewer."""

import math

from lightning_gpustats._gpu.counters import MIN_SPAN_S

# By then even a short run has its evidence for the rules.
FIRST_FULL_PASSES = 16


class PassSchedule:
    """A pass is full whenever the counters could give a rate. There is one pass at a time."""

    def __init__(self) -> None:
        self.last_was_brief = False
        self._full_passes = 0
        self._baseline_at = self._due_at = -math.inf

    def is_brief(self, now: float) -> bool:
        return now < self._due_at and self._full_passes > FIRST_FULL_PASSES

    def note(self, *, brief: bool, asked_at: float, answered_at: float) -> None:
        self.last_was_brief = brief
        if brief:
            return
        self._full_passes += 1
        # As in Counter, which keeps its baseline till then.
        if answered_at - self._baseline_at >= MIN_SPAN_S:
            self._baseline_at, self._due_at = answered_at, asked_at + MIN_SPAN_S
