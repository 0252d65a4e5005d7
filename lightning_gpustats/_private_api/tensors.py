"""torch's tensors, autograd and optimizers."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gpustats._private_api.access import Site, private, site
from lightning_gpustats._util import safe_inspect
from lightning_gpustats._util.signals import ignoring

LAYERS_ATTRIBUTE = "_modules"
Hiding = Callable[[], AbstractContextManager[object]]


@private(costs="samples, tokens and FLOPs", otherwise=None)
def hiding_from_torch_function() -> Hiding:
    """Returns a context to read tensors under.

    Even `shape` would otherwise call a subclass's or a mode's code.
    """
    return torch._C.DisableTorchFunction


def hidden() -> AbstractContextManager[object]:
    """Returns a context to read a tensor of our own under. That may be read even where the hiding is gone."""
    return (hiding_from_torch_function() or contextlib.nullcontext)()


def has_own_dispatch(tensor: Tensor) -> bool:
    """Tells whether it is of a subclass whose code would run in any operator, as a DTensor's does."""
    kinds = safe_inspect.bases_of(type(tensor))
    return any("__torch_dispatch__" in safe_inspect.members_of(kind) for kind in kinds[: kinds.index(Tensor)])


def device_of(tensor: Tensor) -> torch.device:
    with hidden():
        return tensor.device


class Storage(NamedTuple):
    address: tuple[str, int]
    size: int
    """In bytes."""


def storage_of(tensor: Any) -> Storage | None:
    """Returns the memory behind a tensor, or this rank's shard of it.

    None where it has none that can be read.
    """
    with hidden(), ignoring(RuntimeError):  # One that wraps other tensors has no storage.
        local = safe_inspect.stored(tensor, "_local_tensor")
        tensor = tensor if local is None else local
        if tensor.layout == torch.sparse_coo:
            tensor = tensor._values()
        if tensor.layout == torch.strided and not tensor.is_meta:
            storage = Tensor.untyped_storage(tensor)
            return Storage((str(tensor.device), storage.data_ptr()), storage.nbytes())
    return None


def is_flattened_by_fsdp(weight: Any) -> bool:
    """Tells whether it is one of FSDP1's flat weights, or this rank's piece of a weight inside one."""
    own = safe_inspect.attributes(weight)
    return bool(own.get("_is_flat_param") or own.get("_fsdp_flattened"))


def is_distributed(weight: Any) -> bool:
    """Tells whether it is a DTensor."""
    return safe_inspect.stored(weight, "_local_tensor") is not None


def saved_by(node: Any) -> list[object]:
    """Returns what an autograd node keeps for backward, where torch tells.

    The public way runs unpacking hooks.
    """
    found = []
    kind: Any = type(node)
    for name in _names_of_saved(kind):
        with ignoring(RuntimeError):  # Backward has freed them.
            saved = getattr(node, name)
            found += [getattr(each, "data", None) for each in (saved if type(saved) is tuple else [saved])]
    return found


class LossTargets(NamedTuple):
    number: int
    classes: int
    counted: object
    """The loss's own tensor with the number of targets that it did not ignore."""


