"""Turns what a loop is seen to do into labels, batches and steps.

Time is "forward" only if a backward follows it, and a batch is a step's only if the loop trains on it.
Both are known late, so the labels are put right afterwards. All that is in doubt becomes "other".
"""

from dataclasses import dataclass

import torch

from lightning_gpustats._records.job import BatchSize, Work
from lightning_gpustats._records.phases import CHECKPOINT, OTHER, RESTART, VALIDATION
from lightning_gpustats._run.run import Run
from lightning_gpustats._timing.backward import mark_the_wait
from lightning_gpustats._watch.job import Source, UsersLoop

_NO_BATCH = BatchSize()


@dataclass
class Epoch:
    """One pass over an iterable."""

    source: Source
    outer: "Epoch | None" = None
    """The pass in whose body this one runs."""
    size: BatchSize = _NO_BATCH
    """Of its latest batch."""
    fetches: int = 0
    batches: int = 0
    is_open: bool = True
    is_aside: bool = False
    """Whether its latest batch was fetched outside the steps, as in a validation."""
    has_trained: bool = False


class Tracker:
    """For the training thread. The caller guards every call."""

    def __init__(self, run: Run, loop: UsersLoop, first_step: int) -> None:
        self._run, self._timer, self._loop, self._first_step = run, run.timer, loop, first_step
        self._guard = run.notices.guard("the monitor")
        self._times_batches = run.context.options.times_batches
        self._epoch: Epoch | None = None
        self._passed_over: Epoch | None = None
        self._phases: list[str] = []
        self._optimizer_depth = self._backward_depth = 0
        self._has_seen_optimizer = self._has_unused_gradients = False
        self._has_looked = self._is_on_host = self._is_batch_new = False
        self._has_backward = self._has_seen_backward = self._is_evaluating = False

    @property
    def is_training(self) -> bool:
        return self._timer.is_in_step and self._epoch is not None

    @property
    def _is_in_named_pause(self) -> bool:
        return VALIDATION in self._phases or CHECKPOINT in self._phases

    @property
    def _is_batch_under_way(self) -> bool:
        return self._is_batch_new or self._has_backward or self._loop.has_stepped

    def begin_start(self) -> None:
        """`iter` starts the workers. The first fetch may come much later, so only the time is noted."""
        if not self._timer.is_running:
            return
        if not self._is_in_named_pause and (self._loop.has_stepped or not self._is_batch_under_way):
            self.end_batch()
        self._timer.enter(RESTART, "start")

    def end_start(self) -> None:
        self._timer.leave("start")

    def begin_fetch(self, epoch: Epoch) -> None:
        run, timer, loop = self._run, self._timer, self._loop
        if not self._has_looked:
            self._has_looked = True
            loop.look_around()
        loop.source = epoch.source
        was_aside = epoch.is_aside
        is_early_validation = not timer.is_running and loop.expects_training and not torch.is_grad_enabled()
        epoch.is_aside = is_early_validation or self._is_in_named_pause
        if not epoch.is_aside:
            if epoch.fetches or self._is_batch_under_way:  # Otherwise the start belongs to the coming batch.
                self.end_batch()
            if not epoch.fetches:
                epoch.outer = self._epoch if self._epoch and self._epoch.is_open else None
            self._epoch, self._is_on_host = epoch, True
            if not timer.is_running:
                loop.begin_epoch(epoch.source)
                run.begin_loop(self._first_step)
        elif was_aside and timer.is_running:
            run.end_validation_batch()
        epoch.size = _NO_BATCH
        label = "data" if epoch.fetches else RESTART
        timer.enter(label, "fetch") if epoch.is_aside else timer.switch(label)
        epoch.fetches += 1

    def begin_copy(self, batch: object) -> None:
        """Fabric's loader fetches and copies in one call."""
        if self._is_on_host:
            self._is_on_host = False
            self._run.begin_batch(batch)
            self._timer.switch("transfer")

    def end_fetch(self, epoch: Epoch, batch: object) -> None:
        epoch.batches += 1
        if epoch.is_aside:
            self._timer.leave("fetch")
            return
        if self._is_on_host:
            self._run.begin_batch(batch)
        epoch.size = self._run.measure(batch)
        self._epoch = epoch
        self._is_batch_new = True
        self._is_on_host = False
        self._timer.switch("forward")
        if self._times_batches:
            self._timer.start_batch()

    def fail_fetch(self, epoch: Epoch) -> None:
        """No batch came. After an error, the loop may still ask for the next."""
        self._timer.leave("fetch")
        if epoch is self._epoch and self._timer.is_in_step:
            self._is_on_host = False
            if self._timer.label.startswith(("data", "transfer")):
                self._timer.switch(OTHER)

    def exhaust_epoch(self, epoch: Epoch) -> None:
        if epoch.has_trained:
            self._loop.count_epoch(epoch.source, epoch.batches)
        self.end_epoch(epoch)

    def end_epoch(self, epoch: Epoch) -> None:
        """The iterable is exhausted, or was left."""
        self.fail_fetch(epoch)
        if epoch is self._epoch and self._timer.is_in_step:
            if self._is_batch_under_way:
                self.end_batch()
            elif not epoch.has_trained:
                self._timer.disown_batch()
            # Without this end, a validation that comes next would take the last fetch with it.
            self._timer.end_batch()
            self._epoch = epoch.outer if epoch.outer and epoch.outer.is_open else epoch
            if epoch.has_trained:
                self._run.end_epoch()
        epoch.is_open = False
        epoch.size = _NO_BATCH
        epoch.outer = None
        if self._loop.source is epoch.source:
            self._loop.source = self._epoch.source if self._epoch and self._epoch.is_open else Source()

    def end_batch(self) -> None:
        run, timer, loop, epoch = self._run, self._timer, self._loop, self._epoch
        if epoch is None:
            return
        timer.leave("optimizer")  # A step that raised has no hook after it.
        loop.find_compiled_steps()
        needs_optimizer = loop.has_optimizer if self._has_backward else loop.expects_training
        is_step = loop.has_stepped or (self._is_batch_new and not needs_optimizer)
        if timer.label != OTHER:
            self._doubt_forward()
            timer.switch(OTHER)
        if is_step or self._has_backward:
            if not epoch.has_trained:
                loop.begin_epoch(epoch.source)
            # A batch that was fetched and not trained on may have gone into this step, as under zip().
            is_all = epoch.is_open and not (self._passed_over and self._passed_over.is_open)
            epoch.has_trained, loop.has_stepped, self._passed_over = True, False, None
            run.end_batch(Work(epoch.size, is_all), self._first_step + timer.steps if is_step else None)
            run.points.publish()
        else:
            if self._is_batch_new:
                self._passed_over = epoch
                timer.disown_batch()
            run.end_validation_batch()
        self._optimizer_depth = 0
        self._is_batch_new = self._has_backward = self._is_evaluating = False

    def _doubt_forward(self) -> None:
        """No backward came. Only where the loop does not train at all is this its forward."""
        if self._timer.label == "forward" and (self._loop.expects_training or self._has_seen_backward):
            self._timer.switch(OTHER, was=OTHER)

    def begin_backward(self, losses: tuple[object, ...]) -> None:
        timer = self._timer
        self._backward_depth += 1
        if self._backward_depth == 1 and self.is_training:
            self._has_backward = self._has_seen_backward = self._has_unused_gradients = True
            self._is_evaluating = False
            timer.switch("backward", was=self._label_before_backward())
            if self._loop.is_ddp and self._run.context.job.world_size > 1:
                timer.enter(None, "backward")  # To leave it ends the wait.
                mark_the_wait(losses[0], timer, self._guard)

    def _label_before_backward(self) -> str:
        if self._timer.label != "optimizer":
            return "forward" if self._timer.label == OTHER else self._timer.label
        # The optimizer has worked and then called a closure, and nothing tells when it made that call.
        gap = "forward in the optimizer's closure"
        text = f"not measured: {gap}, as it cannot be told from the optimizer's own work."
        self._run.notices.warn_once("closure", text, gap=gap, every_rank=False)
        return OTHER

    def end_backward(self) -> None:
        self._backward_depth -= 1
        if not self._backward_depth and self.is_training:
            self._timer.leave("backward")
            self._timer.switch("optimizer" if self._optimizer_depth else OTHER)

    def begin_optimizer(self) -> None:
        """Calls nest: a GradScaler's, a wrapper's and a base class's."""
        self._optimizer_depth += 1
        if self._optimizer_depth == 1 and self.is_training:
            if self._timer.label == "forward":
                self._timer.switch(OTHER, was=OTHER)
            self._timer.enter("optimizer")

    def expect_closure(self) -> None:
        """The step was given something to call. With no gradients yet, calling it is all that it can do."""
        if not self._has_unused_gradients:
            self.begin_closure()

    def begin_closure(self) -> None:
        if self._timer.label == "optimizer":
            self._timer.switch("forward")

    def end_closure(self) -> None:
        if self._timer.label == "forward":
            self._timer.switch("optimizer")

    def end_optimizer(self, optimizer: object) -> None:
        self._optimizer_depth = max(0, self._optimizer_depth - 1)
        if not self._optimizer_depth and self.is_training:
            if self._timer.label == "forward":  # The closure that we expected made no backward.
                self._timer.switch(OTHER, was=OTHER)
            self._timer.leave("optimizer")
            self._has_unused_gradients = False
            self._loop.stepped(optimizer)
            self._has_seen_optimizer = True

    def set_mode(self, is_training: bool) -> None:
        """From `eval()` to `train()` with no backward between is a validation that was not announced."""
        if is_training and self._is_evaluating:
            self.interrupt()
        self._is_evaluating = not is_training

    def interrupt(self) -> None:
        """The time since the last mark held something besides a forward."""
        if (label := self._timer.label) in ("forward", OTHER) and self.is_training:
            self._doubt_forward()
            self._timer.end_batch()
            self._timer.switch(label)

    def saved(self) -> None:
        """By torch.save. It may be a checkpoint, so the work so far is not called unsaved."""
        if self.is_training:
            self.interrupt()
            self._run.saved()

    def begin_phase(self, name: str) -> None:
        timer = self._timer
        if name != "transfer" and self.is_training:
            self._loop.find_compiled_steps()
        if name == VALIDATION and self._loop.has_stepped:  # The log point must not wait for the validation.
            self.end_batch()
        self._phases.append(name)
        is_in_doubt = name == "transfer" and self._is_evaluating and self._loop.expects_training
        timer.enter(None, "phase")
        if name != "transfer":
            self._doubt_forward()
        timer.enter(None if is_in_doubt else name, "inside the phase")

    def end_phase(self, is_done: bool) -> None:
        self._timer.leave("phase")
        if self._phases.pop() == CHECKPOINT and is_done and CHECKPOINT not in self._phases:
            self._run.saved()

    def finish(self, is_done: bool) -> None:
        """Ends the last batch, and says what was never seen."""
        if self._epoch and self._epoch.is_open:
            self.end_epoch(self._epoch)
        elif self._loop.has_stepped:
            self.end_batch()
        seen = {
            "forward": self._has_seen_backward or not self._loop.expects_training,
            "backward": self._has_seen_backward,
            "optimizer": self._has_seen_optimizer,
        }
        if self._timer.steps and (names := ", ".join(name for name in seen if not seen[name])):
            gap, why = f"time in {names}", "the loop has none, or runs it in a compiled or captured graph"
        elif is_done and not self._timer.steps:
            gap = "step times"
            why = "no optimizer was seen to step" if self._epoch else "no batch came from monitor.batches()"
        else:
            return
        self._run.notices.warn_once("unseen", f"not measured: {gap}, as {why}.", gap=gap, every_rank=False)
