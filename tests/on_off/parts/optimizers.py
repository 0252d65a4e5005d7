"""Optimizers, and the ways in which a loop steps them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from tests.on_off import journal
from tests.on_off.parts import Parts, has_own_loop, is_plain_torch

LEARNING_RATE = 0.05


class UsersOptimizer(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": LEARNING_RATE})

    def zero_grad(self, *args, **kwargs):
        journal.called("optimizer", "zero_grad", *args, **kwargs)
        super().zero_grad(*args, **kwargs)


class TakesModel(UsersOptimizer):
    """Its argument can be called, and is no closure."""

    @torch.no_grad()
    def step(self, model):
        journal.called("optimizer", "step", model)
        for weight in model.parameters():
            weight -= LEARNING_RATE * weight.grad


class NotesClosure(UsersOptimizer):
    """The journal knows the loop's own closure by its identity, so a wrapper around it shows."""

    def step(self, closure):
        journal.called("optimizer", "step", closure)
        loss = closure()
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                weight -= LEARNING_RATE * weight.grad
        return loss


def step_after_backward(optimizer, closure, model):
    closure()
    optimizer.step()


def step_with_closure(optimizer, closure, model):
    optimizer.step(closure)


def step_with_closure_by_name(optimizer, closure, model):
    optimizer.step(closure=closure)


def step_with_model(optimizer, closure, model):
    closure()
    optimizer.step(model)


@dataclass(frozen=True)
class Recipe:
    make: Callable
    """Takes the weights."""
    step: Callable = step_after_backward
    """Not used under automatic optimization, where the Trainer steps."""


OPTIMIZERS = Parts()
OPTIMIZERS.add("SGD", Recipe(partial(torch.optim.SGD, lr=LEARNING_RATE, momentum=0.5)))
OPTIMIZERS.add("Adam", Recipe(torch.optim.Adam))
OPTIMIZERS.add("LBFGS", Recipe(partial(torch.optim.LBFGS, lr=0.01, max_iter=2), step_with_closure_by_name))
OPTIMIZERS.add("notes its closure", Recipe(NotesClosure, step_with_closure))
OPTIMIZERS.add("takes the model", Recipe(TakesModel, step_with_model), only_if=is_plain_torch)

ACCUMULATIONS = Parts()
"""Batches in a step."""
ACCUMULATIONS.add("none", 1)
ACCUMULATIONS.add("2 batches", 2)
ACCUMULATIONS.add("3 batches", 3)  # An epoch ends in the middle of a step.


def takes_no_argument(program):
    return program.optimizer in ("SGD", "Adam")


STEPPING = Parts()
STEPPING.add("step hooks")
STEPPING.add("bare backward", only_if=lambda program: program.front_end == "manual Trainer")
STEPPING.add("GradScaler", only_if=lambda program: is_plain_torch(program) and takes_no_argument(program))
STEPPING.add("summed losses", only_if=is_plain_torch)
STEPPING.add(
    "compiled", only_if=lambda program: has_own_loop(program) and takes_no_argument(program), is_slow=True
)


def note_step(when, optimizer, args, kwargs):
    journal.called("step hook", when, optimizer, *args, **kwargs)


def make_optimizer(run, model):
    optimizer = OPTIMIZERS[run.program.optimizer].make(model.parameters())
    if "step hooks" in run.program.stepping:
        # Dynamo must not trace into the journal, whose growth would make it compile again.
        hook = torch.compiler.disable(note_step) if "compiled" in run.program.stepping else note_step
        optimizer.register_step_pre_hook(partial(hook, "before"))
        optimizer.register_step_post_hook(partial(hook, "after"))
    return run.track(optimizer, "optimizer")


class Stepper:
    """Trains on one batch at a time, wherever the user's own code does the stepping."""

    def __init__(self, run):
        self._run = run
        self._scaler = None
        self._kept_losses = []
        if "GradScaler" in run.program.stepping:
            # The scale soon overflows, so some steps are skipped.
            self._scaler = torch.amp.GradScaler("cpu", growth_factor=2.0**50, growth_interval=1)

    def train(self, model, optimizer, features, backward):
        run = self._run

        def closure():
            loss = model(features)
            while self._kept_losses:
                loss = loss + self._kept_losses.pop()
            backward(self._scaler.scale(loss) if self._scaler else loss)
            return loss

        is_accumulating = (run.batches + 1) % ACCUMULATIONS[run.program.accumulation]
        if is_accumulating and "summed losses" in run.program.stepping:
            self._kept_losses.append(model(features))
        elif is_accumulating:
            closure()
        else:
            self._step(optimizer, run.track(closure, "closure"), model)
            optimizer.zero_grad()

    def _step(self, optimizer, closure, model):
        program = self._run.program
        if self._scaler:
            closure()
            self._scaler.step(optimizer)
            self._scaler.update()
        elif "compiled" in program.stepping:
            closure()
            torch.compile(step_alone, backend="eager")(optimizer)
        else:
            OPTIMIZERS[program.optimizer].step(optimizer, closure, model)


def step_alone(optimizer):
    optimizer.step()
