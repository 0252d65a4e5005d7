"""What a rank tells rank zero while it does not move."""

from dataclasses import dataclass

from lightning_gpustats._records.summary import Place


@dataclass(frozen=True)
class Standstill:
    still_s: float
    limit_s: float
    """After which it counts as a hang."""
    label: str
    activity: str = ""
    step: int | None = None
    place: Place | None = None
    stack: tuple[Place, ...] = ()
    worker_died: bool = False
    collectives: int | None = None
    """How many it has started."""
    batches: int | None = None
    """In an epoch, as declared or as last seen."""
    batches_so_far: int = 0
