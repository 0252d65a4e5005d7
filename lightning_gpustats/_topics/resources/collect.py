"""Reads each resource by the clock, so through start-up and evaluation too."""

from collections.abc import Iterator

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._records.resources import ResourcesOfRank
from lightning_gpustats._topics.resources.busy_threads import BusyThreadsGauge
from lightning_gpustats._topics.resources.gauges import Gauge, HostMemory, Threads, WorkersMemory
from lightning_gpustats._topics.resources.loss import LossCollector
from lightning_gpustats._topics.resources.open_files import OpenFilesGauge
from lightning_gpustats._util.clock import CpuAllowance, Deadline

_SHARE_OF_A_CORE = 0.001
"""For each gauge, once it has used up its allowance."""
_GROWTH_BETWEEN_SAVES = 1.1


def collectors(context: Context) -> list[Collector]:
    has_loss = context.options.report and context.job.stage == "fit"
    return [ResourceCollector(context), LossCollector(context)] if has_loss else [ResourceCollector(context)]


class ResourceCollector(Collector):
    """Follows the host's resources.

    The GPU's memory is not among its gauges: only the training thread may ask torch's allocator.
    """

    name = "the resources"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._open_files = OpenFilesGauge(context)
        self._busy_threads = BusyThreadsGauge(context)
        self._quick: list[Gauge] = [HostMemory(context), Threads(context), self._open_files]
        gauges = [*self._quick, WorkersMemory(context), self._busy_threads]
        self._allowances = {gauge: CpuAllowance(gauge.allowance_s, _SHARE_OF_A_CORE) for gauge in gauges}
        self._saved_peaks: dict[str, float] = {}
        self._fingerprint: object = None

    def start(self) -> None:
        self._open_files.keep_spares()
        for gauge in self._quick:
            self._read(gauge)
        self.context.tape.pause_listeners.append(self._open_files.on_pause)

    def tick(self) -> None:
        for gauge, allowance in self._allowances.items():
            if gauge.timing.is_due() and allowance.is_left():
                with allowance:
                    self._read(gauge)
        self._save_if_higher()

    def _read(self, gauge: Gauge) -> None:
        with self.guard:
            gauge.read()

    def _save_if_higher(self) -> None:
        """Has the report saved at a new height.

        A job that is killed for what it holds must have left word of that.
        """
        if self.context.job.stage != "fit":
            return
        resources = self.context.resources
        fingerprint = resources.fingerprint()
        if fingerprint == self._fingerprint:
            return
        self._fingerprint = fingerprint
        for name, resource in resources.records().items():
            is_news = resource.peak > _GROWTH_BETWEEN_SAVES * self._saved_peaks.get(name, 0.0)
            if is_news and (resource.surge or resource.is_near_limit or resource.has_grown_much(name)):
                self._saved_peaks[name] = resource.peak
                self.context.shared.save_report_now()

    def evidence(self) -> Iterator[ResourcesOfRank]:
        yield ResourcesOfRank(
            resources=self.context.resources.records(),
            open_files=self._open_files.record(),
            busy_threads=self._busy_threads.record,
        )

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        self._open_files.end(error)
        for gauge in self._quick:
            self._read(gauge)
