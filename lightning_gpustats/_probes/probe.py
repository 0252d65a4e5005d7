"""What a measurement must offer, and what it is given."""

import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_gpustats._base.clock import Deadline
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._options import Options
from lightning_gpustats._ranks.channel import RankChannel
from lightning_gpustats._records.job import JobInfo, Point, Work
from lightning_gpustats._timing.timer import PhaseTimer, TimedBatch
from lightning_gpustats._timing.totals import StepTotals

DONE = True
"""What a hook for each batch returns once it need never be called again."""


@dataclass
class Context:
    """What the parts of one run share."""

    job: JobInfo
    options: Options
    notices: Notices
    timer: PhaseTimer
    channel: RankChannel
    """Takes the values of cards, which are merged with the other ranks'."""
    points: deque[Point] = field(default_factory=deque)
    """Takes all other values to chart, from any thread."""
    news: threading.Event = field(default_factory=threading.Event)
    """Set it to have the report saved at once."""


class Probe:
    """One measurement. Override what it needs; only that is called.

    Methods run on the training thread and never block, unless they say otherwise. One that raises costs a
    warning and puts `name` in `not_measured`, and the other probes go on.
    """

    name = "a measurement"
    lead_s = 0.0
    """How long before a log point `prepare` must come, at least."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def open(self) -> None:
        """The run begins."""

    def begin_loop(self) -> None:
        """The model is on its device, and the first batch is about to be fetched."""

    def begin_batch(self, batch: object) -> bool | None:
        """A step's batch has been loaded, and has not yet been sent to the device."""

    def end_batch(self, work: Work, step: int | None) -> bool | None:
        """`step` is None while gradients accumulate."""

    def refresh(self, step: int | None) -> None:
        """Follows `end_batch` in warm-up and after any pause, when the loop's setup may have changed."""

    def batch_timed(self, batch: TimedBatch) -> bool | None:
        """Its marks have been read, perhaps many batches later."""

    def end_epoch(self) -> None:
        """Before the user's own hooks for it, as far as the front end can tell."""

    def prepare(self, step: int, in_s: float) -> None:
        """The log point at `step` should need its values in about `in_s`. May be left out."""

    def request(self, step: int) -> None:
        """This step is a log point. Send its values to `Context.channel` or `Context.points`, in time."""

    def values(self, steady: StepTotals, warmup: StepTotals) -> Mapping[str, float]:
        """Keys to chart for the steps that the device has finished since the last point."""
        return {}

    def tick(self) -> None:
        """At least twice a second, on another thread, whatever the loop does. May block briefly."""

    def report(self) -> Mapping[str, object]:
        """Fields of `Rank`, or else of `Summary`. Dicts of the same name are merged. On any thread."""
        return {}

    def close(self, deadline: Deadline, error: BaseException | None) -> None:
        """Undo everything. May block until `deadline`. It is called even where `open` was not, or raised."""
