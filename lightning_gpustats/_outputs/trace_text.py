"""A trace's explanation as plain text, in the layout of a run's report."""

from collections.abc import Sequence
from pathlib import Path

from lightning_gpustats._outputs import account_rows, layout, rows, short_names, trace_rows
from lightning_gpustats._records.findings import Finding, names_a_finding
from lightning_gpustats._records.trace import Trace, TraceRank
from lightning_gpustats._topics import phrases
from lightning_gpustats._util.units import WIDTH, count, plain

_MOST_ROWS = 5
_MOST_RANKS = 16
_MOST_PLACES = 3


def render(trace: Trace) -> str:
    lines = layout.row("gpustats", trace_rows.headline(trace))
    lines += _verdict(trace)
    for hint in trace.hints:
        lines += layout.wrap("Hint", plain(f"{hint.evidence} {hint.advice}"))
    rank = trace_rows.shown_rank(trace)
    if trace.rank_count > 1:
        lines += _ranks(trace)
        lines += _files(trace)
        whose = f"of rank {rank.rank}, in {Path(rank.file).name}. --html and --json have all ranks."
        lines += layout.wrap("Details", plain(whose))
    lines += _details(rank)
    for note in trace.not_measured:
        lines += layout.wrap("Note", plain(note))
    return "\n".join(lines)


def _verdict(trace: Trace) -> list[str]:
    lines = []
    if not names_a_finding(trace.verdict, trace.findings):
        lines = layout.wrap("Verdict", plain(". ".join(filter(None, (trace.verdict, trace.seen)))))
    for finding in trace.findings:
        lines += _finding("Also" if lines else "Verdict", finding)
    return lines + account_rows.lines(trace.account, trace.verdict, trace.findings)


def _finding(title: str, finding: Finding) -> list[str]:
    lines = layout.wrap(title, plain(f"{finding.code}, {rows.loss(finding)}. {finding.evidence}"))
    places = [f"{at.share or 0:.0%} {plain(phrases.place(at))}" for at in finding.where[:_MOST_PLACES]]
    return lines + layout.under("  Where", places) + layout.wrap("  Try", plain(finding.advice))


def _details(rank: TraceRank) -> list[str]:
    lines = []
    if parts := trace_rows.time_parts(rank):
        shares = [f"{part.name} {part.share:.0%}" for part in parts if part.ms]
        lines += layout.row("GPU time", [trace_rows.time(rank.total_ms), *shares])
    idle = [f"{part.name} {trace_rows.time(part.ms)}" for part in trace_rows.idle_parts(rank)]
    lines += layout.row("Idle", idle)
    lines += layout.wrap("Overlap", trace_rows.hidden_communication(rank))
    if rank.phases:
        titles = ["", "host"] if rank.phases[0].gpu_ms is None else ["", "host", "GPU", "GPU idle"]
        cells = [
            [plain(phase.name), *map(trace_rows.time, (phase.host_ms, phase.gpu_ms, phase.idle_ms))]
            for phase in rank.phases
        ]
        lines += layout.under("Phases", _aligned([titles, *(row[: len(titles)] for row in cells)]))
    for title, table in trace_rows.tables(rank).items():
        lines += layout.under(title, _costs(table[:_MOST_ROWS], keeps_end=title == "Lines"))
    return lines


def _costs(table: Sequence[trace_rows.TraceRow], *, keeps_end: bool) -> list[str]:
    """Words the rows, with long names shortened. A line of code keeps its end, which has its number."""
    figures = [f"{trace_rows.time(row.ms):>8} {count(row.calls, 'call'):>12}  " for row in table]
    room = WIDTH - layout.TITLE_WIDTH - max(map(len, figures))
    direction = -1 if keeps_end else 1
    names = short_names.shorten([plain(row.name)[::direction] for row in table], room)
    return [start + name[::direction] for start, name in zip(figures, names, strict=True)]


def _ranks(trace: Trace) -> list[str]:
    cells = [trace_rows.rank_cells(rank) for rank in trace.ranks[:_MOST_RANKS]]
    # A column that no rank has a figure for is left out.
    columns = [column for column in zip(trace_rows.RANK_TITLES, *cells, strict=True) if any(column[1:])]
    lines = _aligned(list(zip(*columns, strict=True)))
    if trace.rank_count > _MOST_RANKS:
        lines.append(f"and {trace.rank_count - _MOST_RANKS:,} more")
    return layout.under("Ranks", lines)


def _files(trace: Trace) -> list[str]:
    """Lists the files in the table's order. Only where the ranks' numbers do not tell them apart."""
    if len({rank.rank for rank in trace.ranks}) == trace.rank_count:
        return []
    return layout.under("Files", [plain(rank.file) for rank in trace.ranks[:_MOST_RANKS]])


def _aligned(table: Sequence[Sequence[str]]) -> list[str]:
    """Aligns the first column to the left, and the others to the right."""
    first_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = []
    for first, *cells in table:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join([first.ljust(first_width), *padded]).rstrip())
    return lines
