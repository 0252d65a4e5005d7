"""Counts the collectives that each label starts. A rank's wait for those is hidden in that label's time."""

from collections.abc import Iterator

from lightning_gpustats._core.collector import DONE, Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._core.tape import WARMUP_STEPS
from lightning_gpustats._core.totals import new_sums
from lightning_gpustats._private_api import distributed, tensors
from lightning_gpustats._records.labels import BACKWARD_WAIT, OUTSIDE_STEPS
from lightning_gpustats._records.ranks import WaitsOfRank


class CollectiveCounter(Collector):
    name = "where the ranks meet"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._so_far = 0
        self._by_label = new_sums()
        self._first_batch = 0
        self._for_buffers = 0
        """DDP sends these as a forward begins. A wait there is for work that other labels show."""

    def probe(self, probe: Probe) -> bool | None:
        """Starts to count collectives.

        It goes on through all later steps, since one rare collective is enough to hide a wait.
        """
        if probe.steps_before <= WARMUP_STEPS:
            return None
        so_far = distributed.collectives_so_far()
        if so_far is None or self.context.job.stage != "fit":
            return DONE
        self._so_far = so_far
        self._first_batch = self.context.tape.batches
        with tensors.hidden():
            for model in self.context.job.loop.ddp_models():
                self._for_buffers += len({buffer.dtype for buffer in model.buffers()})
        self.context.tape.listen(self._count)
        return DONE

    def _count(self, ended: str) -> None:
        with self.guard:
            so_far = distributed.collectives_so_far() or self._so_far
            if so_far > self._so_far and not ended.startswith(OUTSIDE_STEPS):
                self._by_label[ended] += so_far - self._so_far
            self._so_far = so_far

    def evidence(self) -> Iterator[WaitsOfRank]:
        tape = self.context.tape
        by_label = self._by_label.copy()
        by_label["forward"] -= self._for_buffers * (tape.batches - self._first_batch + 1)
        timed = {"rank_wait", BACKWARD_WAIT}
        if BACKWARD_WAIT in self.context.ledger.steady.seconds:
            timed.add("backward")
        steps = max(1, tape.steps - WARMUP_STEPS - 1)
        yield WaitsOfRank(
            collectives={
                label: round(count / steps, 3)
                for label, count in by_label.items()
                if count > 0 and label not in timed
            }
        )
