"""Splits a `training_step` under manual optimization, where Lightning hears only of what goes through it.

Time is "forward" only where a backward follows it. The rest of the step, such as clipping, is "other".
"""

from lightning_gpustats._adapters import hooks
from lightning_gpustats._adapters.hooks import Args, Hooks, Keywords
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._private_api import tensors
from lightning_gpustats._records.labels import OTHER

_BACKWARD = "backward"
_BARE_STEP = "bare optimizer"


class ManualStep:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._depth = 0
        """`manual_backward` holds a call of autograd's engine, and that may hold others."""
        self._is_marked = False
        self._may_be_forward = False

    def listen(self, to: Hooks) -> None:
        """Listens for a bare `loss.backward()`, and for an optimizer that is not Lightning's wrapper."""
        to.wrap(tensors.backward_site(), self._begin_engine, self._end_engine)
        to.hear_optimizers(self._begin_optimizer, self._end_optimizer)

    def begin_backward(self) -> None:
        tape = self._tape
        self._depth += 1
        if self._depth > 1:
            return
        self._is_marked = self._is_in_training_step
        if self._is_marked:
            tape.relabel("forward")
            tape.enter("backward", _BACKWARD)

    def end_backward(self) -> None:
        self._depth = max(0, self._depth - 1)
        if self._is_marked and not self._depth:
            self._tape.leave(_BACKWARD)
            self._doubt_what_follows()

    def end_step(self) -> None:
        self._depth = 0  # A backward that raised has no hook after it.
        self._may_be_forward = False

    @property
    def _is_in_training_step(self) -> bool:
        label = self._tape.label
        return label == "forward" or (label == OTHER and self._may_be_forward)

    def _doubt_what_follows(self) -> None:
        self._tape.relabel(OTHER)
        self._may_be_forward = True

    def _begin_engine(self, listener: object, args: Args, kwargs: Keywords) -> None:
        if hooks.is_backward(kwargs) or not hooks.builds_a_graph(args):
            self.begin_backward()

    def _end_engine(self, listener: object, args: Args, kwargs: Keywords, has_returned: bool) -> None:
        if hooks.is_backward(kwargs) or not hooks.builds_a_graph(args):
            self.end_backward()

    def _begin_optimizer(self, listener: object, args: Args, kwargs: Keywords) -> None:
        """Begins the optimizer's label.

        A closure's forward cannot be told from the optimizer's own work, so such a step gets no label.
        """
        is_bare = self._is_in_training_step and not hooks.closure_in(args, kwargs)
        self._tape.enter("optimizer" if is_bare else None, _BARE_STEP)

    def _end_optimizer(self, listener: object, args: Args, kwargs: Keywords, has_returned: bool) -> None:
        self._tape.leave(_BARE_STEP)
