"""The memory that torch's own allocator holds: its charts, its exact peak, and its cap."""

from collections.abc import Iterator

from lightning_gpustats._core import cuda
from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._records.gpu import GpuOfRank
from lightning_gpustats._topics.gpu.cards import Cards
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.units import MIB


class AllocatorCollector(Collector):
    name = "torch's allocator"

    def __init__(self, context: Context, cards: Cards) -> None:
        super().__init__(context)
        self._cards = cards
        self._sent_step: int | None = None
        self._earlier_peak_mib: float | None = None
        """torch's peak as the run began. It counts from the start of the process, and we never reset it."""
        self._freed_mib = 0.0
        self._cap_mib: float | None = None

    def start(self) -> None:
        self._read_with_cap()

    def meet_device(self) -> None:
        self._read_with_cap()

    def prepare(self, step: int, in_s: float, step_s: float) -> None:
        if self.context.job.world_size > 1:  # It has to reach rank zero by then.
            self.request(step)

    def request(self, step: int) -> None:
        context = self.context
        uuid = self._cards.own_uuid
        if step == self._sent_step or uuid is None or "allocator" not in context.options.groups:
            return
        self._sent_step = step
        context.channel.send("allocator", step, {uuid: self._read()})

    def _read(self) -> dict[str, float]:
        """Returns the values to chart, and follows the reserve."""
        stats = cuda.allocator_statistics(self.context.job.device, self.context.notices)
        if stats:
            reserved = stats["reserved_bytes"]["all"]
            self._follow_reserve(*(reserved.get(name, 0) / MIB for name in ("current", "peak", "freed")))
        return cuda.as_charted(stats)

    def _follow_reserve(self, now_mib: float, torchs_peak_mib: float, freed_mib: float) -> None:
        if self._earlier_peak_mib is None:
            self._earlier_peak_mib = torchs_peak_mib
            self._freed_mib = freed_mib
        peak_mib = torchs_peak_mib
        if torchs_peak_mib == self._earlier_peak_mib:
            # Since the last reading it held no more than it holds now and has given back.
            peak_mib = min(torchs_peak_mib, now_mib + freed_mib - self._freed_mib)
        self._freed_mib = freed_mib
        reserve = self._cards.reserve
        reserve.now_mib = now_mib
        reserve.peak_mib = max(reserve.peak_mib, peak_mib)

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        self._read_with_cap()

    def _read_with_cap(self) -> None:
        if self._read():
            self._cap_mib = cuda.allocator_cap_mib(self.context.job.device)

    def evidence(self) -> Iterator[GpuOfRank]:
        yield GpuOfRank(reserved_peak_mib=self._cards.reserve.peak_mib or None, gpu_cap_mib=self._cap_mib)
