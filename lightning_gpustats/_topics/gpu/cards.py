"""Which cards this process reads, and what each is called."""

from collections import deque
from dataclasses import dataclass, field, replace
from statistics import median_low

from lightning_gpustats._core import cuda
from lightning_gpustats._core.context import Context
from lightning_gpustats._records.gpu import Gpu
from lightning_gpustats._topics.gpu.driver.devices import card_of, chosen_cards
from lightning_gpustats._topics.gpu.driver.history import CardHistory
from lightning_gpustats._topics.gpu.driver.source import Card, Source


@dataclass
class Reserve:
    """What torch's allocator has reserved on this process's card."""

    now_mib: float = 0.0
    peak_mib: float = 0.0
    """In this run."""
    _beside_mib: deque[float] = field(default_factory=lambda: deque(maxlen=5))

    def note_card(self, used_mib: float) -> None:
        self._beside_mib.append(max(0.0, used_mib - self.now_mib))

    @property
    def beside_mib(self) -> float:
        """What CUDA's context and others hold. Card and torch are read a moment apart, so one may err."""
        return median_low(self._beside_mib.copy() or [0.0])


class Cards:
    def __init__(self, context: Context) -> None:
        self.device = cuda.describe(context.job.device)
        """The one that this process trains on. None for any but NVIDIA's."""
        self.chosen = context.options.chosen_devices
        self._local_rank = context.job.local_rank
        self.histories: dict[str, CardHistory] = {}
        """By UUID. Empty until the driver has answered."""
        self.reserve = Reserve()

    @property
    def has_any(self) -> bool:
        # `devices` is the same list on every rank of a node, so one of them reads it.
        return self._local_rank == 0 if self.chosen else self.device is not None

    def choose(self, source: Source) -> list[Card]:
        if self.chosen:
            return chosen_cards(source, self.chosen)
        return [card_of(source, self.device)] if self.device else []

    def meet(self, cards: tuple[Card, ...]) -> None:
        """Keeps the history of a card that is known already."""
        self.histories = {card.uuid: self.histories.get(card.uuid) or CardHistory(card) for card in cards}

    @property
    def own_uuid(self) -> str | None:
        """The UUID of the card that this process trains on."""
        if self.device is None:
            return None
        for uuid in self.histories:
            if not self.chosen or uuid.endswith(self.device.uuid):
                return uuid
        return f"GPU-{self.device.uuid}"

    def summaries(self) -> tuple[Gpu, ...]:
        gpus = (history.summary() for history in self.histories.values())
        return tuple(self._with_torchs_peak(gpu) if gpu.uuid == self.own_uuid else gpu for gpu in gpus)

    def _with_torchs_peak(self, gpu: Gpu) -> Gpu:
        """Adds torch's peak to a card's figures.

        The driver is read only now and then, and torch knows its own peak exactly.
        """
        if gpu.mem_peak_mib is None or gpu.mem_usable_mib is None:
            return gpu
        at_torchs_peak_mib = min(self.reserve.peak_mib + self.reserve.beside_mib, gpu.mem_usable_mib)
        return replace(gpu, mem_peak_mib=max(gpu.mem_peak_mib, at_torchs_peak_mib))

    def numbers(self) -> dict[str, int]:
        """Returns by UUID each card's number: nvidia-smi's for a chosen card, and else CUDA's."""
        if self.chosen or self.device is None:
            return {uuid: history.card.index for uuid, history in self.histories.items()}
        return {self.own_uuid or "": self.device.index}

    def label_of(self, uuid: str) -> str:
        return f"gpu{self.numbers()[uuid]}"

    def model_of(self, uuid: str) -> str:
        if history := self.histories.get(uuid):
            return history.card.name
        return self.device.name if self.device else ""
