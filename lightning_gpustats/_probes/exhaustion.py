"""What an error tells of memory that ran out."""

from traceback import walk_tb
from types import CodeType

import torch

from lightning_gpustats._base import frames
from lightning_gpustats._records.memory import Failure
from lightning_gpustats._records.phases import CHECKPOINT, VALIDATION

# By the time that we hear of an error, the timer has left its phase. The names of torch's and Lightning's
# functions in the traceback still tell it. The first that applies wins, since they nest.
_PHASES = (
    (CHECKPOINT, "save_checkpoint save"),
    (VALIDATION, "_run_sanity_check"),
    ("data", "__next__ __iter__"),
    ("transfer", "move_data_to_device"),
    ("backward", "backward"),
    ("other", "_call_callback_hooks"),
    ("forward", "training_step validation_step test_step predict_step _call_impl"),
    ("optimizer", "optimizer_step step"),
)
_GIVEN_THE_BATCH = ("advance", "_evaluation_step", "_predict_step")


def whose_memory(error: BaseException | None) -> str | None:
    """Whose memory ran out, "gpu" or "host", where the error is for want of it."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in text:
        return "host"
    signs = ("CUDA out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return "gpu" if isinstance(error, torch.cuda.OutOfMemoryError) or any(s in text for s in signs) else None


def locate(error: BaseException, entry: CodeType | None, in_validation: bool, batch: int | None) -> Failure:
    """`batch` is our own count, for a loop of the user's own, and for a batch that was never loaded."""
    stack = frames.of_error(error, entry)
    names = {frame.function for frame in stack if _is_frameworks(frame.module)}
    phase = next((phase for phase, signs in _PHASES if names.intersection(signs.split())), None)
    if in_validation and phase != CHECKPOINT:
        phase = VALIDATION
    if entry is not None and phase != "data":
        in_validation_hook = phase == VALIDATION and "_evaluation_step" not in names
        batch = None if in_validation_hook else _lightnings_batch_index(error)
    line = frames.blame(stack)
    if line is None:
        return Failure(phase, None, batch)
    return Failure(phase, None, batch, frames.shown(line[0]), *line[1:])


def _is_frameworks(module: str) -> bool:
    return module.partition(".")[0] in frames.FRAMEWORKS


def _lightnings_batch_index(error: BaseException) -> int | None:
    """None for a hook at an epoch's end, which has no batch."""
    index = None
    for frame, _ in walk_tb(error.__traceback__):  # Outermost first, so the innermost loop's index stays.
        if frame.f_code.co_name in _GIVEN_THE_BATCH and _is_frameworks(str(frame.f_globals.get("__name__"))):
            index = frames.variables_of(frame).get("batch_idx")
    return index if type(index) is int else None
