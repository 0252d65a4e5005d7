"""Counts one batch's operators as they run, and changes none of them.

torch's FlopCounterMode is no use here: it decomposes operators, which changes gradients and peak memory, and
it switches torch.compile off.
"""

import sys
from collections import Counter
from traceback import walk_stack
from typing import Any

import torch
from torch.utils import _python_dispatch as dispatch

from lightning_gpustats._base.patch import Patch
from lightning_gpustats._probes.flop_formulas import flops_of, is_heavy
from lightning_gpustats._probes.probe import Context
from lightning_gpustats._records.phases import BACKWARD_WAIT, OTHER

CAN_COUNT = hasattr(dispatch.TorchDispatchMode, "ignore_compile_internals")
_MODEL_LABELS = frozenset(("forward", "backward", BACKWARD_WAIT, OTHER))
_MOST_BACKWARD = 2.02  # Times the forward: one product for the input's gradient, one for the weight's.


class FlopMode(dispatch.TorchDispatchMode):
    """On CUDA, autograd's thread calls it too, while the training thread waits."""

    supports_higher_order_operators = True

    def __init__(self, context: Context) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = Counter[tuple[torch.dtype, bool]]()
        """By dtype, and whether they are a convolution's."""
        self._backward = 0
        self._unknown: set[str] = set()
        self._timer, self._guard = context.timer, context.notices.guard("counting FLOPs")
        replay = torch.cuda.CUDAGraph.replay

        def replay_and_note(graph: Any) -> None:
            self._unknown.add("a CUDA graph")
            replay(graph)

        self._patch = Patch(torch.cuda.CUDAGraph, "replay", replay_and_note)
        self.__enter__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def leave(self) -> None:
        """A mode that the user has entered since stays."""
        self._patch.remove()
        stack = dispatch._get_current_dispatch_mode_stack()
        if self in stack:
            later = [dispatch._pop_mode() for _ in stack[stack.index(self) + 1 :]]
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            for mode in reversed(later):
                dispatch._push_mode(mode)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kinds = [kind.__name__ for kind in types]
        if "DTensor" in kinds:  # It comes back as operators on this rank's shards.
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if self._timer.label in _MODEL_LABELS and "FakeTensor" not in kinds:
            with self._guard:
                self._add(func, args, result)
        return result

    def _add(self, func: Any, args: Any, result: Any) -> None:
        library, name = func.namespace, func.__name__.partition(".")[0]
        if not is_heavy(library, name) or _is_recomputing():
            return
        title = f"{library}::{name}"
        is_first = title not in self._unknown
        self._unknown.add(title)  # It stays there if the formula raises.
        is_dense = all(a.layout == torch.strided and not a.is_nested for a in args if torch.is_tensor(a))
        if is_first and is_dense and library == "aten" and (found := flops_of(name, args, result)):
            flops, operand = found
            self._unknown.remove(title)
            self.flops[operand.dtype, "conv" in name] += flops
            self._backward += flops if _is_in_backward() and not torch.is_grad_enabled() else 0

    def flaw(self) -> str | None:
        """Why the count cannot be trusted, if it cannot."""
        if unknown := sorted(self._unknown) or _generated_products():
            return f"the work in {', '.join(unknown[:3])} cannot be counted"
        if not (total := self.flops.total()):
            return "no matrix product or convolution was seen"
        if self._backward > _MOST_BACKWARD * (total - self._backward):
            return "backward repeats work that cannot be told apart, as with checkpointing in compiled code"
        return None


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _is_recomputing() -> bool:
    """Whether activation checkpointing runs forward again. Grad mode alone would also fit create_graph."""
    for frame, _ in walk_stack(sys._getframe()) if _is_in_backward() else ():
        name = frame.f_code.co_name
        if name == "_engine_run_backward":
            break
        if name == "recompute_fn" or (name == "backward" and torch.is_grad_enabled()):
            return True
    return False


def _generated_products() -> list[str]:
    """Inductor launches the kernels of its templates itself, so no operator shows them."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    if counters.get("inductor", {}).get("select_algorithm_autotune"):
        return ["torch.compile's autotuned kernels"]
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    return [name for code in getattr(cache, "modules", ()) for name in vars(code) if "triton_tem_" in name]
