"""Splits backward under DistributedDataParallel into this rank's own work, and its wait for the others."""

from torch import Tensor

from lightning_gpustats._core.tape import Tape
from lightning_gpustats._private_api import tensors, tracing
from lightning_gpustats._records.labels import BACKWARD_WAIT
from lightning_gpustats._util.notices import Guard


def mark_the_wait(loss: object, tape: Tape, guard: Guard) -> None:
    """Has the tape mark where DDP's wait begins.

    Call it just before backward. The wait ends when the caller leaves "backward".

    Autograd runs its queued callbacks in order once the gradients are done. Ours is queued first, and DDP's,
    which waits for the all-reduce, later. On CUDA both run on autograd's thread, while ours is blocked.
    """
    if not (isinstance(loss, Tensor) and loss.grad_fn) or tracing.is_backward_compiled():
        return

    def begin_wait() -> None:
        with guard:
            if tape.label == "backward":
                tape.enter(BACKWARD_WAIT)

    def on_gradient(gradient: Tensor) -> None:
        with guard:
            handle.remove()
            tensors.call_when_gradients_are_done(begin_wait)

    handle = loss.register_hook(on_gradient)
