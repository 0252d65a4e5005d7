"""The memory that torch's own allocator holds, charted under its card."""

from lightning_gpustats._probes import cuda
from lightning_gpustats._probes.gpu import GpuProbe
from lightning_gpustats._probes.probe import Context, Probe


class AllocatorProbe(Probe):
    name = "torch's allocator"

    def __init__(self, context: Context, gpu: GpuProbe) -> None:
        super().__init__(context)
        self._gpu = gpu
        self._sent_step: int | None = None

    def prepare(self, step: int, in_s: float) -> None:
        if self.context.job.world_size > 1:  # It has to reach rank zero by then.
            self.request(step)

    def request(self, step: int) -> None:
        if (
            step != self._sent_step
            and "allocator" in self.context.options.groups
            and (own := self._gpu.own_uuid)
        ):
            self._sent_step = step
            self.context.channel.send("allocator", step, {own: cuda.allocator_mib(self.context)})
