"""What a rank tells rank zero while it does not move."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lightning_gpustats._records.findings import Place


@dataclass(frozen=True)
class Past:
    """What it did before it stopped."""

    batches: int = 0
    """That it has finished in this run, trained on or not."""
    backwards: int = 0
    """Of those, how many had a backward."""
    is_past_backward: bool = False
    """Whether the batch under way has begun one."""
    collectives_after: tuple[int, ...] = ()
    """How many it had started by the end of each of its last batches."""
    operations: dict[str, str] | None = None
    """Its last collectives' kinds, by their numbers."""


@dataclass(frozen=True)
class BlockedGpu:
    """Where a GPU stands that has queued work, and does not get on with it."""

    label: str
    step: int | None
    order: tuple[int, int]
    """Is lower on the rank whose GPU is further behind."""
    is_where_host_is: bool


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
    is_first_time: bool = False
    """Whether it does something that has no usual time yet, such as compiling."""
    worker_died: bool = False
    worker_spins: bool = False
    child_is_blocked: bool = False
    collectives: int | None = None
    """How many it has started."""
    past: Past = Past()
    batches: int | None = None
    """In an epoch, as declared or as last seen."""
    batches_so_far: int = 0
    gpu: BlockedGpu | None = None
    usual_limit_s: float | None = None
    """For a hang that is proven, which nothing excuses."""
    is_working: bool = False
    """Whether it still computes or does I/O."""
    collective: str = ""
    """The one that its host waits in, such as "barrier"."""

    @property
    def line(self) -> tuple[str, int] | None:
        return (self.place.file, self.place.line) if self.place else None

    def as_its_gpu_stands(self) -> "Standstill":
        """Returns it with a blocked GPU's step and label. Where the host ran on to says nothing of those."""
        if self.gpu is None or self.gpu.is_where_host_is:
            return self
        return replace(self, label=self.gpu.label, step=self.gpu.step, place=None)


Standstills = Mapping[int, Standstill]
"""By rank."""
