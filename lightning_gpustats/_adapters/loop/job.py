"""From a loop of the user's own to what the core asks of a job."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from lightning_gpustats._adapters.loop import discovery
from lightning_gpustats._adapters.loop.device import NOT_YET_KNOWN, device_of, with_index
from lightning_gpustats._adapters.loop.library import Library
from lightning_gpustats._adapters.loop.source import BatchSource
from lightning_gpustats._adapters.loop.update_probe import WeightUpdateProbe, probe_for
from lightning_gpustats._core.job import JobInfo, Loop
from lightning_gpustats._core.loader_info import LoaderInfo
from lightning_gpustats._private_api import distributed, dynamo, fabric


def job_info(loop: "UsersLoop", device: Any, log_every_n_steps: int, *, is_strict: bool) -> JobInfo:
    """Describes the job. A strict run must have its device at once, to be refused before it starts."""
    library = loop.library
    job = JobInfo(
        framework=library.framework,
        device=_device_to_watch(library.device() if device is None else device, at_once=is_strict),
        log_every_n_steps=log_every_n_steps,
        loop=loop,
    )
    return library.place(job)


def _device_to_watch(given: Any, *, at_once: bool) -> torch.device:
    if given is not None:
        return with_index(given)
    if not at_once:
        return NOT_YET_KNOWN
    unless_found = "cuda" if torch.cuda.is_available() else "cpu"
    return device_of(discovery.all_weights()) or with_index(unless_found)


class UsersLoop(Loop):
    """Answers the core's questions about a loop of the user's own.

    It keeps no model, optimizer or loader alive.
    """

    def __init__(self, library: Library, loggers: list[Any]) -> None:
        self.library = library
        self.source = BatchSource()
        """The iterable that is being read."""
        self.find_iterator: Callable[[], object] = lambda: None
        """Gives the user's iterator over the batches that are trained on, while the loop holds it."""
        self.has_optimizer = False
        self.expects_training = False
        """Whether an optimizer has stepped, or has yet to make its first step."""
        self.has_stepped = False
        """Whether an optimizer has stepped since the run was last told of a step."""
        self._loggers = loggers
        self._ddp_models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._may_hide_optimizers = False
        self._update_probe: WeightUpdateProbe | None = None
        self._epoch_length: int | None = None
        self._last_whole_pass = BatchSource()
        """The last loader that was trained on to its end, with the batches that it gave."""
        self._objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._named_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._optimizer_count = 0
        self._unheard: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """The optimizers that have called no hook, with their weights' count of changes."""

    def look_around(self) -> None:
        """Looks for the loop's optimizers and model.

        Without this, the first batches of accumulation, or an early validation, would look like steps.
        """
        found = discovery.look_around(self.library)
        self.has_optimizer = bool(found.optimizers)
        self.expects_training = any(map(discovery.is_untrained, found.optimizers))
        self._ddp_models = weakref.WeakSet(found.ddp_models)
        self._wrappers = weakref.WeakSet(found.wrappers)
        self._may_hide_optimizers = found.may_hide_optimizers
        for optimizer in found.optimizers:
            self._unheard[optimizer] = discovery.changes_of_weights(optimizer)
        if found.module is not None:
            self._objects["module"] = found.module

    def meet_first_backward(self, weights: list[Any]) -> None:
        """Looks for an optimizer again.

        A loop may make its optimizer only after a look at its first batch.
        """
        if not self.has_optimizer:
            self.look_around()
        if "module" not in self._objects:
            for number, model in enumerate(discovery.models_that_hold(weights), 1):
                self._objects["module" if number == 1 else f"module{number}"] = fabric.without_wrapper(model)
        if not self._optimizer_count and (self.has_optimizer or self._may_hide_optimizers):
            self._update_probe = probe_for(weights, beside_an_optimizer=self.has_optimizer)

    def is_accumulating(self) -> bool:
        """Tells whether gradients still accumulate.

        Is asked after a batch that had a backward, and in which no optimizer was seen to step.
        """
        if self._update_probe is None:
            return self.has_optimizer
        return not self._update_probe.has_been_updated()

    def find_compiled_steps(self) -> None:
        """Counts the steps that a compiled optimizer has made.

        A compiled optimizer calls no hook, but its weights count their changes.
        """
        if not self._unheard or dynamo.compiled_graphs() == 0:
            return
        for optimizer, before in list(self._unheard.items()):
            changes = discovery.changes_of_weights(optimizer)
            if changes != before:
                self.stepped(optimizer)
                self._unheard[optimizer] = changes

    def stepped(self, optimizer: Any) -> None:
        self.has_optimizer = True
        self.expects_training = True
        self.has_stepped = True
        self._update_probe = None
        if self._unheard:
            self._unheard.pop(optimizer, None)
        if optimizer not in self._named_optimizers:
            self._named_optimizers.add(optimizer)
            self._optimizer_count += 1
            name = "optimizer" if self._optimizer_count == 1 else f"optimizer{self._optimizer_count}"
            self._objects[name] = optimizer

    def begin_epoch(self, source: BatchSource) -> None:
        self._epoch_length = source.length
        if source.length is None and source.identity and source.identity is self._last_whole_pass.identity:
            self._epoch_length = self._last_whole_pass.length

    def count_epoch(self, source: BatchSource, batches: int) -> None:
        self._last_whole_pass = source._replace(length=batches)
        self._epoch_length = batches

    def loaders(self) -> list[LoaderInfo]:
        return [self.source.loader] if self.source.loader else []

    def objects(self) -> Mapping[str, object]:
        return dict(self._objects)

    def machinery(self) -> Mapping[str, object]:
        iterator = self.find_iterator()
        return {} if iterator is None else {"monitor.batches(...)": iterator}

    def wrappers(self) -> list[Any]:
        return list(self._wrappers)

    def ddp_models(self) -> list[Any]:
        return list(self._ddp_models)

    def ranks_per_batch(self) -> int:
        if not distributed.is_up():
            return 1
        replicas = self.source.loader.replicas if self.source.loader else None
        if replicas := replicas or self.library.replicas():
            return max(1, dist.get_world_size() // replicas)
        # Under tensor or pipeline parallelism, nothing shows how many ranks share a batch.
        return int(bool(self._ddp_models) or dist.get_world_size() == 1)

    def steps_ahead(self) -> int:
        return int(self.has_stepped)

    def epoch_length(self) -> int | None:
        return self._epoch_length

    def settings(self) -> Mapping[str, object]:
        return {
            "loggers": ", ".join(type(each).__name__ for each in self._loggers),
            **self.library.settings(),
        }
