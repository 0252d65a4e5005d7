"""``lightning-gpustats trace``."""

import argparse
import json
import sys
import time
from pathlib import Path

from lightning_gpustats._cli import common
from lightning_gpustats._outputs import trace_text
from lightning_gpustats._records import codec
from lightning_gpustats._records.trace import Trace
from lightning_gpustats._traces.explain import MOST_ROWS, explain
from lightning_gpustats._util.errors import BadInput
from lightning_gpustats._util.units import plain

_QUIET_S = 1.0
"""A shorter read shows no progress."""
_NAME_WIDTH = 50


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a trace (.json or .json.gz), or a folder with one for each rank",
    )
    common.add_json(command)
    common.add_html(command)


def run(options: argparse.Namespace) -> int:
    trace = read(options.paths)
    if options.html is not None:
        refuse_to_overwrite(options.html, trace)
        from lightning_gpustats._outputs import page  # Only now, since it is slow to import.

        common.save_page(page.render_trace(trace), options.html)
    common.show(json.dumps(codec.to_plain(trace), indent=1) if options.json else trace_text.render(trace))
    return 0


def read(paths: list[str], most_rows: int | None = MOST_ROWS) -> Trace:
    """Explains the traces, and shows its progress on a terminal."""
    progress = _ProgressLine()
    try:
        return explain(paths, progress.show if sys.stderr.isatty() else None, most_rows)
    finally:
        progress.clear()


def refuse_to_overwrite(name: str, *traces: Trace) -> None:
    """Refuses a slip such as `trace --html rank0.json.gz rank1.json.gz`, which would lose the first trace."""
    inputs = {Path(rank.file).resolve() for trace in traces for rank in trace.ranks}
    if name.endswith(".gz") or Path(name).resolve() in inputs:
        raise BadInput(f"{name} looks like a trace; name the page, such as trace.html")


class _ProgressLine:
    """One line on stderr, which is rewritten in place."""

    def __init__(self) -> None:
        self._quiet_until = time.monotonic() + _QUIET_S
        self._shown = ""

    def show(self, path: Path, done: float) -> None:
        line = f"Reading {plain(path.name)[-_NAME_WIDTH:]}: {done:.0%}"
        if line != self._shown and time.monotonic() >= self._quiet_until:
            print(f"\r{line.ljust(len(self._shown))}", end="", file=sys.stderr, flush=True)
            self._shown = line

    def clear(self) -> None:
        if self._shown:
            print(f"\r{' ' * len(self._shown)}\r", end="", file=sys.stderr, flush=True)
