"""Python runs a signal handler wherever the main thread is. What it raises there is not ours to catch."""

import inspect
import signal
import threading
from itertools import pairwise
from traceback import walk_tb
from types import FrameType

from lightning_gpustats._util.frame_locals import variables_of

_SIGNALS = signal.valid_signals()


def pass_on_if_signalled(error: BaseException) -> None:
    """Raises the error again if a signal handler raised it.

    Call it first in any `except` that the training thread may reach.
    """
    if threading.get_ident() != threading.main_thread().ident:  # No handler runs on any other.
        return
    stack = [frame for frame, _ in walk_tb(error.__traceback__)]
    registered = [getattr(signal.getsignal(number), "__code__", None) for number in _SIGNALS]
    handler_files = [
        frame.f_code.co_filename
        for caller, frame in pairwise(stack)
        if frame.f_code in registered or _was_called_as_handler(frame, caller)
    ]
    # Lightning's own handler of SIGTERM raises where another rank has died, which would hide the first error.
    if handler_files and not handler_files[-1].endswith("signal_connector.py"):
        raise error


def _was_called_as_handler(frame: FrameType, caller: FrameType) -> bool:
    """Tells whether its arguments held a signal's number and then the interrupted frame.

    This finds a handler that is no plain function, or that took itself off before it raised.
    """
    code = frame.f_code
    variables = variables_of(frame)
    arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    return any(
        second is caller and type(first) is int and first in _SIGNALS for first, second in pairwise(arguments)
    )


class ignoring:
    """Works like contextlib.suppress, which would swallow an alarm's TimeoutError as an OSError."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, self._kinds):
            return False
        pass_on_if_signalled(error)
        return True
