"""Reads a frame's variables, and leaves no trace.

Before Python 3.13, `f_locals` refills the one dict that `locals()` and `inspect` hand out for that frame. So
it is read only where the frame has no such dict, and that takes a look at the frame's own memory.
"""

import ctypes
import inspect
import sys
from types import FrameType

_WORD = ctypes.sizeof(ctypes.c_void_p)
_FRAMES_DATA_AT = 3
"""In words, from Python 3.11: where a frame object points to its data."""
_GLOBALS_AND_LOCALS_AT = {(3, 10): (6, 7), (3, 11): (1, 3), (3, 12): (3, 5)}
"""In words, from the start of that data."""


def variables_of(frame: FrameType) -> dict[str, object]:
    """Returns the variables of a function that an error has ended, or that runs on this thread.

    Empty where it cannot be read.
    """
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # A module or a class body.
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    if not _is_dict_unused(frame):
        return {}
    view = frame.f_locals
    variables = dict(view)
    view.clear()  # It stays on the frame, and would keep them alive.
    return variables


def _word_at(address: int, index: int) -> int:
    return ctypes.c_size_t.from_address(address + index * _WORD).value


def _is_dict_unused(frame: FrameType) -> bool:
    """Tells whether it has none, or only the one that we have emptied."""
    # A build that traces references lays its objects out otherwise.
    if sys.implementation.name != "cpython" or hasattr(sys, "getobjects"):
        return False
    globals_at, locals_at = _GLOBALS_AND_LOCALS_AT[sys.version_info[:2]]
    data = _word_at(id(frame), _FRAMES_DATA_AT) if sys.version_info >= (3, 11) else id(frame)
    if _word_at(data, globals_at) != id(frame.f_globals):
        return False
    address = _word_at(data, locals_at)
    if not address:
        return True
    references, kind, length = (_word_at(address, index) for index in range(3))
    return (references, kind, length) == (1, id(dict), 0)
