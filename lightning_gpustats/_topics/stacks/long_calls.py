"""Follows the long C calls that hold the GIL, and tells where a look has probably missed one.

Such a call can be seen only as it returns. Where a third thread, such as a progress bar's, gets the GIL
first, the watched one may run on, and the look that stands for the whole call finds it at a later line.
"""

import threading

from lightning_gpustats._core.totals import new_sums
from lightning_gpustats._util import host

LATE_SAMPLES = 4
"""A look that stands for this many samples was kept waiting for the GIL."""
MOST_RIVALS = 6
"""Other threads that want the GIL too. Each makes about one look in 20 miss the call."""


class LongCalls:
    """For the sampler's thread."""

    def __init__(self, watched_thread: int) -> None:
        self.seconds = new_sums()
        """By line of the budget."""
        self._watched_thread = watched_thread
        self._cpu_s_by_thread: dict[int | None, float] = {}

    def is_in_doubt(self, line: str, seconds: float, samples: int) -> bool:
        """Notes a look, and tells whether so many threads woke during it that its line cannot be trusted."""
        is_late = samples >= LATE_SAMPLES
        if is_late:
            self.seconds[line] += seconds
        elif not self._cpu_s_by_thread:  # Most runs have no late look, and are spared the reading.
            return False
        before = self._cpu_s_by_thread
        self._cpu_s_by_thread = self._read_cpu_s()
        rivals = sum(cpu_s > before.get(thread, 0.0) for thread, cpu_s in self._cpu_s_by_thread.items())
        return is_late and rivals > MOST_RIVALS

    def _read_cpu_s(self) -> dict[int | None, float]:
        not_rivals = (self._watched_thread, threading.get_ident())
        others = [each.native_id for each in threading.enumerate() if each.ident not in not_rivals]
        return {thread: host.cpu_s_of_thread(thread) for thread in others}
