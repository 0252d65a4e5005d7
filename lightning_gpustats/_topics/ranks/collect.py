"""How long this rank waits for the others, and for a free core."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.step import Step, StepBatch
from lightning_gpustats._core.totals import Totals
from lightning_gpustats._records.labels import BACKWARD_WAIT
from lightning_gpustats._records.ranks import WaitsOfRank
from lightning_gpustats._topics.ranks.collective_counts import CollectiveCounter
from lightning_gpustats._topics.ranks.fsdp_waits import FsdpWaitCollector
from lightning_gpustats._util import host
from lightning_gpustats._util.series import BoundedSeries

_MOST_STEPS = 64


def collectors(context: Context) -> list[Collector]:
    is_needed = context.options.times_phases and context.job.world_size > 1
    return (
        [WaitCollector(context), CollectiveCounter(context), FsdpWaitCollector(context)] if is_needed else []
    )


class _Starved(NamedTuple):
    own_s: float
    transport_s: float


class _Wait(NamedTuple):
    all_ms: float
    outside_backward_ms: float


class WaitCollector(Collector):
    """Times this rank's waits for the others.

    Every rank keeps the waits of the same steps, so that rank zero can tell who came last in each.
    """

    name = "the waits between ranks"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._waits = BoundedSeries[tuple[int, _Wait | None]](_MOST_STEPS)
        """By step. One that was not steady keeps its place with None, or the ranks would fall out of step."""
        self._steps_to_skip = 0
        self._starved_before: _Starved | None = None
        self._stolen = host.StolenTime()

    def on_steps(self, block: StepBatch) -> None:
        for step in block.steps:
            if step.is_steady and self._starved_before is None:
                self._starved_before = self._starved()
            if self._steps_to_skip:
                self._steps_to_skip -= 1
            else:
                self._waits.add((step.number, _wait_in(step)))
                self._steps_to_skip = self._waits.stride - 1

    def _starved(self) -> _Starved:
        transport_s = host.starved_of_threads_named_s("gloo")
        return _Starved(host.starved_of_all_threads_s() - transport_s + self._stolen.read(), transport_s)

    def _starved_since_warmup(self) -> _Starved:
        before = self._starved_before
        if before is None:
            return _Starved(0.0, 0.0)
        now = self._starved()
        return _Starved(max(0.0, now.own_s - before.own_s), max(0.0, now.transport_s - before.transport_s))

    def values(self, steady: Totals, warmup: Totals) -> Mapping[str, float]:
        wait_ms = _backward_wait_ms(steady)
        if wait_ms is None or not self.context.options.step_breakdown:
            return {}
        return {"time/backward_wait_ms": wait_ms}

    def evidence(self) -> Iterator[WaitsOfRank]:
        starved = self._starved_since_warmup()
        waits = {str(step): wait for step, wait in self._waits.items() if wait}
        yield WaitsOfRank(
            backward_wait_ms=_backward_wait_ms(self.context.ledger.steady.copy()),
            waits_ms={step: round(wait.all_ms, 2) for step, wait in waits.items()},
            rank_waits_ms={step: round(wait.outside_backward_ms, 2) for step, wait in waits.items()},
            starved_s=starved.own_s,
            transport_starved_s=starved.transport_s,
        )


def _wait_in(step: Step) -> _Wait | None:
    if not step.is_steady:
        return None
    outside_backward_ms = 1000 * step.seconds.get("rank_wait", 0.0)
    return _Wait(1000 * step.seconds.get(BACKWARD_WAIT, 0.0) + outside_backward_ms, outside_backward_ms)


def _backward_wait_ms(steady: Totals) -> float | None:
    """Returns the wait in backward in the mean step. None under a strategy that hides the wait."""
    if not steady.steps or BACKWARD_WAIT not in steady.seconds:
        return None
    return 1000 * steady.seconds[BACKWARD_WAIT] / steady.steps
