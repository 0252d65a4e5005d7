from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._topics.throughput.flops import CountedFlops, GivenFlops
from lightning_gpustats._topics.throughput.precision import PrecisionCollector
from lightning_gpustats._topics.throughput.rates import RateCollector
from lightning_gpustats._topics.throughput.remaining import RemainingCollector
from lightning_gpustats._topics.throughput.tokens import TokenCollector


def collectors(context: Context) -> list[Collector]:
    if not context.options.times_phases:
        return []
    flops = CountedFlops(context) if context.options.flops == "count" else GivenFlops(context)
    precision = PrecisionCollector(context)
    rates = RateCollector(context, flops, precision)
    return [TokenCollector(context), precision, flops, rates, RemainingCollector(context)]
