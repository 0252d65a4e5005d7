from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._topics.gpu.allocator import AllocatorCollector
from lightning_gpustats._topics.gpu.readings import ReadingCollector


def collectors(context: Context) -> list[Collector]:
    readings = ReadingCollector(context)
    return [readings, AllocatorCollector(context, readings.cards)]
