"""Rank zero's wall time by line, with the time of a hang taken out of the phase in which it came."""

import re

from lightning_gpustats._records.hangs import Hang
from lightning_gpustats._records.labels import line_of
from lightning_gpustats._records.report import Summary

HANG = "hang"


def seconds(run: Summary) -> dict[str, float]:
    lines = dict(run.budget_s)
    hangs = [(hang, _phase_of_rank_zero(hang)) for hang in run.past_hangs]
    if run.hang:
        hangs.append((run.hang, _line_of_open_hang(run, run.hang)))
    for hang, line in hangs:
        if line in lines:
            hung_s = max(0.0, min(hang.still_s, lines[line]))
            lines[line] -= hung_s
            lines[HANG] = lines.get(HANG, 0.0) + hung_s
    return lines


def _phase_of_rank_zero(hang: Hang) -> str | None:
    return next((group.phase for group in hang.groups if re.match(r"0\b", group.ranks)), None)


def _line_of_open_hang(run: Summary, hang: Hang) -> str | None:
    """Returns the line that holds the step which never ended. A stuck GPU may stand in an earlier phase."""
    phase = _phase_of_rank_zero(hang)
    if not run.rank_zero.seconds:
        return phase
    unfinished_s = dict(run.budget_s)
    for label, span in run.rank_zero.seconds.items():
        unfinished_s[line_of(label)] = unfinished_s.get(line_of(label), 0.0) - span
    line = max(unfinished_s, key=unfinished_s.__getitem__)
    return line if unfinished_s[line] >= hang.still_s / 2 else phase
