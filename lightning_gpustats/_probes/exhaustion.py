"""What an error tells of memory that ran out."""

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
    theirs = [frame for frame, _ in stack if frames.module_of(frame).partition(".")[0] in frames.FRAMEWORKS]
    names = {frame.f_code.co_name for frame in theirs}
    phase = next((phase for phase, signs in _PHASES if names.intersection(signs.split())), None)
    if in_validation and phase != CHECKPOINT:
        phase = VALIDATION
    if entry is not None and phase != "data":  # None for a hook at an epoch's end, which has no batch.
        caller = next((frame for frame in theirs if frame.f_code.co_name in _GIVEN_THE_BATCH), None)
        in_validation_hook = phase == VALIDATION and "_evaluation_step" not in names
        index = caller.f_locals.get("batch_idx") if caller and not in_validation_hook else None
        batch = index if type(index) is int else None
    line = frames.blame(stack)
    return (
        Failure(phase, None, batch, frames.shown(line[0]), *line[1:]) if line else Failure(phase, None, batch)
    )
