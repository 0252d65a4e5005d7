"""What an output must offer."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from lightning_gpustats._records.findings import Finding
from lightning_gpustats._records.report import Summary
from lightning_gpustats._util.clock import Deadline

SHORT_RUN_S = 10.0
"""A validate, test or predict that ends sooner is silent without a finding: libraries call them in loops."""


class Point(NamedTuple):
    """Values to chart, by key."""

    step: int
    values: dict[str, float]


class Judged(NamedTuple):
    """A summary with its verdict."""

    summary: Summary
    urgent: tuple[Finding, ...] = ()
    """Those of its findings that are worth a warning while the run goes on."""


def is_short(summary: Summary) -> bool:
    """Tells whether the run is too slight to tell of."""
    return summary.stage != "fit" and summary.wall_s < SHORT_RUN_S and not summary.findings


class Output:
    """One output, on rank zero. Methods run on the training thread, and one that raises costs a warning."""

    name = "an output"

    def start(self, judge_so_far: Callable[[], Judged]) -> None:
        """Is called as the run starts.

        `judge_so_far` gives the report of the run under way, on any thread.
        """

    def write(self, point: Point) -> None:
        """Writes a log point. A step may come again with other keys, where those were late."""

    def evidence(self) -> Iterable[object]:
        """Returns records for the report, as a collector does. On any thread."""
        return ()

    def finish(self, summary: Summary | None, deadline: Deadline) -> None:
        """Takes the final report. May block until `deadline`. None: the run has nothing to tell."""
