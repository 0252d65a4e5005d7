"""What an error tells of memory that ran out."""

from traceback import walk_tb
from types import CodeType

import torch

from lightning_gpustats._private_api import stack_signs
from lightning_gpustats._records.labels import CHECKPOINT, VALIDATION
from lightning_gpustats._records.memory import Failure
from lightning_gpustats._util import frames
from lightning_gpustats._util.frame_locals import variables_of

_SIGNS_OF_GPU = ("CUDA out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def whose_memory(error: BaseException | None) -> str | None:
    """Returns either "gpu" or "host", where the error is for want of memory."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in text:
        return "host"
    if isinstance(error, torch.cuda.OutOfMemoryError) or any(sign in text for sign in _SIGNS_OF_GPU):
        return "gpu"
    return None


def locate(
    error: BaseException, entry: CodeType | None, *, in_validation: bool, batch: int | None
) -> Failure:
    """Tells where memory ran out.

    By the time that we hear of an error, the tape has left its phase. The traceback still tells it.

    `batch` is our own count. It serves a loop of the user's own, and a batch that was never loaded.
    """
    stack = frames.of_error(error, entry)
    functions = {frame.function for frame in stack if _is_frameworks(frame.module)}
    phase = next(
        (phase for phase, signs in stack_signs.PHASES_OF_ERROR if functions.intersection(signs)), None
    )
    if in_validation and phase != CHECKPOINT:
        phase = VALIDATION
    if entry is not None and phase != "data":
        is_in_validation_hook = phase == VALIDATION and stack_signs.EVALUATION_STEP not in functions
        batch = None if is_in_validation_hook else _frameworks_batch_index(error)
    line = frames.blame(stack)
    if line is None:
        return Failure(phase, batch=batch)
    file, number, function = line
    return Failure(phase, batch=batch, file=frames.shown(file), line=number, function=function)


def _is_frameworks(module: object) -> bool:
    return str(module).partition(".")[0] in frames.FRAMEWORKS


def _frameworks_batch_index(error: BaseException) -> int | None:
    """Returns the index of the batch that failed. None for a hook at an epoch's end, which has no batch."""
    index = None
    for frame, _ in walk_tb(error.__traceback__):  # Outermost first, so the innermost loop's index stays.
        if frame.f_code.co_name in stack_signs.GIVEN_BATCH_INDEX and _is_frameworks(
            frame.f_globals.get("__name__")
        ):
            index = variables_of(frame).get("batch_idx")
    return index if type(index) is int else None
