"""Turns what a loop is seen to do into labels, batches and steps.

Time is "forward" only if a backward follows it, and a batch is a step's only if the loop trains on it.
Both are known late, so the labels are put right afterwards. All that is in doubt becomes "other".
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from lightning_gpustats._adapters.loop import graphs, unseen
from lightning_gpustats._adapters.loop.backward_marks import BackwardMarks
from lightning_gpustats._adapters.loop.device import DeviceFinder
from lightning_gpustats._adapters.loop.job import UsersLoop
from lightning_gpustats._adapters.loop.no_grad_lines import NoGradLines
from lightning_gpustats._adapters.loop.source import BatchSource
from lightning_gpustats._adapters.loop.summed_losses import SummedLosses
from lightning_gpustats._core import weights
from lightning_gpustats._core.batch_size import BatchSize
from lightning_gpustats._core.run import Run
from lightning_gpustats._core.tape import WARMUP_STEPS
from lightning_gpustats._records.labels import CHECKPOINT, OTHER, RESTART, VALIDATION

_NO_BATCH = BatchSize()


@dataclass
class Epoch:
    """One pass over an iterable."""

    source: BatchSource
    find_iterator: Callable[[], object]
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


def _if_open(epoch: Epoch | None) -> Epoch | None:
    return epoch if epoch and epoch.is_open else None


class Tracker:
    """Marks a loop whose batches the user hands over.

    For the training thread. The caller guards every call.
    """

    def __init__(self, run: Run, loop: UsersLoop, device: DeviceFinder, first_step: int) -> None:
        self._run = run
        self._tape = run.tape
        self._loop = loop
        self._first_step = first_step
        self._times_batches = run.context.options.times_batches
        self._device = device
        self._forward = graphs.ForwardFinder()
        self._backward = BackwardMarks(run, loop, device)
        self._summed_losses = SummedLosses()
        self._no_grad_lines = NoGradLines()
        self._unusual_block: tuple[int, str] | None = None
        """An unusual block without gradients that the loop is inside, and the label that it interrupted."""
        self._has_looked_around = False
        self._epoch: Epoch | None = None
        self._passed_over: Epoch | None = None
        """The pass whose latest batch was fetched, and not trained on."""
        self._phases: list[str] = []
        """Those that the user has named, and is inside."""
        self._optimizer_depth = 0
        self._backward_depth = 0
        # Of the whole run.
        self._has_seen_optimizer = False
        self._captured_on: BatchSource | None = None
        """The one on whose batch a step was captured in a CUDA graph. Its replays call no hook."""
        self._has_unused_gradients = False
        # Of the batch under way.
        self._keeps_its_loss = False
        self._is_batch_on_host = False
        self._is_batch_new = False
        self._has_backward = False
        self._is_in_eval_mode = False

    @property
    def _is_training(self) -> bool:
        return self._epoch is not None and self._tape.is_in_step

    @property
    def _is_in_named_pause(self) -> bool:
        return VALIDATION in self._phases or CHECKPOINT in self._phases

    @property
    def _is_batch_under_way(self) -> bool:
        return self._is_batch_new or self._has_backward or self._loop.has_stepped

    # Fetching.

    def begin_start(self) -> None:
        """Begins a loader's start.

        `iter` starts the workers. The first fetch may come much later, so only the time is noted.
        """
        if not self._tape.is_running:
            return
        if not self._is_in_named_pause and (self._loop.has_stepped or not self._is_batch_under_way):
            self._end_batch()
        self._tape.enter(RESTART, "start")

    def end_start(self) -> None:
        self._tape.leave("start")

    def begin_fetch(self, epoch: Epoch) -> None:
        tape = self._tape
        loop = self._loop
        if not self._has_looked_around:
            self._has_looked_around = True
            loop.look_around()
        loop.source = epoch.source
        label = "data" if epoch.fetches else RESTART
        is_early_validation = not tape.is_running and loop.expects_training and not torch.is_grad_enabled()
        if is_early_validation or self._is_in_named_pause:
            if epoch.is_aside and tape.is_running:
                self._run.end_other_batch()
            epoch.is_aside = True
            tape.enter(label, "fetch")
        else:
            epoch.is_aside = False
            self._begin_batch_of_step(epoch)
            tape.switch(label)
        epoch.size = _NO_BATCH
        epoch.fetches += 1

    def _begin_batch_of_step(self, epoch: Epoch) -> None:
        if self._forward.begin_fetch():
            self._end_forward_before_fetch()
        if epoch.fetches or self._is_batch_under_way:  # Otherwise the loader's start belongs to this batch.
            self._end_batch()
        if not epoch.fetches:
            epoch.outer = _if_open(self._epoch)
        self._epoch = epoch
        self._is_batch_on_host = True
        if not self._tape.is_running:
            self._loop.begin_epoch(epoch.source)
            self._run.begin_loop(self._first_step)

    def _end_forward_before_fetch(self) -> None:
        """Ends a forward whose backward comes after the next fetch, or after several."""
        if self._tape.label == "forward" and self._epoch:
            self._keeps_its_loss = self._summed_losses.are_expected_of(self._epoch.source)
        if self._keeps_its_loss or self._tape.label == OTHER:
            self._tape.switch(OTHER, was="forward")

    def begin_copy(self, batch: object) -> None:
        """Begins the copy to the device. Fabric's loader fetches and copies in one call."""
        if self._is_batch_on_host:
            self._is_batch_on_host = False
            self._run.show_batch(batch)
            self._tape.switch("transfer")

    def begin_copy_in_fetch(self) -> None:
        """Begins a copy inside a fetch.

        Accelerate's loader copies a batch, and then fetches the one after it.
        """
        self._tape.enter("transfer" if self._tape.label.startswith("data") else None, "copy")

    def end_copy_in_fetch(self) -> None:
        self._tape.leave("copy")

    def end_fetch(self, epoch: Epoch, batch: object) -> None:
        epoch.batches += 1
        if epoch.is_aside:
            self._tape.leave("fetch")
            return
        if self._is_batch_on_host:
            self._run.show_batch(batch)
        epoch.size = self._run.measure(batch)
        self._epoch = epoch
        self._is_batch_new = True
        self._is_batch_on_host = False
        self._tape.switch("forward")
        self._forward.begin_stretch()
        if self._times_batches:
            self._run.begin_batch()

    def fail_fetch(self, epoch: Epoch) -> None:
        """Ends a fetch that gave no batch. After an error, the loop may still ask for the next."""
        self._tape.leave("fetch")
        if epoch is self._epoch and self._tape.is_in_step:
            self._is_batch_on_host = False
            if self._tape.label.startswith(("data", "transfer")):
                self._tape.switch(OTHER)

    # The ends of batches and epochs.

    def exhaust_epoch(self, epoch: Epoch) -> None:
        if epoch.has_trained:
            self._loop.count_epoch(epoch.source, epoch.batches)
        self.end_epoch(epoch)

    def end_epoch(self, epoch: Epoch) -> None:
        """Ends an epoch: the iterable is exhausted, or was left."""
        self.fail_fetch(epoch)
        if epoch is self._epoch and self._tape.is_in_step:
            if self._is_batch_under_way:
                self._end_batch()
            elif not epoch.has_trained:
                self._tape.disown_batch()
            # Without this end, a validation that comes next would take the last fetch with it.
            self._tape.end_batch()
            self._epoch = _if_open(epoch.outer) or epoch
            if epoch.has_trained:
                self._run.end_epoch()
        epoch.is_open = False
        epoch.size = _NO_BATCH
        epoch.outer = None
        if self._loop.source is epoch.source:
            current = _if_open(self._epoch)
            self._loop.source = current.source if current else BatchSource()

    def _end_batch(self) -> None:
        tape = self._tape
        loop = self._loop
        epoch = self._epoch
        if epoch is None:
            return
        if self._optimizer_depth:  # A step that raised has no hook after it.
            self._optimizer_depth = 0
            tape.leave("optimizer")
        loop.find_compiled_steps()
        is_step = loop.has_stepped or (self._is_batch_new and not self._awaits_optimizer())
        if tape.label != OTHER:
            self._doubt_forward()
            tape.switch(OTHER)
        if is_step or self._has_backward:
            self._end_trained_batch(epoch, is_step=is_step)
        elif self._is_batch_new:
            self._pass_over_batch(epoch)
        else:
            self._run.end_other_batch()
        self._keeps_its_loss = False
        self._is_batch_new = False
        self._has_backward = False
        self._is_in_eval_mode = False

    def _awaits_optimizer(self) -> bool:
        if self._has_backward:
            return self._loop.is_accumulating()
        return self._loop.expects_training and not self._may_have_replayed_a_step()

    def _may_have_replayed_a_step(self) -> bool:
        if self._captured_on is None or self._epoch is None or self._is_in_eval_mode:
            return False
        is_same_loader = self._epoch.source.identity is self._captured_on.identity
        return is_same_loader and torch.is_grad_enabled()

    def _pass_over_batch(self, epoch: Epoch) -> None:
        self._passed_over = epoch
        if not self._keeps_its_loss:
            self._tape.disown_batch()
        if epoch.has_trained:
            self._run.skip_batch()
        else:
            self._run.end_other_batch()

    def _end_trained_batch(self, epoch: Epoch, *, is_step: bool) -> None:
        self._no_grad_lines.end_batch()
        if not self._device.is_settled and is_step:
            self._device.look_around(is_last_chance=self._tape.steps >= WARMUP_STEPS - 2)
        if not epoch.has_trained:
            self._loop.begin_epoch(epoch.source)
            self._loop.find_iterator = epoch.find_iterator
        # A batch that was fetched and not trained on may have gone into this step, as under zip().
        is_all = epoch.is_open and not _if_open(self._passed_over)
        epoch.has_trained = True
        self._loop.has_stepped = False
        self._passed_over = None
        step = self._first_step + self._tape.steps if is_step else None
        self._run.end_batch(epoch.size if is_all else epoch.size.as_part(), step)
        self._run.points.publish()

    # Backward and the optimizer.

    def _doubt_forward(self) -> None:
        """Relabels a "forward" that no backward followed as "other", unless the loop never trains."""
        if self._loop.expects_training or self._backward.was_seen:
            self._disown_forward()

    def _disown_forward(self) -> None:
        if self._tape.label == "forward":
            self._tape.switch(OTHER, was=OTHER)

    def begin_backward(self, losses: tuple[object, ...], *, fills_gradients: bool) -> None:
        """Begins a backward.

        `autograd.grad` fills no gradients. It counts too, but a validation may have one.
        """
        self._backward_depth += 1
        if self._backward_depth > 1 or not self._is_training:
            return
        if not self._backward.was_seen:
            self._backward.meet_first(losses)
        self._summed_losses.begin_backward(
            self._passed_over.source if self._passed_over else None,
            reaches_before_fetch=self._forward.begin_backward(losses),
        )
        self._backward.begin(losses, was=self._label_before_backward(), fills_gradients=fills_gradients)
        if fills_gradients:
            self._has_backward = True
            self._has_unused_gradients = True
            self._is_in_eval_mode = False

    def _label_before_backward(self) -> str:
        label = self._tape.label
        if label == OTHER:
            return "forward"
        if label != "optimizer":
            return label
        # The optimizer has worked and then called a closure, and nothing tells when it made that call.
        unseen.tell_of_forward_in_closure(self._run)
        return OTHER

    def end_backward(self) -> None:
        self._backward_depth -= 1
        if self._backward_depth or not self._is_training:
            return
        self._backward.end(is_in_optimizer=self._optimizer_depth > 0)
        self._forward.begin_stretch()

    def begin_optimizer(self) -> None:
        """Calls nest: a GradScaler's, a wrapper's and a base class's."""
        self._optimizer_depth += 1
        if self._optimizer_depth == 1 and self._is_training:
            self._disown_forward()
            self._tape.enter("optimizer")

    def expect_closure(self) -> None:
        """Notes that `step` got a closure.

        With no gradients yet, it must call that first, so forward begins.
        """
        if not self._has_unused_gradients:
            self.begin_closure()

    def begin_closure(self) -> None:
        if self._tape.label == "optimizer":
            self._tape.switch("forward")

    def end_closure(self) -> None:
        if self._tape.label == "forward":
            self._tape.switch("optimizer")

    def end_optimizer(self, optimizer: object) -> None:
        self._optimizer_depth = max(0, self._optimizer_depth - 1)
        if self._optimizer_depth or not self._is_training:
            return
        self._disown_forward()  # The closure that we expected made no backward.
        self._tape.leave("optimizer")
        self._has_unused_gradients = False
        self._has_seen_optimizer = True
        self._forward.begin_stretch()
        if not self._device.is_settled:
            self._device.look_at(weights.of_optimizer(optimizer))
        self._loop.stepped(optimizer)
        if self._run.context.job.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            self._captured_on = self._loop.source

    # Validation and saving.

    def set_mode(self, *, is_training: bool) -> None:
        """Notes the model's mode.

        From `eval()` to `train()` with no backward between is a validation that was not announced.
        """
        if is_training and self._is_in_eval_mode:
            self._interrupt()
        self._is_in_eval_mode = not is_training
        self._summed_losses.set_mode(is_training=is_training)

    def begin_no_grad(self, block: int) -> None:
        """Notes a block without gradients.

        Work without gradients that some batches lack may be a validation that was not announced.
        """
        label = self._tape.label
        trains = self._loop.expects_training or self._backward.was_seen
        if not (trains and label in ("forward", OTHER) and self._is_training):
            return
        if not self._no_grad_lines.is_callers_line_usual():
            self._unusual_block = (block, label)
            self._tape.switch(OTHER, was=label if self._forward.has_built_a_graph else OTHER)

    def end_no_grad(self, block: int) -> None:
        if self._unusual_block is None or self._unusual_block[0] != block:
            return
        label = self._unusual_block[1]
        self._unusual_block = None
        if self._tape.label in ("forward", OTHER):
            self._disown_forward()
            self._tape.end_batch()
            self._tape.switch(label)
            self._forward.begin_stretch()

    def after_torch_save(self) -> None:
        """Notes a `torch.save`. That was no forward, and nothing tells whether it was a checkpoint."""
        self._interrupt()

    def _interrupt(self) -> None:
        """Notes that the time since the last mark held something besides a forward."""
        label = self._tape.label
        if label in ("forward", OTHER) and self._is_training:
            self._doubt_forward()
            self._tape.end_batch()
            self._tape.switch(label)

    def begin_phase(self, name: str) -> None:
        is_pause = name != "transfer"
        if is_pause and self._is_training:
            self._loop.find_compiled_steps()
        if name == VALIDATION and self._loop.has_stepped:  # The log point must not wait for the validation.
            self._end_batch()
        self._phases.append(name)
        self._tape.enter(None, "phase")
        if is_pause:
            self._doubt_forward()
        # In eval mode, a copy may be that of a validation that was not announced.
        is_in_doubt = not is_pause and self._is_in_eval_mode and self._loop.expects_training
        self._tape.enter(None if is_in_doubt else name, "inside the phase")

    def end_phase(self, has_finished: bool) -> None:
        self._tape.leave("phase")
        name = self._phases.pop()
        if name == CHECKPOINT and has_finished and CHECKPOINT not in self._phases:
            self._run.saved()

    # The end.

    def lose_loader(self) -> None:
        unseen.tell_of_lost_loader(self._run)

    def chart_what_has_come(self) -> None:
        if self._loop.has_stepped:
            self._end_batch()
        self._run.points.publish()

    def finish(self, has_finished: bool) -> None:
        """Ends the last batch, and says what was never seen."""
        if epoch := _if_open(self._epoch):
            self.end_epoch(epoch)
        elif self._loop.has_stepped:
            self._end_batch()
        self._device.look_around(is_last_chance=True)
        if self._tape.steps:
            was_seen = {
                "forward": self._backward.was_seen or not self._loop.expects_training,
                "backward": self._backward.was_seen,
                "optimizer": self._has_seen_optimizer,
            }
            unseen.tell_of_missing_phases(self._run, was_seen)
        elif has_finished and self._epoch:
            unseen.tell_of_no_step(self._run)
        elif has_finished:
            unseen.tell_of_no_batch(self._run)
