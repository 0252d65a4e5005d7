"""What the count of FLOPs must know about an operator's tensors, and about the stack that called it.

Call these only while an `OperatorTap` is open, since `can_tap` has checked their names.
"""

import sys
from traceback import walk_stack
from typing import Any

import torch

from lightning_gpustats._private_api.access import private


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_recomputing() -> bool:
    """Tells whether activation checkpointing runs forward again.

    Grad mode alone would also fit create_graph.
    """
    if not is_in_backward():
        return False
    for frame, _ in walk_stack(sys._getframe(1)):
        name = frame.f_code.co_name
        if name == "_engine_run_backward":
            return False
        if name == "recompute_fn" or (name == "backward" and torch.is_grad_enabled()):
            return True
    return False


def is_in_flex_attention() -> bool:
    """Tells whether this thread is inside flex attention.

    Uncompiled, it runs as products that include a repeated forward.
    """
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe(1)))
    return "torch._higher_order_ops.flex_attention" in modules


def wraps_other_tensors(argument: object) -> bool:
    """Tells whether it is a subclass that runs its own operators, or one sample of a batch under vmap."""
    if not issubclass(type(argument), torch.Tensor):
        return False
    tensor: Any = argument
    is_subclass = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return is_subclass or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


@private(costs="FLOPs under tensor parallelism", otherwise=None)
def local_elements(dtensor: Any) -> int:
    """Counts the elements of this rank's shard.

    The public `to_local` would add a node to the autograd graph.
    """
    return int(dtensor._local_tensor.numel())
