"""What the parts of one run share."""

from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_gpustats._core.job import JobInfo
from lightning_gpustats._core.ledger import Ledger
from lightning_gpustats._core.ranks.channel import RankChannel
from lightning_gpustats._core.resources import Resources
from lightning_gpustats._core.sampling.call_tree import CallTree
from lightning_gpustats._core.schedule import Schedule
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._records.asking import CardNow, Question, TraceState
from lightning_gpustats._records.hangs import Standing
from lightning_gpustats._records.lineage import Unsaved
from lightning_gpustats._records.options import Options
from lightning_gpustats._records.report import Summary
from lightning_gpustats._util import frames
from lightning_gpustats._util.notices import Notices


class StuckWorker(NamedTuple):
    line: frames.Line | None = None
    is_spinning: bool = False
    """Whether it keeps a core busy there, and so waits for nothing."""
    has_died: bool = False


class Workers:
    """What other topics may ask about the DataLoaders. These are the answers where nobody follows them."""

    def index_of(self, owner: frames.MethodOwner) -> str | None:
        """Returns the place in `Rank.loaders` of a loader or its iterator. Safe on any thread."""
        return None

    def sample_for(self, lines: Set[str]) -> None:
        """Samples workers' stacks only for loaders of these budget lines: "data" or "validation"."""

    def stuck_worker(self, index: int) -> StuckWorker:
        """Returns one of this loader's that makes no progress."""
        return StuckWorker()


@dataclass
class SharedFacts:
    """The few live facts that one topic posts for the others, since no topic imports another."""

    gpu_reading: dict[str, float] = field(default_factory=dict)
    """The last values of this process's card, with its count of "processes". Each reading is a new dict."""
    recompiles: int = 0
    workers: Workers = field(default_factory=Workers)
    standstill: Standing | None = None
    other_threads: CallTree = field(default_factory=CallTree)
    """The CPU time of the program's threads, but for the training thread."""
    read_loss: Callable[[object], None] | None = None
    """While it is set, an adapter gives it the loss that goes to backward. It is guarded."""

    # These are safe on any thread.
    summary: Callable[[], Summary | None] = lambda: None
    unsaved: Callable[[], Unsaved | None] = lambda: None
    read_cards: Callable[[], tuple[CardNow, ...]] = tuple
    """Blocks for a second at most."""
    record_trace: Callable[[Question, Callable[[TraceState], object]], object] | None = None
    """Its second argument hears how far the trace has come."""
    keep_switch_interval: Callable[[str, float], object] = lambda purpose, seconds: None
    """For so long from now, the sampler leaves Python's switch interval as it is, and blames no line."""
    save_report_now: Callable[[], object] = lambda: None
    save_last_report: Callable[[Summary], object] = lambda summary: None
    """Blocks. For a process that is about to end without unwinding."""
    save_trace: Callable[[bytes], str | None] = lambda packed: None
    """Blocks, and returns the path."""


@dataclass
class Context:
    job: JobInfo
    options: Options
    notices: Notices
    tape: Tape
    ledger: Ledger
    channel: RankChannel
    """Takes the values to chart that do not come from `Collector.values`, from any thread."""
    shared: SharedFacts = field(default_factory=SharedFacts)
    schedule: Schedule = field(default_factory=Schedule)
    resources: Resources = field(init=False)

    def __post_init__(self) -> None:
        self.resources = Resources(self.tape)
