"""Under manual optimization, `optimizer.step(closure)` holds a forward that the profiler does not hear of."""

import threading
from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling

from lightning_gpustats._core.run import Run
from lightning_gpustats._private_api import lightning, tensors
from lightning_gpustats._private_api.lightning import Trainer
from lightning_gpustats._records.labels import OTHER
from lightning_gpustats._util.patch import around


class Closures:
    def __init__(self, trainer: Trainer, run: Run) -> None:
        self._tape = run.tape
        self._guard = run.notices.guard("the monitor")
        self._thread = threading.get_ident()
        # With a GradScaler, Lightning calls the closure itself, before the optimizer hears of the step.
        self._has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        begin = partial(run.tape.enter, "forward", "closure")
        self._as_forward = around(run.notices, begin, lambda error: run.tape.leave("closure"))
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step)
            for optimizer in trainer.optimizers
            if tensors.takes_step_hooks(optimizer)
        ]

    def _before_step(self, optimizer: object, args: Any, kwargs: dict[str, Any]) -> Any:
        """Gives the step's new arguments, or None. The closure stays a partial, as Lightning made it."""
        if is_dynamo_compiling() or threading.get_ident() != self._thread:
            return None
        with self._guard:
            if lightning.holds_users_closure(kwargs.get("closure")):
                return args, {**kwargs, "closure": partial(self._as_forward, kwargs["closure"])}
        return None

    def begin_backward(self) -> None:
        """A backward inside the optimizer's time shows a closure that `_before_step` has missed."""
        if self._tape.label == "optimizer":
            self._tape.switch("optimizer", was="forward" if self._has_scaler else OTHER)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
