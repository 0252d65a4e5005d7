"""How the process is ending. Python tells an exit handler of an error, and not of an exit code."""

import functools
import sys
import threading
from traceback import walk_stack
from types import FrameType
from typing import NamedTuple, NoReturn

from lightning_gpustats._private_api import bytecode, cpython

_SPAWN = "torch.multiprocessing.spawn"


class _Exit(NamedTuple):
    error: BaseException
    outermost: FrameType
    """It shows afterwards whether the exit was caught."""


_last_exit: _Exit | None = None


class _ForgetsIfCaught:
    """Forgets an exit that the program has caught: one whose traceback is freed while the program runs."""

    def __init__(self, noted: _Exit) -> None:
        self._noted = noted

    def __del__(self) -> None:
        if (
            not sys.is_finalizing()
            and _last_exit is self._noted
            and outermost_frame() is self._noted.outermost
        ):
            forget()


def note_calls_of_exit() -> None:
    """Has `sys.exit` note its code.

    Call it early, since `sys.exit(main())` looks the function up before training begins.
    """
    leave = sys.exit

    @functools.wraps(leave)
    def noting(code: object = None, /) -> NoReturn:
        global _last_exit
        caller = sys._getframe().f_back
        # torch's spawn turns a rank's error into an exit.
        is_for_an_error = caller is not None and caller.f_globals.get("__name__") == _SPAWN
        error = sys.exc_info()[1] if is_for_an_error else None
        # Any other thread only ends itself, and an exit handler's call changes no exit code.
        outermost = outermost_frame()
        if outermost and threading.main_thread().is_alive():
            plain_code = code if code is None or isinstance(code, int) else 1
            _last_exit = _Exit(error or SystemExit(plain_code), outermost)
            # The traceback keeps this frame, and so this variable, alive.
            # multiprocessing catches every exit, and then ends the process with its code.
            _kept_by_traceback = None if cpython.bootstrap_frame() else _ForgetsIfCaught(_last_exit)
        del caller, outermost
        leave(code)  # type: ignore[arg-type]

    sys.exit = noting


def forget() -> None:
    """Forgets the last exit, and so lets go of the program's frame and its globals."""
    global _last_exit
    _last_exit = None


def outermost_frame() -> FrameType | None:
    """Returns the main thread's outermost frame, or None on any other thread."""
    if threading.current_thread() is not threading.main_thread():
        return None
    return [frame for frame, _ in walk_stack(sys._getframe())][-1]


def has_raised_its_own_exit(outermost: FrameType | None) -> bool:
    """Tells whether a program that ends with no error has raised SystemExit, whose code nothing shows."""
    return outermost is not None and _last_exit is None and not bytecode.has_returned(outermost)


def error_at_exit(bootstrap: FrameType | None) -> BaseException | None:
    """Returns None where the program has finished."""
    error = sys.exc_info()[1] or _uncaught_error()
    if error is None and bootstrap:
        error = SystemExit(cpython.exit_code_in(bootstrap))
    has_exited = isinstance(error, SystemExit) and error.code
    if _last_exit and (has_exited or (error is None and not bytecode.has_returned(_last_exit.outermost))):
        error = _last_exit.error
    return None if isinstance(error, SystemExit) and not error.code else error


def _uncaught_error() -> BaseException | None:
    """Returns the error that has left the program. A console inside the program records its errors too."""
    traceback = getattr(sys, "last_traceback", None)
    has_left = traceback is not None and traceback.tb_frame.f_back is None
    return getattr(sys, "last_value", None) if has_left else None
