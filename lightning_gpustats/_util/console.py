"""Output that can neither raise nor change the process's exit code."""

import io
import logging
import os
import sys
from collections.abc import Callable

from lightning_gpustats._util.signals import ignoring

# Not `warnings`: under `-W error` those would end the run.
log = logging.getLogger("lightning_gpustats")


has_open_bar: Callable[[], bool] = bool
"""The adapters replace it. Only a private name of tqdm's tells, and this folder may use none."""


def show(text: str) -> None:
    """Prints the text, with escapes for the characters that stdout's encoding lacks."""

    def write() -> None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        # Not print, and no flush: in Jupyter, rich's stand-in for stdout would recurse without end.
        sys.stdout.write(_after_bar() + text.encode(encoding, "backslashreplace").decode(encoding) + "\n")

    _write_safely(write, sys.stdout, sys.__stdout__)


def warn(text: str) -> None:
    def write() -> None:
        if log.isEnabledFor(logging.WARNING) and (line_break := _after_bar()):
            sys.stderr.write(line_break)
        log.warning("%s", text)

    _write_safely(write, sys.stderr, sys.__stderr__)


def _after_bar() -> str:
    """Returns a line break where a progress bar has left the cursor at the end of its line."""
    return "\n" if has_open_bar() else ""


def _write_safely(write: Callable[[], object], *streams: object) -> None:
    files = [stream for stream in streams if isinstance(stream, io.TextIOWrapper)]
    # Leave alone a stream that already fails to flush: its buffer holds the user's own text.
    working = [file for file in files if _flushes(file)]
    with ignoring(Exception):  # There is nowhere left to tell of it.
        write()
    for file in working:
        if not _flushes(file):
            _discard_buffer(file)


def _flushes(file: io.TextIOWrapper) -> bool:
    with ignoring(OSError, ValueError, RuntimeError):
        file.flush()
        return True
    return False


def _discard_buffer(file: io.TextIOWrapper) -> None:
    """Drops what a broken stream still holds.

    Python would try to write our text again as it exits, and then exit with 120.

    A buffer can only be emptied by writing it, so for that instant the file's descriptor leads nowhere.
    """
    with ignoring(OSError, ValueError), open(os.devnull, "wb") as nowhere:
        kept = os.dup(file.fileno())
        os.dup2(nowhere.fileno(), file.fileno())
        _flushes(file)
        os.dup2(kept, file.fileno())
        os.close(kept)
