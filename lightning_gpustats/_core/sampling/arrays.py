"""Tells an operation that may be NumPy's as well as torch's.

`a @ b` and `a.argsort()` look the same for both. So the sign is that the function, or one of its nearest
callers, is seen to have an array.
"""

from collections.abc import Sequence
from types import CodeType

import numpy

from lightning_gpustats._core.sampling.global_names import callee_of, type_of
from lightning_gpustats._core.sampling.outside_torch import is_in_custom_operation
from lightning_gpustats._private_api import bytecode
from lightning_gpustats._util import frames
from lightning_gpustats._util.frames import Frame


def may_work_on_arrays(stack: Sequence[Frame]) -> bool:
    """Tells whether a stack stands at such an operation. The stack is listed innermost first."""
    if not stack or not _suits_arrays(stack[0]):
        return False
    return any(map(_has_an_array, stack)) and not any(map(is_in_custom_operation, stack))


def _suits_arrays(frame: Frame) -> bool:
    instruction = _instruction_unless_plumbing(frame)
    if instruction is None:
        return False
    if bytecode.is_operator(*instruction):
        return True
    is_a_modules_function = bool(callee_of(frame).home)  # As `torch.sum` is.
    return not is_a_modules_function and bytecode.method_called(*instruction) in vars(numpy.ndarray)


def _has_an_array(frame: Frame) -> bool:
    """Tells whether the function calls `.numpy()` or reads a global array.

    To use NumPy is no such sign: healthy steps draw one number from it, as mixup does.
    """
    instruction = _instruction_unless_plumbing(frame)
    if instruction is None:
        return False
    code, _ = instruction
    if "numpy" in bytecode.attributes_read(code):
        return True
    return any(issubclass(type_of(frame, name), numpy.ndarray) for name in bytecode.globals_read(code))


def _instruction_unless_plumbing(frame: Frame) -> tuple[CodeType, int] | None:
    """Returns where the frame stands, unless it is a framework's, whose operands are tensors."""
    return None if frames.is_plumbing(frame) else frame.instruction
