"""How a rank's memory grew, who holds it, and where it ran out."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Trend:
    """The memory in use at evenly spaced steady steps."""

    every_n_steps: int = 1
    mib: tuple[float, ...] = ()


@dataclass(frozen=True)
class Owner:
    """Something that holds memory, and has kept growing."""

    name: str = ""
    """As in "module.outputs"."""
    kind: str = "list"
    """One of "list", "dict", "set", "deque", "tuple", "tensor", "metric", "cycle", "cache" or "graph"."""
    items: int = 0
    gpu_mib: float = 0.0
    """What it has gained, estimated from a few of its items."""
    host_mib: float = 0.0
    holds_graph: bool = False
    holds_views: bool = False
    """Whether its tensors are small views, each of which keeps a far larger one alive."""
    phase: str | None = None
    """The line of the budget in which it was seen to grow."""
    was_emptied: bool = False
    gpu_share: float = 0.0
    """Of what memory had gained when it was last weighed."""
    host_share: float = 0.0
    scope: str = ""
    """Where its name lives, as in "a global of train.py". Empty for the loop's own objects."""
    contents: str = ""
    """The type of its items."""
    package: str = ""
    """Of the object that has it as an attribute."""
    most_items: int | None = None
    """Where it has a bound, as a deque may."""


@dataclass(frozen=True)
class Surge:
    """A fast climb of the host's memory, which is still going on."""

    mib: tuple[float, ...]
    """At evenly spaced times."""
    seconds: float
    first_step: int
    steps: int
    is_in_validation: bool = False
    """Whether most of it came there."""


@dataclass(frozen=True)
class MemoryByUse:
    """What the memory is for, in MiB, on the training device. None where it is not known."""

    weights: float | None = None
    gradients: float | None = None
    optimizer: float | None = None
    activations: float | None = None
    """What a forward leaves for its backward. Only a GPU's allocator tells."""

    def known(self) -> dict[str, float]:
        """Returns the uses that take any memory, by name."""
        return {name: mib for name, mib in vars(self).items() if mib}


@dataclass(frozen=True)
class Pool:
    """The GPU's memory, or the host's."""

    epoch_ends_mib: tuple[float, ...] = ()
    """Its level at the ends of evenly spaced epochs, from the first whole one."""
    first_low_mib: float = 0.0
    """The lowest reading in the first whole epoch."""
    first_high_mib: float = 0.0
    validation_mib: float = 0.0
    """What a validation after the first leaves behind, on average."""
    room_mib: float | None = None
    """How much more would fit. Of the GPU: within what torch has reserved, beside its peak."""


@dataclass(frozen=True)
class WorkersClimb:
    """The DataLoader workers that gained the most in their life."""

    workers: int = 0
    mib: tuple[float, ...] = ()
    """Their own memory together, without the pages that they share."""
    first_step: int = 0
    steps: int = 0
    has_levelled_off: bool = False


@dataclass(frozen=True)
class Failure:
    """Where memory ran out."""

    phase: str | None = None
    step: int | None = None
    """The one under way, on the loggers' axis."""
    batch: int | None = None
    """Its index in the epoch, or in the validation."""
    file: str | None = None
    line: int = 0
    function: str = ""
    holder: Owner | None = None
    """What held the most, among the variables of the calls that it ended."""


@dataclass(frozen=True)
class MemoryEvidence:
    workers_mib: float | None = None
    """The DataLoader workers' own memory, when it was last read."""
    workers: WorkersClimb | None = None
    gpu: Pool = Pool()
    host: Pool = Pool()
    first_step: int | None = None
    """The step of the first point in `Rank.gpu_memory` and `Rank.host_memory`, on the loggers' axis."""
    steps_between_ends: float = 0.0
    """The steps from one of `Pool.epoch_ends_mib` to the next."""
    steps_left_in_epoch: int | None = None
    validations: int = 0
    owners: tuple[Owner, ...] = ()
    """A few, largest first."""
    graph_owner: str | None = None
    """The name of a tensor whose autograd graph keeps growing from step to step."""
    newly_reserved_mib: float | None = None
    """How much more the process has allocated on the host since its first point, resident or not."""
    surge: Surge | None = None
    failure: Failure | None = None


@dataclass(frozen=True, kw_only=True)
class MemoryOfRank:
    gpu_memory: Trend = Trend()
    host_memory: Trend = Trend()
    allocator_mib: dict[str, float] = field(default_factory=dict)
    """When the run ended."""
    memory_by_use_mib: MemoryByUse = MemoryByUse()
    out_of_memory: str | None = None
    """Either "gpu" or "host"."""
    memory: MemoryEvidence = MemoryEvidence()
