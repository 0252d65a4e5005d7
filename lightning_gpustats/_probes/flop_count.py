"""Counts the FLOPs of one batch's operators as they run."""

import sys
from collections import Counter
from collections.abc import Callable
from traceback import walk_stack
from typing import Any

import torch

from lightning_gpustats._base.patch import FunctionWrapper, Patch
from lightning_gpustats._probes.batch_contents import hidden_from_torch_function
from lightning_gpustats._probes.flop_formulas import flops_of
from lightning_gpustats._probes.operator_tap import OperatorTap, wraps_other_tensors
from lightning_gpustats._probes.probe import Context
from lightning_gpustats._records.phases import BACKWARD_WAIT, OTHER

_MODEL_LABELS = frozenset(("forward", "backward", BACKWARD_WAIT, OTHER))
_MOST_BACKWARD = 2.02  # Times the forward: one product for the input's gradient, one for the weight's.


class FlopCount:
    """On CUDA, autograd's thread adds to it too, while the training thread waits."""

    def __init__(self, context: Context) -> None:
        self.flops = Counter[tuple[torch.dtype, bool]]()
        """By dtype, and whether they are a convolution's."""
        self._backward = 0
        self._unknown: set[str] = set()
        self._timer = context.timer
        self._guard = context.notices.guard("counting FLOPs")
        self._tap = OperatorTap(self._hear)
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
        self._unknown.add("a CUDA graph")
        replay(graph)

    def _hear(self, library: str, name: str, args: Any, result: Any) -> None:
        if self._timer.label in _MODEL_LABELS:
            with self._guard, hidden_from_torch_function():
                self._add(library, name, args, result)

    def _add(self, library: str, name: str, args: Any, result: Any) -> None:
        tensors = [argument for argument in args if issubclass(type(argument), torch.Tensor)]
        kinds = {type(tensor).__name__ for tensor in tensors if wraps_other_tensors(tensor)}
        is_rehearsal = "FakeTensor" in kinds or any(tensor.is_meta for tensor in tensors)
        if is_rehearsal or _is_recomputing():
            return
        title = "flex_attention" if _is_in_flex_attention() else f"{library}::{name}"
        is_first = title not in self._unknown
        self._unknown.add(title)  # It stays there if the formula raises.
        is_dense = all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors)
        is_countable = is_first and is_dense and kinds <= {"DTensor"} and title.startswith("aten::")
        if not (is_countable and (found := flops_of(name, args, result))):
            return
        flops, operand = found
        if kinds:
            flops = round(flops * _share_of_this_rank(result))
        self._unknown.remove(title)
        self.flops[operand.dtype, "conv" in name] += flops
        if _is_in_backward() and not torch.is_grad_enabled():
            self._backward += flops

    def flaw(self) -> str | None:
        """Why the count cannot be trusted, if it cannot."""
        if not self._has_heard_all:
            return "a dispatch mode, or the count of another run, was in the way"
        if unknown := sorted(self._unknown) or _generated_products():
            return f"the work in {', '.join(unknown[:3])} cannot be counted"
        if not (total := self.flops.total()):
            return "no matrix product or convolution was seen"
        if self._backward > _MOST_BACKWARD * (total - self._backward):
            return "backward repeats work that cannot be told apart, as with checkpointing in compiled code"
        return None


def _share_of_this_rank(result: Any) -> float:
    """Of an operator on DTensors: a shard of its result, or one term of a sum over ranks."""
    outputs = result if isinstance(result, tuple) else (result,)
    output = next(each for each in outputs if each is not None)
    share: float = output._local_tensor.numel() / max(1, output.numel())
    for dimension, placement in enumerate(output.placements):
        if placement.is_partial():
            share /= output.device_mesh.size(dimension)
    return share


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _is_recomputing() -> bool:
    """Whether activation checkpointing runs forward again. Grad mode alone would also fit create_graph."""
    for frame, _ in walk_stack(sys._getframe(1)) if _is_in_backward() else ():
        name = frame.f_code.co_name
        if name == "_engine_run_backward":
            break
        if name == "recompute_fn" or (name == "backward" and torch.is_grad_enabled()):
            return True
    return False


def _is_in_flex_attention() -> bool:
    """Uncompiled, it runs as products that include a repeated forward."""
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe(1)))
    return "torch._higher_order_ops.flex_attention" in modules


def _generated_products() -> list[str]:
    """Inductor launches the kernels of its templates itself, so no operator shows them."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    if counters.get("inductor", {}).get("select_algorithm_autotune"):
        return ["torch.compile's autotuned kernels"]
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    return [name for code in getattr(cache, "modules", ()) for name in vars(code) if "triton_tem_" in name]
