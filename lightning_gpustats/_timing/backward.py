"""Splits backward under DistributedDataParallel into this rank's own work, and its wait for the others."""

from torch import Tensor
from torch.autograd import Variable

from lightning_gpustats._base.notices import Guard
from lightning_gpustats._records.phases import BACKWARD_WAIT
from lightning_gpustats._timing.timer import PhaseTimer


def mark_the_wait(loss: object, timer: PhaseTimer, guard: Guard) -> None:
    """Call it just before backward. The wait ends when the caller leaves "backward".

    Autograd runs its queued callbacks in order once the gradients are done. Ours is queued first, and DDP's,
    which waits for the all-reduce, later. On CUDA both run on autograd's thread, while ours is blocked.
    """
    if not (isinstance(loss, Tensor) and loss.grad_fn):
        return

    def begin_wait() -> None:
        with guard:
            if timer.label == "backward":
                timer.enter(BACKWARD_WAIT)

    def on_gradient(gradient: Tensor) -> None:
        with guard:
            handle.remove()
            Variable._execution_engine.queue_callback(begin_wait)

    handle = loss.register_hook(on_gradient)
