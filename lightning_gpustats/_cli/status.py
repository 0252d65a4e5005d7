"""``lightning-gpustats status``."""

import argparse
import json
from collections.abc import Sequence

from lightning_gpustats._cli import common
from lightning_gpustats._outputs import status
from lightning_gpustats._outputs.status import Status
from lightning_gpustats._util import console

_JSON_FIELDS = ("path", "state", "step", "updated", "last_step_s", "verdict")


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("paths", nargs="+", metavar="PATH", help="a gpustats.json, or a folder of runs")
    common.add_json(command)
    command.add_argument("--follow", action="store_true", help="keep the table up to date, until q or Ctrl-C")


def run(options: argparse.Namespace) -> int:
    status_table = status.StatusTable(options.paths)
    rows = status_table.look()
    for text in status_table.unsearched:
        console.warn(text)
    render = _as_json if options.json else _as_text
    if options.follow:
        from lightning_gpustats._cli import follow

        rows = follow.until_stopped(status_table, rows, render, is_for_people=not options.json)
    else:
        common.show(render(rows))
    if any(row.state in status.TROUBLE for row in rows):
        return common.FAILED
    return common.BAD_INPUT if all(row.state == status.UNREADABLE for row in rows) else 0


def _as_text(rows: Sequence[Status]) -> str:
    return "\n".join("   ".join(line).rstrip() for line in status.as_lines(rows))


def _as_json(rows: Sequence[Status]) -> str:
    """Returns the rows as JSON on one line, so that `--follow` gives a stream of them."""
    entries = [{name: getattr(row, name) for name in _JSON_FIELDS} for row in rows]
    for entry, row in zip(entries, rows, strict=True):
        if not row.is_sure:
            entry["is_sure"] = False
        if row.state == status.UNREADABLE:
            entry["error"] = row.notes[0]
    return json.dumps(entries)
