"""Turns what an unchanged loop is seen to do into labels and steps. Nobody tells it where a batch begins.

A step ends with the first optimizer's after a batch, or where a loop has updated its weights by hand.
Whatever comes right before a backward is labelled "forward" afterwards, though it may hold more than that.
"""

import weakref
from collections import deque
from typing import Any, NamedTuple

from lightning_gpustats._adapters import runs_of_process
from lightning_gpustats._adapters.loop import graphs
from lightning_gpustats._adapters.loop.backward_marks import BackwardMarks
from lightning_gpustats._adapters.loop.device import DeviceFinder
from lightning_gpustats._adapters.loop.job import UsersLoop
from lightning_gpustats._adapters.loop.no_grad_lines import NoGradLines
from lightning_gpustats._adapters.loop.source import BatchSource, source_of
from lightning_gpustats._adapters.loop.update_probe import WeightUpdateProbe, probe_for
from lightning_gpustats._core import weights
from lightning_gpustats._core.batch_size import BatchSize
from lightning_gpustats._core.run import Run
from lightning_gpustats._private_api import tensors
from lightning_gpustats._records.labels import OTHER, RESTART, VALIDATION

_MOST_READ_AHEAD = 2
"""Accelerate fetches one batch ahead. More mean that the loop leaves batches out, or joins them."""
_MOST_PASSES = 32
_NO_BATCH = BatchSize()


class _Pass:
    """One pass over a DataLoader."""

    def __init__(self, source: BatchSource, loader_id: int | None = None) -> None:
        self.source = source
        self.loader_id = loader_id
        self.batches = 0
        self.has_trained = False


class _Fetched(NamedTuple):
    size: BatchSize
    of: _Pass


