"""Which rank has which card, what each card is called, and the keys that its values go under."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from lightning_gpustats._records.metrics import Metric, charted
from lightning_gpustats._records.options import Options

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
        self.by_uuid: dict[str, str] = {}
        """Such as "node1_gpu0". It is replaced whole, so that any thread may read it."""
        self._options = options
        self._metrics = {metric.key: metric for metric in charted(options.groups)}
        self._world_size = world_size
        self._nodes = nodes
        self._infos: dict[int, RankInfo] = {}
        self._logged_keys: dict[str, dict[str, str]] = {}
        """By card UUID, then by metric key."""

    def register(self, infos: Iterable[RankInfo]) -> None:
        changed = {info.rank: info for info in infos if self._infos.get(info.rank) != info}
        if not changed:
            return
        self._infos.update(changed)
        self.by_uuid = self._name_cards()
        self._logged_keys = {
            uuid: {key: self._logged_key(label, metric) for key, metric in self._metrics.items()}
            for uuid, label in self.by_uuid.items()
        }

    def _name_cards(self) -> dict[str, str]:
        infos = [self._infos[rank] for rank in sorted(self._infos)]
        clashing_nodes = _nodes_whose_numbers_clash(infos)
        has_several_nodes = self._nodes > 1 or any(info.node for info in infos)
        labels: dict[str, str] = {}
        for info in infos:
            prefix = f"node{info.node}_" if has_several_nodes else ""
            for uuid, number in info.cards.items():
                shown_number = info.local_rank if info.node in clashing_nodes else number
                labels.setdefault(uuid, f"{prefix}gpu{shown_number}")
        return labels

    def _logged_key(self, label: str, metric: Metric) -> str:
        if metric.legacy and self._options.legacy_names:
            return f"{label.replace('gpu', 'device_id: ')}/{metric.legacy}"
        return f"{label}/{metric.key}"

    def chart(self, readings: Iterable[CardValues]) -> dict[str, float]:
        """Returns the logged keys for what the ranks read at one step."""
        cards = self._merge(readings)
        unheard_ranks = 0 if self._options.devices else self._world_size - len(self._infos)
        job_gpus = len(self.by_uuid) + unheard_ranks
        per_device = self._options.charts_each_of(job_gpus)
        logged = {}
        if per_device:
            for uuid, values in cards.items():
                keys = self._logged_keys[uuid]
                logged.update({keys[key]: value for key, value in values.items()})
        if job_gpus > 1 or not per_device:
            for key, metric in self._metrics.items():
                spread = [values[key] for values in cards.values() if key in values]
                if spread and (metric.spread or not per_device):
                    logged[f"gpus/{key}_min"] = min(spread)
                    logged[f"gpus/{key}_mean"] = sum(spread) / len(spread)
                    logged[f"gpus/{key}_max"] = max(spread)
        return logged

    def _merge(self, readings: Iterable[CardValues]) -> CardValues:
        """Merges the ranks' readings. It keeps only what is charted, of the cards that have a label."""
        cards: CardValues = {}
        for reading in readings:
            for uuid, values in reading.items():
                if uuid not in self._logged_keys:
                    continue
                card = cards.setdefault(uuid, {})
                for key, value in values.items():
                    # Ranks that share a card read one sensor, but each has its own allocator.
                    if key in self._metrics and (key not in card or not self._metrics[key].from_driver):
                        card[key] = card.get(key, 0.0) + value
        return cards


def _nodes_whose_numbers_clash(infos: list[RankInfo]) -> set[int]:
    """Returns the nodes on which two cards have one number.

    Under SLURM or Ray each rank may see its own card alone, and call it cuda:0.
    """
    first_uuids: dict[tuple[int, int], str] = {}
    clashing = set()
    for info in infos:
        for uuid, number in info.cards.items():
            if first_uuids.setdefault((info.node, number), uuid) != uuid:
                clashing.add(info.node)
    return clashing
