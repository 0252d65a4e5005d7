"""How the process is ending. Python tells an exit handler of an error, and not of an exit code."""

import functools
import sys
from types import FrameType
from typing import NamedTuple, NoReturn

from lightning_gpustats._private_api import cpython
from lightning_gpustats._util import clock


class _Exit(NamedTuple):
    at: float
    code: object


_last_exit: _Exit | None = None


def note_calls_of_exit() -> None:
    """Call it early, since `sys.exit(main())` looks the function up before training begins."""
    leave = sys.exit

    @functools.wraps(leave)
    def noting(code: object = None, /) -> NoReturn:
        global _last_exit
        _last_exit = _Exit(clock.now(), code if code is None or isinstance(code, int) else 1)
        leave(code)  # type: ignore[arg-type]

    sys.exit = noting


def error_at_exit(stepped_at: float, bootstrap: FrameType | None) -> BaseException | None:
    """Returns None where the program has finished. An exit that a step has followed was caught."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if error is None and _last_exit and _last_exit.at >= stepped_at:
        error = SystemExit(_last_exit.code)
    if error is None and bootstrap:
        error = SystemExit(cpython.exit_code_in(bootstrap))
    return None if isinstance(error, SystemExit) and not error.code else error
