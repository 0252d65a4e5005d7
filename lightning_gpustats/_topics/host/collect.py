from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._topics.host.process import ProcessCollector
from lightning_gpustats._topics.host.settings import SettingsCollector


def collectors(context: Context) -> list[Collector]:
    return [SettingsCollector(context), ProcessCollector(context)]
