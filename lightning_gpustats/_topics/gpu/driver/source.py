"""What every source of GPU readings offers. Sources block, and know nothing of torch or Lightning."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

LOST = "the GPU is lost"
REASON_BITS = {"thermal": 0x20 | 0x40, "power": 0x4 | 0x80}
"""NVML's clock event reasons: software and hardware slowdown for heat; the power cap and the power brake."""


class DriverError(Exception):
    """A source cannot answer at all. The message gives the cause."""


@dataclass(frozen=True)
class Card:
    """A GPU, or a MIG slice of one."""

    uuid: str
    name: str
    index: int
    """nvidia-smi's index of the board."""
    board: str
    """The UUID of the physical GPU."""
    partitioned: bool = False
    """Whether the board is in MIG mode."""


class PastUtilization(NamedTuple):
    age_s: float
    """Counted back from the newest."""
    pct: float


@dataclass(frozen=True)
class Sample:
    """One card's answer to one pass. A source fills it in; counters are still raw."""

    values: dict[str, float] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    """The cause for each key that should have come and did not."""
    lacking: set[str] = field(default_factory=set)
    """The keys that this card turned out not to have."""
    processes: dict[int, float] = field(default_factory=dict)
    """MiB held by each compute process whose memory the driver tells."""
    past_utilization: list[PastUtilization] = field(default_factory=list)
    """What the driver has measured by itself since the pass before. Empty where it keeps no such buffer."""


@dataclass(frozen=True)
class Driver:
    backend: str
    location: str
    version: str | None
    cuda_version: str | None
    """The newest CUDA that it runs."""


class Source(Protocol):
    """One way to ask the driver. Each method but `abort` and `close` may raise DriverError."""

    unreachable: tuple[str, ...]
    """After `cards`: a line for each board that the driver counts and cannot reach."""

    def open(self) -> Driver: ...

    def cards(self) -> list[Card]:
        """Returns every board that answers, without reading a sensor."""

    def find(self, uuid: str) -> Card | None:
        """Returns the board or slice with this whole UUID."""

    def slices(self, board: Card) -> list[Card]: ...

    def read(self, cards: Sequence[Card], *, brief: bool = False) -> dict[str, Sample]:
        """Makes one pass over these cards alone, by UUID.

        A `brief` one may keep to `Metric.in_brief_pass`.
        """

    def abort(self) -> None:
        """Ends what can be ended of a call in flight. The only method for another thread."""

    def close(self) -> None: ...
