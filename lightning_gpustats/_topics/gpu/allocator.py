"""The memory that torch's own allocator holds, charted under its card."""

from lightning_gpustats._core import cuda
from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._topics.gpu.cards import Cards


class AllocatorCollector(Collector):
    name = "torch's allocator"

    def __init__(self, context: Context, cards: Cards) -> None:
        super().__init__(context)
        self._cards = cards
        self._sent_step: int | None = None

    def prepare(self, step: int, in_s: float) -> None:
        if self.context.job.world_size > 1:  # It has to reach rank zero by then.
            self.request(step)

    def request(self, step: int) -> None:
        context = self.context
        uuid = self._cards.own_uuid
        if step == self._sent_step or uuid is None or "allocator" not in context.options.groups:
            return
        self._sent_step = step
        context.channel.send(
            "allocator", step, {uuid: cuda.allocator_mib(context.job.device, context.notices)}
        )
