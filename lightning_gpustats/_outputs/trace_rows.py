"""The words and figures that a trace's text and its page share."""

import re
from pathlib import Path
from typing import NamedTuple

from lightning_gpustats._records import trace as causes
from lightning_gpustats._records.trace import Trace, TraceRank
from lightning_gpustats._util.units import count, millis

RANK_TITLES = ("rank", "total", "compute", "comm.", "copies", "idle", "hidden", "waited", "for")

_CAUSES = {
    causes.LOADER: "the loader",
    causes.SYNC: "after syncs",
    causes.PAGEABLE_COPY: "pageable copies",
    causes.SETUP: "allocating and loading",
    causes.LAUNCH: "launching",
    causes.OTHER_HOST: "other host work",
    causes.QUEUED: "with work queued",
    causes.UNKNOWN: "cause unknown",
}
_SMALLEST_CAUSE_SHARE = 0.005
_KERNEL_NOISE = re.compile(r"^void |at::native::|\(anonymous namespace\)::")


class TimePart(NamedTuple):
    name: str
    ms: float
    share: float
    """Of the total, from 0 to 1."""


class TraceRow(NamedTuple):
    name: str
    ms: float
    calls: int


def shown_rank(trace: Trace) -> TraceRank:
    """Returns the one whose details the text gives: that of the verdict, or else the first."""
    blamed = trace.findings[0].rank if trace.findings else None
    return next((rank for rank in trace.ranks if rank.rank == blamed), trace.ranks[0])


def headline(trace: Trace) -> list[str]:
    first = trace.ranks[0]
    parts = [Path(first.file).name if trace.rank_count == 1 else count(trace.rank_count, "trace")]
    parts += dict.fromkeys(rank.gpu for rank in trace.ranks if rank.gpu)
    if first.steps and all(rank.steps == first.steps for rank in trace.ranks):
        parts.append(count(first.steps, "step"))
    return parts


def time_parts(rank: TraceRank) -> list[TimePart]:
    if not rank.total_ms:
        return []
    times = {
        "compute": rank.compute_ms,
        "communication": rank.communication_ms,
        "copies": rank.copy_ms,
        "idle": rank.idle_ms,
    }
    return [TimePart(name, ms, ms / rank.total_ms) for name, ms in times.items() if ms is not None]


def idle_parts(rank: TraceRank) -> list[TimePart]:
    """Returns the idle time's parts, without the causes that have next to none of the idle time."""
    if not rank.total_ms or not rank.idle_ms:
        return []
    return [
        TimePart(cause(name), ms, ms / rank.total_ms)
        for name, ms in rank.idle_by_cause_ms.items()
        if ms >= _SMALLEST_CAUSE_SHARE * rank.idle_ms
    ]


def cause(name: str) -> str:
    """Words a cause of idle time."""
    return _CAUSES.get(name, name)


def kernel_name(name: str) -> str:
    """Drops the namespaces that nearly all of torch's kernels share."""
    return _KERNEL_NOISE.sub("", name)


def hidden_communication(rank: TraceRank) -> str:
    if rank.hidden_communication_pct is None:
        return ""
    return f"Compute hides {rank.hidden_communication_pct:.0f}% of the collectives' time."


def tables(rank: TraceRank) -> dict[str, list[TraceRow]]:
    """Returns those that have rows, by their titles."""
    found = {
        "Operators": [TraceRow(each.name, each.gpu_ms, each.calls) for each in rank.operators],
        "Kernels": [TraceRow(kernel_name(each.name), each.gpu_ms, each.calls) for each in rank.kernels],
        "Modules": [TraceRow(each.name, each.gpu_ms, each.calls) for each in rank.modules],
        "Lines": [TraceRow(each.name, each.gpu_ms, each.calls) for each in rank.lines],
        "On the CPU": [TraceRow(each.name, each.cpu_ms, each.calls) for each in rank.cpu_operators],
    }
    return {title: rows for title, rows in found.items() if rows}


def rank_cells(rank: TraceRank) -> list[str]:
    """Returns a rank's cells under RANK_TITLES."""
    shares = [f"{part.share:.0%}" for part in time_parts(rank)] or [""] * 4
    hidden = "" if rank.hidden_communication_pct is None else f"{rank.hidden_communication_pct:.0f}%"
    waited_for = "" if rank.waited_for is None else f"rank {rank.waited_for}"
    return [str(rank.rank), time(rank.total_ms), *shares, hidden, time(rank.waited_ms), waited_for]


def time(ms: float | None) -> str:
    """Words a time.

    Empty for a time that is not known. Kernels can take a few microseconds, which must not read as 0.
    """
    if ms is None:
        return ""
    return f"{ms:.3f} ms" if 0 < ms < 0.1 else millis(ms)
