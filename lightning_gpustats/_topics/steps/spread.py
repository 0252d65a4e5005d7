"""How far steps differ from each other: their quantiles, their stalls, and bursts in the wait for data."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.step import Step, StepBatch
from lightning_gpustats._records.steps import StepsOfRank
from lightning_gpustats._util.stalls import BURST_FACTOR, StallDetector

_BINS_PER_E = 50
"""Steps are counted in bins on a log scale, so that a quantile is within 1% in bounded memory."""
_MOST_STALLS_OF_OTHER_RANKS = 4
"""They show who waited for whom. A job of a thousand ranks has no room for more."""


class SpreadCollector(Collector):
    name = "stalls"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._bins = Counter[int]()
        self._longest_s = 0.0
        self._data_waits = StallDetector(BURST_FACTOR)
        self._data_bursts_s = 0.0

    def on_steps(self, block: StepBatch) -> None:
        steady = [step for step in block.steps if step.is_steady]
        durations = [step.total_s for step in steady if step.total_s > 0]
        self._bins.update([round(_BINS_PER_E * math.log(seconds)) for seconds in durations])
        self._longest_s = max([self._longest_s, *durations])
        self._data_bursts_s += self._data_waits.learn(_waits_for_batches(steady))

    def evidence(self) -> Iterator[StepsOfRank]:
        stalls = self.context.ledger.stalls.tally()
        yield StepsOfRank(
            step_median_ms=self._quantile_ms(0.5),
            step_p99_ms=self._quantile_ms(0.99),
            step_max_ms=1000 * self._longest_s or None,
            stall_s=self._data_bursts_s,
            stalls=tuple(stalls.first[: _MOST_STALLS_OF_OTHER_RANKS if self.context.job.rank else None]),
            stalled_s=dict(stalls.seconds),
            stall_counts={label: int(count) for label, count in stalls.counts.items()},
        )

    def _quantile_ms(self, share: float) -> float | None:
        bins = sorted(dict(self._bins).items())
        if not bins:
            return None
        numbers, counts = zip(*bins, strict=True)
        place = numpy.searchsorted(numpy.cumsum(counts), share * sum(counts))
        return 1000 * min(math.exp(numbers[place] / _BINS_PER_E), self._longest_s)


def _waits_for_batches(steps: list[Step]) -> list[float]:
    """Returns each batch's wait. Bursts are counted by batch, since they average out in a step of many."""
    waits_s = []
    for step in steps:
        before_s = 0.0
        for so_far_s in (*step.data_so_far_s, step.seconds.get("data", 0.0)):
            waits_s.append(so_far_s - before_s)
            before_s = so_far_s
    return waits_s
