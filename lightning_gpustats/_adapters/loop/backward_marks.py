"""What a backward means to any loop of the user's own, whether it is told or observed."""

from torch import Tensor

from lightning_gpustats._adapters.loop import graphs
from lightning_gpustats._adapters.loop.device import DeviceFinder
from lightning_gpustats._adapters.loop.job import UsersLoop
from lightning_gpustats._core.backward import mark_the_wait
from lightning_gpustats._core.run import Run
from lightning_gpustats._records.labels import OTHER


class BackwardMarks:
    """Marks the outermost backward, on the training thread."""

    def __init__(self, run: Run, loop: UsersLoop, device: DeviceFinder) -> None:
        self.was_seen = False
        self._run = run
        self._loop = loop
        self._device = device
        self._guard = run.notices.guard("the monitor")
        self._is_ddp = False
        self._is_waiting_for_ranks = False

    def meet_first(self, losses: tuple[object, ...]) -> list[Tensor]:
        """Learns the model and its device from the losses, and returns the weights that they train."""
        self.was_seen = True
        trained = graphs.weights_behind(losses)
        self._loop.meet_first_backward(trained)
        self._is_ddp = bool(self._loop.ddp_models()) and self._run.context.job.world_size > 1
        # The loss counts too, since weights may wait on the CPU between their turns on the GPU.
        self._device.look_at([*trained, *(loss for loss in losses if isinstance(loss, Tensor))])
        return trained

    def begin(self, losses: tuple[object, ...], *, was: str | None, fills_gradients: bool) -> None:
        """Begins a backward. `was` is the label that the time before it turns out to have had."""
        tape = self._run.tape
        tape.switch("backward", was=was)
        self._is_waiting_for_ranks = fills_gradients and self._is_ddp
        if fills_gradients:
            self._run.show_loss(losses[0])
        if self._is_waiting_for_ranks:
            tape.enter(None, "backward")  # `end` leaves this, which ends the wait.
            mark_the_wait(losses[0], tape, self._guard)

    def end(self, *, is_in_optimizer: bool) -> None:
        tape = self._run.tape
        if self._is_waiting_for_ranks:
            tape.leave("backward")
        tape.switch("optimizer" if is_in_optimizer else OTHER)
