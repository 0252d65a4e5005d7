"""What an adapter tells the core about the user's loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from lightning_gpustats._core.loader_info import LoaderInfo
from lightning_gpustats._records.framework import Framework


class Plan(NamedTuple):
    """Where a run ends: at whichever limit comes first. None: there is no such limit, or it is not known."""

    steps: int | None = None
    """In all, with those of the runs that it resumes."""
    seconds: float | None = None
    """From now."""
    validates: bool = False
    """Whether a validation comes by then."""


class Loop:
    """Answers questions about the user's loop, which changes as it runs.

    An adapter overrides those it can.
    """

    def settings(self) -> Mapping[str, object]:
        """Returns those that explain its speed."""
        return {}

    def loaders(self) -> list[LoaderInfo]:
        """Returns those that it takes batches from now."""
        return []

    def objects(self) -> Mapping[str, object]:
        """Returns the user's own, by name: "module", the callbacks, the optimizers."""
        return {}

    def machinery(self) -> Mapping[str, object]:
        """Returns what the framework holds for the user, by name, such as the iterator over the batches."""
        return {}

    def steps_ahead(self) -> int:
        """Counts the steps that are done, and that the run has not yet been told of."""
        return 0

    def progress(self) -> object:
        """Returns something that changes while the loop moves where the run does not see it.

        Safe on any thread.
        """
        return None

    def epoch_length(self) -> int | None:
        """Returns how many batches this rank has in an epoch. Safe on any thread."""
        return None

    def plan(self, steps_done: int) -> Plan:
        """Returns where the run will end. It is asked as a step ends."""
        return Plan()

    def ranks_per_batch(self) -> int:
        """Returns how many ranks work on the same batch. 0 where that is not known."""
        return 1

    def wrappers(self) -> list[Any]:
        """Returns the modules that its framework has put around the model, such as DeepSpeed's engine."""
        return []

    def ddp_models(self) -> list[Any]:
        """Returns its instances of DistributedDataParallel."""
        return []


@dataclass(frozen=True)
class JobInfo:
    """What stays the same once training has begun."""

    framework: Framework
    device: Any
    """A torch.device. It is "meta" until an adapter that must first see the weights has seen them."""
    stage: str = "fit"
    log_every_n_steps: int = 50
    step_origin: int = 0
    """The number that the loggers give a new run's first step."""
    has_loggers: bool = True
    log_dir: str | None = None
    """Where gpustats.json goes. None: a folder of the run's own under `root_dir`."""
    root_dir: str = "."
    rank: int = 0
    local_rank: int = 0
    node: int = 0
    world_size: int = 1
    nodes: int = 1
    store: Any = None
    """torch.distributed's."""
    entry: CodeType | None = None
    """The function that holds the loop, where that is a library's. Its callers are never blamed."""
    loop: Loop = field(default_factory=Loop)

    @property
    def is_device_known(self) -> bool:
        return bool(self.device.type != "meta")

    @property
    def refresh_s(self) -> tuple[float, float]:
        """The first and the longest time between two running reports. Each rank adds to rank zero's work."""
        return max(1.0, self.world_size / 32), max(30.0, self.world_size / 8)
