"""``status --follow``. It draws with blessed, since installing rich would change Lightning's progress bar."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from blessed import Terminal

from lightning_gpustats._cli import common
from lightning_gpustats._outputs import status
from lightning_gpustats._outputs.status import Status, StatusTable
from lightning_gpustats._util.errors import BadInput
from lightning_gpustats._util.units import plain

_REFRESH_S = 1.0
_PRINT_EVERY_S = 5.0
_LOOKING_SHARE = 0.2
"""Of the time, at most, so that a large folder or a remote store is not read without a pause."""
_COLOURS = {
    "hung": "bold_red",
    "dead": "bold_red",
    "failed": "red",
    status.UNREADABLE: "yellow",
    "running": "green",
    "interrupted": "yellow",
    "finished": "normal",
}
"""In the order of the rows."""
_FRAME_LINES = 4


class _Follower:
    def __init__(self, status_table: StatusTable, rows: list[Status]) -> None:
        self.rows = rows
        self.seen_at = time.strftime("%H:%M:%S")
        self._status_table = status_table

    def look_again(self) -> float:
        """Reads the rows again, and returns the least time to rest before the next look."""
        began = time.monotonic()
        with suppress(BadInput):  # The store is out of reach for now, so the last rows stay, with their time.
            self.rows = self._status_table.look()
            self.seen_at = time.strftime("%H:%M:%S")
        return (time.monotonic() - began) * (1 / _LOOKING_SHARE - 1)


def until_stopped(
    status_table: StatusTable,
    rows: list[Status],
    render: Callable[[Sequence[Status]], str],
    *,
    is_for_people: bool,
) -> list[Status]:
    """Returns the last rows. Into a pipe or a file, it prints the whole table again and again."""
    follower = _Follower(status_table, rows)
    with suppress(KeyboardInterrupt):
        if is_for_people and sys.stdout.isatty():
            _draw_until_quit(follower, Terminal())
        else:
            rest_s = 0.0
            while common.show(render(follower.rows) + ("\n" if is_for_people else "")):
                time.sleep(max(_PRINT_EVERY_S, rest_s))
                rest_s = follower.look_again()
    return follower.rows


def _draw_until_quit(follower: _Follower, terminal: Terminal) -> None:
    first_row = 0
    look_at = time.monotonic() + _REFRESH_S
    with terminal.fullscreen(), terminal.hidden_cursor(), terminal.cbreak():
        while True:
            page = max(1, terminal.height - _FRAME_LINES)
            first_row = max(0, min(first_row, len(follower.rows) - page))
            common.show(screen(terminal, follower.rows, first_row, page, follower.seen_at))
            key = terminal.inkey(timeout=max(0.0, min(_REFRESH_S, look_at - time.monotonic())))
            if key.lower() == "q":
                return
            moves = {"KEY_UP": -1, "KEY_DOWN": 1, "KEY_PGUP": -page, "KEY_PGDOWN": page}
            first_row += moves.get(key.name or "", 0)
            if time.monotonic() >= look_at:
                rest_s = max(_REFRESH_S, follower.look_again())
                look_at = time.monotonic() + rest_s


def screen(terminal: Terminal, rows: Sequence[Status], first_row: int, page: int, seen_at: str) -> str:
    """Draws the table of runs.

    Trouble comes first. Each line is written over the last one, so that nothing flickers.
    """
    order = list(_COLOURS)
    rows = sorted(rows, key=lambda row: order.index(row.state) if row.state in order else len(order))
    totals = ", ".join(f"{times:,} {state}" for state, times in Counter(row.state for row in rows).items())
    lines = [f"{terminal.bold(plain(totals))}   {seen_at}", ""]
    shown = rows[first_row : first_row + page]
    table = status.as_lines(rows, terminal.width - 1)[first_row : first_row + page]
    for row, (name, state, rest) in zip(shown, table, strict=True):
        colour = getattr(terminal, _COLOURS.get(row.state, "normal"))
        lines.append(f"{name}   {colour}{plain(state)}{terminal.normal}   {rest}")
    keys = "q quits"
    if len(rows) > page:
        keys = f"rows {first_row + 1}-{first_row + len(shown)} of {len(rows):,}; arrows scroll, {keys}"
    lines.append(terminal.bright_black(keys))
    fitted = [terminal.truncate(line, terminal.width - 1) + terminal.clear_eol for line in lines]
    return str(terminal.home + "\n".join(fitted) + terminal.clear_eos)
