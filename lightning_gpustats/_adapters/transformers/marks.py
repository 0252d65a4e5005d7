"""Marks the Trainer's phases on the tape. Its callbacks hear of no batch, so a few methods are wrapped."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_gpustats._adapters.hooks import Args, Hooks, Keywords, builds_a_graph, is_backward
from lightning_gpustats._adapters.transformers.methods import WrappedMethods
from lightning_gpustats._core.backward import mark_the_wait
from lightning_gpustats._core.batch_size import BatchSize
from lightning_gpustats._core.run import Run
from lightning_gpustats._private_api import tensors
from lightning_gpustats._private_api.accelerate import batch_copy_site
from lightning_gpustats._records.labels import CHECKPOINT, OTHER, RESTART, VALIDATION, nested
from lightning_gpustats._util.patch import Action, After, around


class Marks:
    """Marks the phases of one Trainer. For the training thread. The caller guards the public methods."""

    def __init__(self, trainer: Any, run: Run) -> None:
        self._trainer = trainer
        self._run = run
        self._tape = run.tape
        self._guard = run.notices.guard("the monitor")
        self._is_fit = run.context.job.stage == "fit"
        self._hooks = Hooks(self, run.notices)
        self._methods = WrappedMethods()
        self._size = BatchSize()
        self._most_samples: int = trainer.args.train_batch_size
        self._is_first_fetch = True
        """Of a pass over a loader, which starts its workers."""
        self._is_between_eval_batches = not self._is_fit
        self._backward_depth = 0
        self._is_in_training_step = False
        self._is_ddp = False

    def install(self) -> None:
        trainer = self._trainer
        self._methods.wrap(trainer, "prediction_step", self._prediction_step)
        self._hooks.wrap(batch_copy_site(), Marks._begin_copy, Marks._end_copy)
        if not self._is_fit:
            return
        self._around(trainer, "get_batch_samples", self._begin_fetch, self._leaving("fetch"))
        self._methods.wrap(trainer, "training_step", self._training_step)
        self._hooks.wrap(tensors.backward_site(), Marks._begin_backward, Marks._end_backward)
        self._around(trainer.accelerator, "clip_grad_norm_", self._begin_clipping, lambda error: None)
        for method in ("evaluate", "predict"):
            self._around(trainer, method, self._begin_evaluation, self._end_evaluation)
        self._around(trainer, "save_model", partial(self._tape.enter, CHECKPOINT), self._end_saving_model)
        if self._run.context.job.world_size > 1:
            self._around(trainer.accelerator, "gather", self._begin_gathering, self._leaving("gather"))

    def remove(self) -> None:
        self._hooks.remove()
        self._trainer = None  # We and our hooks refer to each other, and so last until a collection.
        self._methods.remove()

    def _around(self, owner: object, name: str, before: Action, after: After) -> None:
        self._methods.wrap(owner, name, around(self._run.notices, before, after))

    def _leaving(self, key: str) -> After:
        return lambda error: self._tape.leave(key)

    # Training.

    def begin_training(self) -> None:
        """Begins the loop.

        It comes again where auto_find_batch_size has caught an error in the first step.
        """
        self._is_ddp = bool(self._run.context.job.loop.ddp_models())
        if self._tape.is_running:
            self._tape.switch(OTHER)
        else:
            self._run.begin_loop(self._trainer.state.global_step + 1)

    def begin_epoch(self) -> None:
        self._is_first_fetch = True

    def _next_fetch(self) -> str:
        label = RESTART if self._is_first_fetch else "data"
        self._is_first_fetch = False
        return label

    def _begin_fetch(self) -> None:
        """Begins the fetch of all the batches of one step."""
        self._tape.enter(self._next_fetch(), "fetch")

    def _begin_copy(self, args: Args, kwargs: Keywords) -> None:
        self._note_evaluations_fetch()
        self._tape.enter("transfer" if self._tape.label.startswith("data") else None, "copy")

    def _end_copy(self, args: Args, kwargs: Keywords, has_returned: bool) -> None:
        self._tape.leave("copy")

    def _begin_gathering(self) -> None:
        """Begins a wait for the other ranks.

        The ranks add up their counts of tokens at the end of a fetch, and so wait for each other there.
        """
        is_between_phases = self._tape.label in ("data", RESTART, OTHER)
        self._tape.enter("rank_wait" if is_between_phases else None, "gather")

    def _training_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._guard:
            self._show(_inputs_among(args, kwargs))
            self._tape.enter("forward", "training step")
        self._is_in_training_step = True
        try:
            return step(*args, **kwargs)
        finally:
            self._is_in_training_step = False
            with self._guard:
                self._tape.leave("training step")

    def _show(self, batch: object) -> None:
        self._run.show_batch(batch)
        self._size = self._run.measure(batch)
        # GRPO's loader gives a whole generation's prompts each time, and a step trains on one slice of them.
        if self._is_fit and self._size.samples > self._most_samples:
            self._size = self._size.as_part()
        if self._run.context.options.times_batches:
            self._run.begin_batch()

    def _begin_backward(self, args: Args, kwargs: Keywords) -> None:
        self._backward_depth += 1
        if self._backward_depth == 1 and self._is_steps_own_backward(args, kwargs):
            # What lies between two backward passes of one batch is the second's forward.
            self._tape.switch("backward", was="forward")
            if is_backward(kwargs):
                self._run.show_loss(args[0][0])
            if self._is_ddp and is_backward(kwargs):
                mark_the_wait(args[0][0], self._tape, self._guard)

    def _end_backward(self, args: Args, kwargs: Keywords, has_returned: bool) -> None:
        self._backward_depth -= 1
        if not self._backward_depth and self._tape.label.startswith("backward"):
            self._tape.switch(OTHER)

    def _is_steps_own_backward(self, args: Args, kwargs: Keywords) -> bool:
        """Tells whether a backward is the step's own. A gradient penalty's is part of forward."""
        is_in_step = self._is_in_training_step and self._tape.is_in_step
        return is_in_step and (is_backward(kwargs) or not builds_a_graph(args))

    def _begin_clipping(self) -> None:
        """Begins the optimizer's phase.

        Nothing but the optimizer's step follows the Trainer's own clipping.
        """
        if not self._is_in_training_step:
            self.begin_optimizer()

    def begin_optimizer(self) -> None:
        if self._tape.label == OTHER:
            self._tape.switch("optimizer")

    def end_optimizer(self) -> None:
        if self._tape.label == "optimizer":
            self._tape.switch(OTHER)

    def end_batch(self) -> None:
        self._run.end_batch(self._size, None)

    def end_step(self) -> None:
        self.end_optimizer()
        control = self._trainer.control
        step = self._trainer.state.global_step
        self._run.end_batch(self._size, step, stopping=control.should_training_stop)
        if control.should_log:  # As under logging_first_step.
            self._run.points.open(step)

    def end_epoch(self) -> None:
        self._run.end_epoch()
        if self._trainer.control.should_log and self._tape.step is not None:
            self._run.points.open(self._tape.step)

    # Evaluation.

    def _begin_evaluation(self) -> None:
        self._tape.enter(VALIDATION if self._tape.is_running else None, "evaluation")
        self._is_first_fetch = True
        self._is_between_eval_batches = self._tape.is_running

    def _end_evaluation(self, error: BaseException | None) -> None:
        self._is_between_eval_batches = False
        self._is_first_fetch = not self._tape.batches_in_epoch
        self._tape.leave("evaluation")

    def _note_evaluations_fetch(self) -> None:
        """Labels an evaluation's fetch.

        Only as a batch arrives is it known that the time since the last was a fetch, and no metric.
        """
        if not self._is_between_eval_batches:
            return
        self._is_between_eval_batches = False
        if not self._tape.is_running:
            self._run.begin_loop()
        label = self._next_fetch()
        self._tape.switch(label, was=nested(self._tape.label, label))

    def _prediction_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._guard:
            self._note_evaluations_fetch()
            if not self._is_fit:
                self._show(_inputs_among(args, kwargs))
            if self._is_evaluating:
                self._tape.switch("forward")
        outputs = step(*args, **kwargs)
        with self._guard:
            if self._is_evaluating:
                self._tape.switch(OTHER)
        return outputs

    @property
    def _is_evaluating(self) -> bool:
        return not self._is_fit or self._tape.label.startswith(VALIDATION)

    def end_eval_batch(self) -> None:
        if self._is_fit:
            self._run.end_other_batch()
        else:
            self._run.end_batch(self._size, self._tape.steps)
        self._is_between_eval_batches = self._is_evaluating

    # Saving.

    def _end_saving_model(self, error: BaseException | None) -> None:
        """Ends the saving of the model.

        The Trainer's own checkpoint goes on with the optimizer's state, until `end_checkpoint`.
        """
        if error or not self._trainer.control.should_save:
            self._tape.leave(CHECKPOINT)
        if not error:
            self._run.may_have_saved()

    def end_checkpoint(self) -> None:
        self._run.saved()
        self._tape.leave(CHECKPOINT)


def _inputs_among(args: Args, kwargs: Keywords) -> object:
    """Returns the inputs among the arguments of a step's method, which takes the model first."""
    return args[1] if len(args) > 1 else kwargs.get("inputs")
