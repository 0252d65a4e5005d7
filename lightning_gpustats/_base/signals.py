"""Python runs a signal handler wherever the main thread is. What it raises there is not ours to catch."""

import signal
from itertools import pairwise
from traceback import walk_tb
from types import FrameType

_SIGNALS = signal.valid_signals()


def pass_on_if_signalled(error: BaseException) -> None:
    """Call it first in any `except` that the training thread may reach."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    registered = [getattr(signal.getsignal(number), "__code__", None) for number in _SIGNALS]
    handlers = [
        frame for caller, frame in pairwise(frames) if frame.f_code in registered or _was_given(frame, caller)
    ]
    # Lightning's own handler of SIGTERM raises where another rank has died, which would hide the first error.
    if handlers and not handlers[-1].f_code.co_filename.endswith("signal_connector.py"):
        raise error


def _was_given(frame: FrameType, caller: FrameType) -> bool:
    """A handler is given the frame that it interrupts. One that has deleted it is still registered."""
    values = [
        item for value in frame.f_locals.values() for item in (value if type(value) is tuple else [value])
    ]
    return any(value is caller for value in values)


class ignoring:
    """As contextlib.suppress, which would swallow an alarm's TimeoutError with any other OSError."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, self._kinds):
            return False
        pass_on_if_signalled(error)
        return True
