"""What the training device's memory is for: weights, gradients, the optimizer's state and activations."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_gpustats._core import cuda, sharding, weights
from lightning_gpustats._core.collector import DONE, Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.probes import Probe
from lightning_gpustats._private_api import tensors
from lightning_gpustats._records.labels import line_of
from lightning_gpustats._records.memory import MemoryByUse, MemoryOfRank
from lightning_gpustats._topics.memory import exhaustion
from lightning_gpustats._util import safe_inspect
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.units import MIB


class UseCollector(Collector):
    """Looks in the second step, which is warm-up and has the optimizer's state, and as memory runs out."""

    name = "what the memory is for"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._uses: MemoryByUse | None = None
        self._gradients_mib: float | None = None
        self._activations_mib: float | None = None
        self._before_forward_mib: float | None = None

    def probe(self, probe: Probe) -> bool | None:
        if not probe.steps_before:
            return None
        probe.listen(self._on_mark)
        probe.at_end(self.guard, self._finish_looking)
        return DONE

    def _on_mark(self, ended: str) -> None:
        with self.guard:
            begins = self.context.tape.label
            # A forward may go on after a logger's call, or a wait for other ranks.
            if begins == "forward" and self._before_forward_mib is None:
                self._before_forward_mib = self._beside_gradients_mib()
            elif begins == "backward" and line_of(ended) != "backward":
                self._note_activations()
            elif line_of(ended) == "backward" and line_of(begins) != "backward":
                self._gradients_mib = max(self._gradients_mib or 0.0, self._gradients_now_mib())

    def _beside_gradients_mib(self) -> float | None:
        """Returns the allocated memory less the gradients, since zero_grad may precede or follow forward."""
        allocator = cuda.allocator_mib(self.context.job.device, self.context.notices)
        return allocator["torch_allocated_mib"] - self._gradients_now_mib() if allocator else None

    def _note_activations(self) -> None:
        """Notes what forward has left for backward."""
        now_mib = self._beside_gradients_mib()
        if now_mib is not None and self._before_forward_mib is not None:
            kept_mib = round(now_mib - self._before_forward_mib, 3)
            self._activations_mib = max(self._activations_mib or 0.0, kept_mib)
        self._before_forward_mib = None

    def _finish_looking(self, step: int) -> None:
        self._keep(replace(self._read(), gradients=self._gradients_mib, activations=self._activations_mib))

    def _keep(self, uses: MemoryByUse) -> None:
        # Sharding keeps gradients and gathered weights in its own buffers, which look like activations.
        if sharding.kind_of(self.context.job.loop):
            self.context.notices.leave_out("memory by use (the model is sharded)")
        else:
            self._uses = uses

    def _read(self) -> MemoryByUse:
        objects = self.context.job.loop.objects()
        optimizers = [each for each in objects.values() if safe_inspect.is_a(each, Optimizer)]
        states = [value for optimizer in optimizers for value in _state_of(optimizer)]
        return MemoryByUse(
            weights=_mib_of(self._on_device(weights.among(objects))) if "module" in objects else None,
            gradients=self._gradients_now_mib(),
            optimizer=_mib_of(self._on_device(states)) if optimizers else None,
        )

    def _gradients_now_mib(self) -> float:
        found = self._on_device(weights.among(self.context.job.loop.objects()))
        with tensors.hidden():
            gradients = [weight.grad for weight in found if weight.is_leaf]
        return _mib_of(gradient for gradient in gradients if gradient is not None)

    def _on_device(self, values: Iterable[Any]) -> list[Tensor]:
        kind = self.context.job.device.type
        return [
            each
            for each in values
            if safe_inspect.is_a(each, Tensor) and tensors.device_of(each).type == kind
        ]

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        if self.context.job.stage != "fit" or not exhaustion.whose_memory(error):
            return
        now = self._read()
        gradients_mib = max(now.gradients or 0.0, self._gradients_mib or 0.0)
        self._keep(replace(now, gradients=gradients_mib, activations=self._activations_mib))

    def evidence(self) -> Iterator[MemoryOfRank]:
        if self._uses:
            yield MemoryOfRank(memory_by_use_mib=self._uses)


def _mib_of(found: Iterable[Tensor]) -> float:
    """Sums the tensors' memory. Views of one storage count once."""
    storages = set(map(tensors.storage_of, found))
    return round(sum(storage.size for storage in storages if storage) / MIB, 3)


def _state_of(optimizer: object) -> Iterator[object]:
    for of_weight in list(dict.values(safe_inspect.entries(safe_inspect.stored(optimizer, "state")) or {})):
        for value in list(dict.values(safe_inspect.entries(of_weight) or {})):
            yield from value if type(value) is list else [value]  # LBFGS keeps lists of tensors.
