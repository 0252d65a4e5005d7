"""Which rank has which card, what each card is called, and the keys that its values go under."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from lightning_gpustats._options import Options
from lightning_gpustats._records.keys import charted

CardValues = dict[str, dict[str, float]]
"""By card UUID, then by metric key."""


@dataclass(frozen=True)
class RankInfo:
    rank: int
    node: int
    local_rank: int
    cards: dict[str, int] = field(default_factory=dict)
    """The number that this rank gives each of its cards, by UUID."""


class GpuLabels:
    def __init__(self, options: Options, world_size: int, nodes: int) -> None:
        self.labels: dict[str, str] = {}
        """By UUID. Replaced whole, so that any thread may read it."""
        self._options = options
        self._metrics = {metric.key: metric for metric in charted(options.groups)}
        self._world_size = world_size
        self._nodes = nodes
        self._infos: dict[int, RankInfo] = {}
        self._keys: dict[str, dict[str, str]] = {}

    def register(self, infos: Iterable[RankInfo]) -> None:
        news = {info.rank: info for info in infos if self._infos.get(info.rank) != info}
        if news:
            self._infos.update(news)
            self.labels = self._name_cards()
            self._keys = {uuid: self._keys_of(label) for uuid, label in self.labels.items()}

    def _name_cards(self) -> dict[str, str]:
        infos = [self._infos[rank] for rank in sorted(self._infos)]
        holders: dict[tuple[int, int], str] = {}
        # Under SLURM or Ray each rank may see its own card alone, and call it cuda:0.
        clashing_nodes = {
            info.node
            for info in infos
            for uuid, number in info.cards.items()
            if holders.setdefault((info.node, number), uuid) != uuid
        }
        several_nodes = self._nodes > 1 or any(info.node for info in infos)
        labels: dict[str, str] = {}
        for info in infos:
            prefix = f"node{info.node}_" if several_nodes else ""
            for uuid, number in info.cards.items():
                labels.setdefault(
                    uuid, f"{prefix}gpu{info.local_rank if info.node in clashing_nodes else number}"
                )
        return labels

    def _keys_of(self, label: str) -> dict[str, str]:
        legacy_label = label.replace("gpu", "device_id: ")
        return {
            key: f"{legacy_label}/{m.legacy}" if m.legacy and self._options.legacy_names else f"{label}/{key}"
            for key, m in self._metrics.items()
        }

    def chart(self, readings: Iterable[CardValues]) -> dict[str, float]:
        """The logged keys for what the ranks read at one step."""
        cards: CardValues = {}
        for reading in readings:
            for uuid, values in reading.items():
                card = cards.setdefault(uuid, {})
                for key, value in values.items():
                    # Ranks that share a card read one sensor, but each has its own allocator.
                    if key in self._metrics and (key not in card or not self._metrics[key].from_driver):
                        card[key] = card.get(key, 0.0) + value
        cards = {uuid: values for uuid, values in cards.items() if uuid in self._keys}
        unheard = self._world_size - len(self._infos) if self._options.devices is None else 0
        job_gpus = len(self.labels) + unheard
        per_device = self._options.charts_each_of(job_gpus)
        logged = {}
        for uuid, values in cards.items() if per_device else ():
            keys = self._keys[uuid]
            logged.update({keys[key]: value for key, value in values.items()})
        for key, metric in self._metrics.items() if job_gpus > 1 or not per_device else ():
            spread = [values[key] for values in cards.values() if key in values]
            if spread and (metric.spread or not per_device):
                logged[f"gpus/{key}_min"] = min(spread)
                logged[f"gpus/{key}_mean"] = sum(spread) / len(spread)
                logged[f"gpus/{key}_max"] = max(spread)
        return logged
