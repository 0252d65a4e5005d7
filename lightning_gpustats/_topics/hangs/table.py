"""A hang's groups of ranks as rows, for the live warning and for the report."""

from typing import NamedTuple

from lightning_gpustats._records.hangs import Hang, StuckRanks
from lightning_gpustats._topics import phrases
from lightning_gpustats._topics.hangs.grouping import GPU_STUCK
from lightning_gpustats._util.units import count, plain

_MOST_ROWS = 5
_WIDEST_RANKS = 26


class HangRow(NamedTuple):
    who: str
    phase: str
    doing: str


def row(group: StuckRanks, *, with_count: bool = False) -> HangRow:
    """Returns a group's row. Nothing in it is escaped."""
    who = f"rank {group.ranks}" if group.count == 1 else f"ranks {group.ranks}"
    if len(who) > _WIDEST_RANKS:
        who = f"{group.count:,} ranks: {short(group.ranks, 12)}"
    line = phrases.place(group.place) if group.place else ""
    # The line where a host waits for its GPU need not be the one that queued the work.
    link = ", and the host waits at " if group.doing == GPU_STUCK else ", at "
    doing = link.join(filter(None, (group.doing, line)))
    if with_count and group.collectives is not None:
        doing += f" (after {count(group.collectives, 'collective')})"
    return HangRow(who, group.phase or "", doing)


def short(ranks: str, width: int = _WIDEST_RANKS) -> str:
    return ranks if len(ranks) <= width else f"{ranks[:width].rpartition(',')[0]} ..."


def as_lines(hang: Hang) -> list[str]:
    """Returns an indented line for each group. Of many groups, the likeliest culprits and the last one."""
    groups = hang.groups
    left_out: tuple[StuckRanks, ...] = ()
    if len(groups) > _MOST_ROWS:
        left_out = groups[_MOST_ROWS - 2 : -1]
        groups = (*groups[: _MOST_ROWS - 2], groups[-1])
    do_counts_differ = len({group.collectives for group in hang.groups} - {None}) > 1
    rows = [HangRow(*map(plain, row(group, with_count=do_counts_differ))) for group in groups]
    who_width = max((len(each.who) for each in rows), default=0)
    phase_width = max((len(each.phase) for each in rows), default=0)
    lines = [
        f"  {who:<{who_width}}   {phase:<{phase_width}}   {doing}".rstrip() for who, phase, doing in rows
    ]
    if left_out:
        others = count(sum(group.count for group in left_out), "more rank")
        lines.append(f"  and {others} at {len(left_out):,} other places")
    return lines
