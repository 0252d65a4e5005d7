"""Counts the FLOPs of one batch's operators as they run."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from lightning_gpustats._core.context import Context
from lightning_gpustats._private_api import counted_operators as operators
from lightning_gpustats._private_api import dynamo, tensors
from lightning_gpustats._private_api.operator_tap import OperatorTap
from lightning_gpustats._records.labels import BACKWARD_WAIT, OTHER
from lightning_gpustats._topics.throughput.flop_formulas import flops_of, is_heavy
from lightning_gpustats._util.patch import FunctionWrapper, Patch

_MODEL_LABELS = frozenset(("forward", "backward", BACKWARD_WAIT, OTHER))
_MOST_BACKWARD = 2.02
"""Times the forward: one product for the input's gradient, and one for the weight's."""


class FlopCount:
    """Counts one batch's FLOPs.

    On CUDA, autograd's thread adds to it too, while the training thread waits.
    """

    def __init__(self, context: Context) -> None:
        self.flops = Counter[tuple[torch.dtype, bool]]()
        """By dtype, and whether they are a convolution's."""
        self._backward_flops = 0
        self._uncountable: set[str] = set()
        self._tape = context.tape
        self._guard = context.notices.guard("counting FLOPs")
        self._tap = OperatorTap(self._hear, is_heavy)
        self._patch: Patch | None = None
        self._has_heard_all = False

    def begin(self) -> None:
        self._patch = FunctionWrapper(torch.cuda.CUDAGraph, "replay", self._replay)
        self._tap.open()

    def end(self) -> None:
        self._has_heard_all = self._tap.close()
        if self._patch:
            self._patch.remove()

    def _replay(self, replay: Callable[[Any], None], graph: Any) -> None:
        self._uncountable.add("a CUDA graph")
        replay(graph)

    def _hear(self, library: str, name: str, args: Any, result: Any) -> None:
        if self._tape.label in _MODEL_LABELS:
            with self._guard, tensors.hidden():
                self._add(library, name, args, result)

    def _add(self, library: str, name: str, args: Any, result: Any) -> None:
        operands = [argument for argument in args if issubclass(type(argument), torch.Tensor)]
        subclasses = {
            type(operand).__name__ for operand in operands if operators.wraps_other_tensors(operand)
        }
        is_rehearsal = "FakeTensor" in subclasses or any(operand.is_meta for operand in operands)
        if is_rehearsal or operators.is_recomputing():
            return
        title = "flex_attention" if operators.is_in_flex_attention() else f"{library}::{name}"
        if title in self._uncountable:
            return
        self._uncountable.add(title)  # It stays there unless all that follows works.
        is_dense = all(operand.layout == torch.strided and not operand.is_nested for operand in operands)
        if not (is_dense and subclasses <= {"DTensor"} and title.startswith("aten::")):
            return
        found = flops_of(name, args, result)
        share = _share_of_this_rank(result) if found and subclasses else 1
        if found is None or share is None:
            return
        self._uncountable.remove(title)

        all_flops, operand = found
        flops = round(all_flops * share)
        self.flops[operand.dtype, "conv" in name] += flops
        if operators.is_in_backward() and not torch.is_grad_enabled():
            self._backward_flops += flops

    def flaw(self) -> str | None:
        """Returns why the count cannot be trusted, if it cannot."""
        if not self._has_heard_all:
            return "a dispatch mode, or the count of another run, was in the way"
        if uncountable := sorted(self._uncountable) or dynamo.generated_products():
            return f"the work in {', '.join(uncountable[:3])} cannot be counted"
        total = self.flops.total()
        if not total:
            return "no matrix product or convolution was seen"
        if self._backward_flops > _MOST_BACKWARD * (total - self._backward_flops):
            return "backward repeats work that cannot be told apart, as with checkpointing in compiled code"
        return None


def _share_of_this_rank(result: Any) -> float | None:
    """Returns this rank's share of an operator on DTensors: a shard, or one term of a sum over ranks."""
    outputs = result if isinstance(result, tuple) else (result,)
    output = next(each for each in outputs if each is not None)
    elements = operators.local_elements(output)
    if elements is None:
        return None
    share: float = elements / max(1, output.numel())
    for dimension, placement in enumerate(output.placements):
        if placement.is_partial():
            share /= output.device_mesh.size(dimension)
    return share