@private(costs=None, otherwise=None)
def targets_of(nll_node: Any) -> LossTargets | None:
    """Returns what the autograd node of an `nll_loss` knows of its targets. Older torch does not tell.

    None where class weights or hooks have changed that, or a loss without a reduction has not counted them.
    """
    with hidden(), ignoring(RuntimeError):  # An earlier backward has freed what it kept.
        scores = nll_node._raw_saved_self
        counted = nll_node._raw_saved_total_weight
        has_hooks = scores.unpack_hook is not None or counted.unpack_hook is not None
        if has_hooks or scores.data is None or nll_node._raw_saved_weight.data is not None:
            return None
        shape = Tensor.size(scores.data)
        if len(shape) > 1 and shape[1] and nll_node._saved_reduction:
            return LossTargets(shape.numel() // shape[1], shape[1], counted.data)
    return None


@private(costs=None, otherwise=None)
def length_of_softmax(node: Any) -> int:
    """Returns the size of the dimension that the autograd node of a softmax normalizes."""
    dimension = ctypes.c_int64(node._saved_dim).value  # torch gives -1 as an unsigned number.
    return int(node._input_metadata[0].shape[dimension])


@functools.cache
def _names_of_saved(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


@private(costs="steps of a compiled optimizer", otherwise=0)
def changes_of(weight: Tensor) -> int:
    """Returns how often it was changed in place.

    A compiled optimizer calls no hook, and leaves only this trace.
    """
    return int(weight._version)


@private(costs="the growth of autograd graphs", otherwise=0)
def birth_of(node: Any) -> int:
    """Tells autograd nodes apart without keeping them alive. A later node has a higher number."""
    return int(node._sequence_nr())


@private(costs="forward, where a loop fetches or validates in the middle of it", otherwise=0)
def next_birth() -> int:
    """Returns the number of this thread's next autograd node.

    It grows only while a forward builds its graph.
    """
    return int(torch._C._autograd._get_sequence_nr())


@private(costs="the wait for other ranks in backward", otherwise=None)
def call_when_gradients_are_done(callback: Callable[[], None]) -> None:
    """Queues a callback from inside a backward. DDP queues its wait in the same way, after ours."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@private(costs="time in backward", otherwise=None)
def backward_site() -> Site:
    """Returns where every backward ends up, and so does `autograd.grad`.

    The public `torch.autograd.backward` cannot be wrapped in its place. Dynamo looks that name up once, to
    learn which function it must not trace, and would keep our stand-in for good.
    """
    return site(torch.autograd, "_engine_run_backward")


@private(costs="the user's own saves", otherwise=None)
def save_site() -> Site:
    """Returns the writer behind `torch.save`.

    Were that wrapped itself, it could not be sent to a process pool.
    """
    return site(torch.serialization, "_save")


@private(costs="forward in the optimizer's closure", otherwise=None)
def step_hooks_of(optimizer: Any) -> list[object]:
    """Returns all the hooks that see the arguments of its `step`, the global ones included."""
    module = sys.modules["torch.optim.optimizer"]
    return [
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
        *module._global_optimizer_pre_hooks.values(),
        *module._global_optimizer_post_hooks.values(),
    ]


def has_had_an_instance(optimizer_class: type) -> bool:
    """Tells whether an optimizer of this class has been made.

    torch marks the `step` of a class as it makes the first. Without that mark, none is found early.
    """
    return bool(getattr(getattr(optimizer_class, "step", None), "hooked", False))


def _state_of(module: Any) -> dict[str, Any]:
    """Returns a module's attributes. A traced module is a shell around a scripted one."""
    state: dict[str, Any] = vars(vars(module).get("_actual_script_module", module))
    return state


@private(costs="the model's parts", otherwise=None)
def layers_of(module: Any) -> dict[str, Any]:
    """Returns its direct submodules.

    The public `named_children` is a method that the user may have overridden.
    """
    layers: dict[str, Any] = _state_of(module)["_modules"]
    return (
        layers if safe_inspect.is_a(layers, dict) else dict(layers.items())
    )  # TorchScript has its own kind.


@private(costs="the number of weights", otherwise=())
def weights_of(module: Any) -> list[Any]:
    """Returns its own weights, without its layers'. The user may have overridden the public `parameters`."""
    return [weight for weight in _state_of(module)["_parameters"].values() if weight is not None]


@private(costs="whether torch's profiler is on", otherwise=False)
def is_profiler_on() -> bool:
    """Tells whether torch's profiler records. Safe on any thread."""
    return bool(torch.autograd.profiler._is_profiler_enabled)


def is_inside_optimizer_step() -> bool:
    """Tells whether this thread is, by its stack."""
    callers = (
        (frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in walk_stack(sys._getframe())
    )
    return ("torch.optim.optimizer", "wrapper") in callers
