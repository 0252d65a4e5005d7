"""Tells which lines may have been given the time of the code just before them.

Python lets another thread look only at a call, at a function's start and at a loop's end. So an operator that
holds the GIL, as in `x in a_list`, is seen at the next of those, and so is the freeing of a large object.

A look also takes a moment to get the GIL, and longer where no core is free. If Python meanwhile reaches a
call that lets go of the GIL, as torch's do, that call is seen in place of the Python before it.
"""

from collections import defaultdict

from lightning_gpustats._core.sampling.long_calls import Look
from lightning_gpustats._private_api import bytecode
from lightning_gpustats._util import frames

_MOST_LINES = 1000


def may_follow_its_cause(look: Look, blamed: frames.Line | None) -> bool:
    """Tells whether the blamed line may only follow the code that held the GIL.

    Where the look is deep inside a call of the blamed line's, that line was running all along.
    """
    # This comes first, since to disassemble the frameworks' functions would cost more than the look.
    if not any(frame.line == blamed for frame in look.stack[:2]):
        return False
    innermost = look.stack[0]
    if look.found_gil_taken and _may_have_let_go_of_the_gil(innermost):
        # torch.nn.functional and NumPy have one short function between the line and the operation.
        may_be_the_caller = frames.author_of(innermost.file, innermost.module) != frames.USER
    elif look.was_kept_waiting:
        may_be_the_caller = innermost.instruction is not None and bytecode.is_at_start(*innermost.instruction)
    else:
        return False
    return any(frame.line == blamed for frame in look.stack[: 1 + may_be_the_caller])


def _may_have_let_go_of_the_gil(frame: frames.Frame) -> bool:
    """Tells whether it stands in C. Nothing shows whether that let go, or was made to as it ended."""
    return frame.instruction is not None and not bytecode.is_interpreting(*frame.instruction)


class HeldLines:
    """Holds the lines for which that is so for most of their time."""

    def __init__(self) -> None:
        self._excess_s = defaultdict[object, float](float)

    def add(self, line: frames.Line | None, seconds: float, *, may_follow_cause: bool) -> None:
        if line in self._excess_s or len(self._excess_s) < _MOST_LINES:
            self._excess_s[line] += seconds if may_follow_cause else -seconds

    def __contains__(self, line: object) -> bool:
        return self._excess_s.get(line, 0.0) > 0
