"""What an adapter says about its kind of loop, so that nothing else needs to ask which kind it has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from lightning_gpustats._records.cures import Advice, Change, Cure, Part, Remedy
from lightning_gpustats._records.host import Settings

NO_BATCH_SEEN = "step times (no batch was seen)"
"""What an adapter gives as not measured where it was never shown the loop."""
ON_ANOTHER_THREAD = "batches that were taken on another thread than the one that entered the block"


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
    sees_forward: bool = True
    """If not, the label "forward" holds all between the last mark and a backward, and is shown as "other"."""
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
    keep_less_in_validation: str = "Keep less of each validation batch."
    without_batches: str = ""
    """What to write instead, where the monitor was never shown a batch."""
    saving_settings: Callable[[Settings], str] = lambda settings: ""
    """How often it saves now, as the user would write that."""
    validation_settings: tuple[str, ...] = ()
    """The names of those that say how much it validates."""
    cures_for_callbacks: Mapping[str, str] = field(default_factory=dict)
    """For its own that may be slow, by the end of the class's name. The first that fits is given."""
    own_names: Mapping[str, str] = field(default_factory=dict)
    """By the name of a setting in a `Change`."""
    remedies: Mapping[str, Callable[[Settings], str | None]] = field(default_factory=dict)
    """By the name of a `Remedy`. Each gives None where the framework's own way does not fit the run."""

    def word(self, advice: Advice, settings: Settings) -> str:
        return "".join(self._word_part(part, settings) for part in Cure(advice).parts)

    def _word_part(self, part: Part, settings: Settings) -> str:
        if isinstance(part, Remedy):
            own_way = self.remedies.get(part.name)
            return (own_way(settings) if own_way else None) or part.otherwise
        if isinstance(part, Change):
            to = "" if part.to is None else f"={part.to}"
            now = "" if part.now is None else f" (now {part.now})"
            return self.own_names.get(part.name, part.name) + to + now
        return part
