from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._topics.stacks.lines import LineCollector


def collectors(context: Context) -> list[Collector]:
    options = context.options
    return [LineCollector(context)] if options.times_phases and options.stacks else []
