"""What an output must offer."""

from collections.abc import Callable, Mapping

from lightning_gpustats._base.clock import Deadline
from lightning_gpustats._records.job import Point
from lightning_gpustats._records.summary import Summary


class Sink:
    """One output, on rank zero. Methods run on the training thread, and one that raises costs a warning."""

    name = "an output"

    def open(self, summarize: Callable[[], Summary]) -> None:
        """`summarize` gives the report so far, on any thread."""

    def write(self, point: Point) -> None:
        """A step may come again with other keys, where those were late."""

    def report(self) -> Mapping[str, object]:
        """Fields of `Summary`, as for a probe. On any thread."""
        return {}

    def finish(self, summary: Summary | None, deadline: Deadline) -> None:
        """May block until `deadline`. None: the run has nothing to tell."""
