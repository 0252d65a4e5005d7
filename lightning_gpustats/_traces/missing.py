"""Measures the signs that a trace lacks some of the GPU's work."""

from math import inf
from typing import NamedTuple

from lightning_gpustats._records.trace import QUEUED
from lightning_gpustats._traces import names
from lightning_gpustats._traces.costs import as_ms
from lightning_gpustats._traces.gaps import LONG_QUEUED_US, Gap
from lightning_gpustats._traces.recording import Recording
from lightning_gpustats._traces.work import Work


class Missing(NamedTuple):
    long_queued_ms: float
    """Long gaps, during which launched work was waiting."""
    launches_share: float
    """Of the launches of kernels, or of graphs, the part that has no work in the trace."""
    has_launches: bool


def measure(recording: Recording, work: Work, gaps: list[Gap]) -> Missing:
    long_gaps = (gap for gap in gaps if gap.cause == QUEUED and gap.length >= LONG_QUEUED_US)
    unexplained = sum(gap.length - work.earlier_busy.within(gap.start, gap.end) for gap in long_gaps)
    kernel_launches = set(filter(names.is_kernel_launch, recording.call_names))
    graph_launches = set(filter(names.is_graph_launch, recording.call_names))
    return Missing(
        long_queued_ms=as_ms(unexplained),
        launches_share=max(
            _share_without_work(kernel_launches, recording, work),
            _share_without_work(graph_launches, recording, work),
        ),
        has_launches=bool(kernel_launches or graph_launches),
    )


def _share_without_work(call_names: set[str], recording: Recording, work: Work) -> float:
    """Returns the share of the trace that lacks GPU work.

    Work that is missing at either end only shortens the trace, and leaves no false gap.
    """
    if not call_names:
        return 0.0
    launch_times = [each.launch.start for each in work.activities if each.launch]
    first = min(launch_times, default=inf)
    last = max(launch_times, default=-inf)
    launches = [call for call in recording.calls if call.name in call_names and first <= call.start <= last]
    arrived = {each.correlation for each in work.activities}
    return sum(call.correlation not in arrived for call in launches) / max(1, len(launches))
