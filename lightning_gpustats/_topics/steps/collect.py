from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._topics.steps.host_lead import LeadCollector
from lightning_gpustats._topics.steps.phases import PhaseCollector
from lightning_gpustats._topics.steps.spread import SpreadCollector
from lightning_gpustats._topics.steps.timeline import TimelineCollector


def collectors(context: Context) -> list[Collector]:
    found: list[Collector] = [PhaseCollector(context)]
    if context.options.times_phases:
        found.append(SpreadCollector(context))
        found.append(LeadCollector(context))
        if context.job.rank == 0:
            found.append(TimelineCollector(context))
    return found
