"""Whether torch is recording or transforming the code that this thread runs, and not simply running it."""

import sys

import torch

from lightning_gpustats._private_api.access import private


@private(costs=None, otherwise=False)
def is_making_a_graph() -> bool:
    """Tells whether this thread makes a graph, as torch.export, make_fx and the compiler's backends do.

    The tensors there hold no values.
    """
    if not torch._C._len_torch_dispatch_stack():
        return False
    kinds = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(kind) for kind in (kinds.FAKE, kinds.PROXY, kinds.FUNCTIONAL))


@private(costs="time by module", otherwise=True)
def is_tracing_or_transforming() -> bool:
    """Tells whether this thread makes a graph, or is under torch.jit.trace, torch.fx or torch.func."""
    return bool(
        is_making_a_graph()
        or torch.compiler.is_compiling()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or getattr(sys.modules.get("torch.fx._symbolic_trace"), "_is_fx_tracing_flag", False)
    )


@private(costs="time by module", otherwise=True)
def is_backward_compiled() -> bool:
    """Tells whether compiled autograd is on.

    Compiled autograd would take a hook on a node or a tensor into its graph.
    """
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and bool(module.compiled_autograd_enabled)


@private(costs="whether the loss is finite", otherwise=True)
def are_operators_overheard() -> bool:
    """Tells whether a profiler or a dispatch mode would record an operator that the monitor ran."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._autograd._profiler_enabled())
