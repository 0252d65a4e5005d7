"""Rank zero's wall time by line, with the time of a hang taken out of the phase in which it came.

A hang's own `still_s` is that of the last look at it, so the ledger's longer figure is used where it has one.
"""

import re

from lightning_gpustats._records.hangs import Hang
from lightning_gpustats._records.labels import line_of
from lightning_gpustats._records.report import Summary

HANG = "hang"

_Span = tuple[str | None, float]
"""A line of the budget, and the seconds that hung in it."""


def seconds(run: Summary) -> dict[str, float]:
    lines = dict(run.budget_s)
    spans = [_of_past_hang(run, hang) for hang in run.past_hangs]
    if run.hang:
        spans.append(_of_open_hang(run, run.hang))
    for line, span in spans:
        if line in lines:
            hung_s = max(0.0, min(span, lines[line]))
            lines[line] -= hung_s
            lines[HANG] = lines.get(HANG, 0.0) + hung_s
    return lines


def _as_last_seen(hang: Hang) -> _Span:
    phases = (group.phase for group in hang.groups if re.match(r"0\b", group.ranks))
    return next(phases, None), hang.still_s


def _of_past_hang(run: Summary, hang: Hang) -> _Span:
    """Returns the stall that the hang became when its step ended."""
    for stall in run.rank_zero.stalls:
        if abs(stall.step - (hang.step or 0)) <= 1 and stall.seconds >= hang.still_s:
            return line_of(stall.label), stall.seconds
    return _as_last_seen(hang)


def open_hang_s(run: Summary) -> float:
    """Returns for how long the run has hung at its end."""
    return _of_open_hang(run, run.hang)[1] if run.hang else 0.0


def _of_open_hang(run: Summary, hang: Hang) -> _Span:
    """Returns the time of the step that never ended, in the line that holds most of it."""
    if not run.rank_zero.seconds:
        return _as_last_seen(hang)
    unfinished_s = dict(run.budget_s)
    for label, span in run.rank_zero.seconds.items():
        unfinished_s[line_of(label)] = unfinished_s.get(line_of(label), 0.0) - span
    line = max(unfinished_s, key=unfinished_s.__getitem__)
    return (line, unfinished_s[line]) if unfinished_s[line] >= hang.still_s / 2 else _as_last_seen(hang)
