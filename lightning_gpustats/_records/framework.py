"""What an adapter says about its kind of loop, so that nothing else needs to ask which kind it has."""

from collections.abc import Callable
from dataclasses import dataclass

from lightning_gpustats._records.host import Settings


@dataclass(frozen=True)
class Cause:
    problem: str
    fix: str


@dataclass(frozen=True, kw_only=True)
class Framework:
    name: str
    """Is stored as the report's `front_end`."""
    monitor_name: str
    """What its user wrote to get the monitor."""
    marks_everything: bool
    """Whether every phase, validation and save is sure to be marked. If not, one may hide in another."""
    without_logger: str | None
    """What to say where there is no logger. None where that is usual."""

    # The rest is advice, in the framework's own words.
    chose_the_cpu: Cause
    """For a run on the CPU beside a working GPU."""
    use_bf16: str
    use_fp16: str
    async_saving: str | None
    """The way to write checkpoints in the background, if it has one."""
    save_more_often: Callable[[Settings], str]
    validate_without_gradients: str | None
    """None where the framework sees to that."""
    mark_the_rest: str | None
    """How to give a name to time that lies outside every phase, if there is a way."""