class LoopObserver:
    """Marks an unchanged loop. For the training thread. The caller guards every call."""

    def __init__(self, run: Run, loop: UsersLoop, device: DeviceFinder) -> None:
        self._run = run
        self._tape = run.tape
        self._loop = loop
        self._device = device
        self._forward = graphs.ForwardFinder()
        self._backward = BackwardMarks(run, loop, device)
        self._no_grad_lines = NoGradLines()
        self._passes: dict[int, _Pass] = {}
        """By the id of the iterator."""
        self._fetched: deque[_Fetched] = deque()
        """The batches that no backward has followed yet."""
        self._trained_on: deque[int | None] = deque(maxlen=_MOST_PASSES)
        """The ids of those loaders."""
        self._has_loader = False
        """Whether it has trained on a DataLoader's batch."""
        self._reads_ahead = False
        self._fetch_depth = 0
        self._backward_depth = 0
        self._optimizer_depth = 0
        self._update_probe: WeightUpdateProbe | None = None
        self._leader: weakref.ref[Any] | None = None
        """The optimizer whose steps are counted."""
        self._others_that_stepped: set[int] = set()
        self._has_stepped_in_backward = False
        # Of the step under way.
        self._size: BatchSize | None = None
        """Of the batch that has had its backward, and has not been ended."""
        self._backwards = 0
        self._usual_backwards = 0
        # Of work without gradients.
        self._unusual_block: int | None = None
        self._is_in_eval_mode = False
        self._trusts_eval_mode = True
        self._is_in_other_pass = False

    def _begin_loop(self) -> None:
        if not self._tape.is_running:
            self._loop.look_around()
            self._run.begin_loop()
            self._forward.begin_stretch()

    @property
    def _is_aside(self) -> bool:
        """Whether the loop is in occasional work without gradients, such as a validation."""
        return self._unusual_block is not None or self._is_in_other_pass

    # Fetching.

    def begin_pass(self, loader: object) -> None:
        """Begins a pass over a loader.

        One in eval mode, over a loader that has not been trained on, is a validation.
        """
        self._begin_loop()
        if not self._fetch_depth and self._unusual_block is None:
            self._end_other_pass()
            is_other = self._has_loader and id(loader) not in self._trained_on
            if is_other and self._is_in_eval_mode and self._trusts_eval_mode and self._tape.label == OTHER:
                self._is_in_other_pass = True
                self._tape.enter(VALIDATION)
        self._begin_loading(RESTART)

    def end_pass_start(self, loader: object, iterator: object) -> None:
        self._end_loading()
        if iterator is not None:
            self._passes.pop(id(iterator), None)
            self._passes[id(iterator)] = _Pass(source_of(loader, None), id(loader))
            if len(self._passes) > _MOST_PASSES:
                del self._passes[next(iter(self._passes))]

    def begin_fetch(self, iterator: object) -> None:
        self._begin_loop()
        known = self._passes.get(id(iterator))
        if known and known.has_trained and not self._fetch_depth:
            self._end_other_pass()
        self._begin_loading(RESTART if known and not known.batches else "data")

    def _begin_loading(self, label: str) -> None:
        self._forget_failed_step()
        self._fetch_depth += 1
        if self._fetch_depth > 1:  # A data set may read from a DataLoader of its own.
            return
        tape = self._tape
        if self._is_aside:
            self._run.end_other_batch()
        elif tape.label == OTHER:
            if self._forward.begin_fetch():
                tape.switch(OTHER, was="forward")
            if len(self._fetched) >= _MOST_READ_AHEAD:
                self._run.end_other_batch()
        tape.enter(None if self._is_aside and tape.label == OTHER else label, "fetch")

    def _end_loading(self) -> None:
        self._fetch_depth -= 1
        if not self._fetch_depth:
            self._tape.leave("fetch")
            self._forward.begin_stretch()

    def end_fetch(self, iterator: object, batch: object) -> None:
        self._end_loading()
        if self._fetch_depth:
            return
        current = self._passes.get(id(iterator)) or self._passes.setdefault(
            id(iterator), _Pass(BatchSource())
        )
        current.batches += 1
        if self._is_aside:
            return
        self._end_batch_if_open()
        self._loop.source = current.source
        self._reads_ahead |= bool(self._fetched) and self._fetched[-1].of is current
        if not (self._reads_ahead or self._fetched):  # Tokens are counted for the batch that was shown last.
            self._run.show_batch(batch)
        self._fetched.append(_Fetched(self._run.measure(batch), current))
        if len(self._fetched) > _MOST_READ_AHEAD + 1:
            self._fetched.popleft()

    def fail_fetch(self, iterator: object, is_exhausted: bool) -> None:
        self._end_loading()
        ended = self._passes.pop(id(iterator), None) if is_exhausted and not self._fetch_depth else None
        if ended:
            self._end_other_pass()
        if ended and ended.has_trained:
            self._loop.count_epoch(ended.source, ended.batches)
            self._run.end_epoch()
        elif ended:
            self._fetched = deque(each for each in self._fetched if each.of is not ended)

    def _take_batch(self) -> BatchSize:
        """Returns the size of the batch that this backward is of, which is unknown where that is in doubt."""
        if not self._fetched:
            return _NO_BATCH.as_part()
        first = self._fetched.popleft()
        first.of.has_trained = self._has_loader = True
        if first.of.loader_id not in self._trained_on:
            self._trained_on.append(first.of.loader_id)
        if len(self._fetched) < _MOST_READ_AHEAD and all(each.of is first.of for each in self._fetched):
            return first.size
        self._fetched.clear()
        return first.size.as_part()

    # Backward.

    def begin_backward(self, losses: tuple[object, ...], *, fills_gradients: bool) -> None:
        self._backward_depth += 1
        if self._is_in_other_pass and fills_gradients:  # It trains with some part in eval mode.
            self._trusts_eval_mode = False
            self._end_other_pass()
        if self._unusual_block is not None and fills_gradients:  # It has switched gradients on again.
            self.end_no_grad(self._unusual_block)
        if self._backward_depth > 1 or self._is_aside:
            return
        self._begin_loop()
        self._forget_failed_step()
        tape = self._tape
        if not self._backward.was_seen:
            self._meet_first_backward(losses)
        self._forward.begin_backward(losses)
        if tape.label == OTHER:
            tape.switch(OTHER if self._has_updated_by_itself() else "backward", was="forward")
        if self._loop.has_stepped:
            self._end_step()
        elif self._backwards == self._usual_backwards > 0:
            # It may have gone over to updates that call no hook.
            self._update_probe = probe_for(graphs.weights_behind(losses), beside_an_optimizer=False)
        if self._is_of_a_new_batch:
            self._end_batch_if_open()
            self._size = self._take_batch()
        # In an optimizer's closure, its forward cannot be told from the optimizer's own work.
        was = OTHER if tape.label == "optimizer" else None
        self._backward.begin(losses, was=was, fills_gradients=fills_gradients)
        self._is_in_eval_mode = False

    @property
    def _is_of_a_new_batch(self) -> bool:
        """Whether the backward that begins is a new batch's first.

        A batch may have several, as a GAN's has.
        """
        if self._size is None:
            return bool(self._fetched) or not self._has_loader
        return bool(self._fetched) and not self._reads_ahead

    def _meet_first_backward(self, losses: tuple[object, ...]) -> None:
        trained = self._backward.meet_first(losses)
        if self._leader is None:
            self._update_probe = probe_for(trained, beside_an_optimizer=self._loop.has_optimizer)

    def _has_updated_by_itself(self) -> bool:
        """Tells whether an update by hand or by a compiled optimizer has followed the last backward."""
        if self._backwards:
            if self._leader is None:
                self._loop.find_compiled_steps()
            self._loop.has_stepped |= self._update_probe is not None and self._update_probe.has_been_updated()
        return self._loop.has_stepped

    def end_backward(self) -> None:
        self._backward_depth -= 1
        if self._backward_depth or self._is_aside:
            return
        self._backward.end(is_in_optimizer=self._optimizer_depth > 0)
        self._forward.begin_stretch()
        self._backwards += 1
        if self._has_stepped_in_backward:
            self._has_stepped_in_backward = False
            self._end_step()
        elif self._is_accumulating:
            self._end_batch_if_open()

    @property
    def _is_accumulating(self) -> bool:
        """Whether the last step went on after this many backward passes, each with a batch of its own."""
        has_own_batches = self._reads_ahead or not self._has_loader
        return has_own_batches and self._backwards < self._usual_backwards and not self._optimizer_depth

    # Steps.

    def begin_optimizer(self) -> None:
        """Calls nest: a GradScaler's, a wrapper's and a base class's."""
        self._optimizer_depth += 1
        if self._optimizer_depth == 1 and not self._backward_depth:
            self._begin_loop()
            self._tape.enter("optimizer")

    def _forget_failed_step(self) -> None:
        """Leaves the optimizer's label if its step has raised.

        torch calls no hook after a step that raised, as with an OOM that the loop has caught.
        """
        if self._optimizer_depth and not tensors.is_inside_optimizer_step():
            self._optimizer_depth = 0
            self._tape.leave("optimizer")

    def _ignore(self) -> None:
        """Does nothing. Forward is not marked, so neither a closure nor a save can be mistaken for it."""

    expect_closure = begin_closure = end_closure = after_torch_save = _ignore

    def end_optimizer(self, optimizer: Any) -> None:
        self._optimizer_depth = max(0, self._optimizer_depth - 1)
        if self._optimizer_depth:
            return
        if self._backward_depth:  # Each weight has an optimizer of its own, in a hook.
            self._has_stepped_in_backward = True
            return
        self._tape.leave("optimizer")
        self._forward.begin_stretch()
        if not self._device.is_settled:
            self._device.look_at(weights.of_optimizer(optimizer))
        self._update_probe = None
        self._loop.stepped(optimizer)
        self._loop.has_stepped = False
        leader = self._leader() if self._leader else None
        has_own_batch = self._has_loader and self._size is not None and not self._reads_ahead
        is_more_frequent = id(optimizer) in self._others_that_stepped
        if leader is not None and leader is not optimizer and not (has_own_batch or is_more_frequent):
            self._others_that_stepped.add(id(optimizer))
            return
        self._leader = weakref.ref(optimizer)
        self._end_step()

    def _end_batch_if_open(self) -> None:
        if self._size is not None:
            self._run.end_batch(self._size, None)
            self._no_grad_lines.end_batch()
            self._size = None

    def _end_step(self) -> None:
        size = self._size
        if size is not None or not self._has_loader:  # Otherwise a fetch has ended that batch already.
            self._no_grad_lines.end_batch()
        if size is None:
            size = self._take_batch() if not self._backwards else _NO_BATCH.as_part()
        if not self._tape.steps:
            runs_of_process.on_watched()
        self._size = None
        self._loop.has_stepped = False
        self._usual_backwards = self._backwards
        self._backwards = 0
        self._others_that_stepped.clear()
        self._run.end_batch(size, self._tape.steps)
        self._run.points.publish()

    # Work without gradients.

    def set_mode(self, *, is_training: bool) -> None:
        self._is_in_eval_mode = not is_training
        if is_training:
            self._end_other_pass()
        self._begin_validation_if_it_is_one()

    def begin_no_grad(self, block: int) -> None:
        """Notes a block without gradients.

        A teacher's, which comes in every batch, is the model's own work.
        """
        is_between_phases = self._tape.is_running and self._tape.label == OTHER and not self._is_aside
        if is_between_phases and not self._no_grad_lines.is_callers_line_usual():
            self._unusual_block = block
            if self._forward.has_built_a_graph:
                self._tape.switch(OTHER, was="forward")
            self._begin_validation_if_it_is_one()

    def _begin_validation_if_it_is_one(self) -> None:
        if self._is_aside and self._is_in_eval_mode and self._tape.label == OTHER:
            self._tape.enter(VALIDATION)

    def end_no_grad(self, block: int) -> None:
        if block == self._unusual_block:
            self._unusual_block = None
            self._come_back()

    def _end_other_pass(self) -> None:
        if self._is_in_other_pass:
            self._is_in_other_pass = False
            self._come_back()

    def _come_back(self) -> None:
        self._tape.leave(VALIDATION)
        self._run.end_other_batch()
        self._forward.begin_stretch()

    def finish(self, has_finished: bool) -> None:
        # No later backward shows the last update by hand.
        is_step_whole = self._update_probe is not None and 0 < self._usual_backwards <= self._backwards
        if self._has_updated_by_itself() or (is_step_whole and has_finished):
            self._end_step()
        self._device.look_around(is_last_chance=True)
