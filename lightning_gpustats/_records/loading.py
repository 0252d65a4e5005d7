"""The DataLoaders that a rank read from."""

from dataclasses import dataclass, field

from lightning_gpustats._records.host import Settings
from lightning_gpustats._records.stacks import Hotspot


@dataclass(frozen=True)
class Loader:
    name: str
    line: str
    """Of the budget: "data" or "validation"."""
    settings: Settings = field(default_factory=dict)
    hotspots: tuple[Hotspot, ...] = ()
    """In its workers, labelled "start" up to the end of their first batch, and then "fetch"."""
    fetch_ms: float | None = None
    """A worker's time for one batch."""
    taken_per_trained: float = 1.0
    """The batches taken from its workers for each with a backward. More where a loop joins or drops some."""
    burst_s: float = 0.0
    """What the workers' slow batches took beyond their usual one."""
    worker_cores: float | None = None
    """The CPU time of a worker for each second in which it loaded."""
    worker_threads: int | None = None
    """How many threads of one worker were busy."""
    busiest_share: float | None = None
    """The share of the batches that came from the worker that loaded most."""
    is_stream: bool = False
    """Whether its data set is an IterableDataset."""
    is_made_anew: bool = False
    """Whether the run keeps replacing it by another like it."""


@dataclass(frozen=True, kw_only=True)
class LoadersOfRank:
    loaders: tuple[Loader, ...] = ()
