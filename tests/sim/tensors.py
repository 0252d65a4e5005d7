"""Follows tensors to the device and back, and makes the host wait wherever CUDA does.

A tensor is on a device if it was moved there, made there, or computed from one that is. All others are on the
host, so reading the DataLoader's seed or Adam's step count waits for nothing. Operators take no time on the
device: only `FakeCuda.launch` does.
"""

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from tests.sim.events import ROUNDING_S, OwnedByProcess
from tests.sim.placement import first_device, is_gpu, leaves, note, noted, on_cpu, put_on

# fmt: off
READS = {
    "item", "tolist", "is_nonzero", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__",
    "__complex__", "__contains__", "__repr__", "__format__",
}
# fmt: on
SIZED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
MOVES = {"to", "cpu", "cuda"}
PLACE_PROPERTIES = {
    "device": lambda index: torch.device("cpu", index),
    "is_cuda": lambda index: True,
    "is_cpu": lambda index: False,
}


class DeviceTensors(TorchFunctionMode):
    """Sees every call of torch on the thread that has entered it."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        compiler = set_eval_frame(None)  # After a graph break, Dynamo would compile the stand-in.
        try:
            return self._call(func, args, kwargs or {})
        finally:
            set_eval_frame(compiler)

    skip_code(__torch_function__.__code__)

    def _call(self, func, args, kwargs):
        name = getattr(func, "__name__", "")
        source = first_device(args)
        if name == "__get__":
            return self._property(func, args[0], source)
        if self._gpu.collectives.in_flight:
            self._gpu.collectives.await_values(leaves(args))
        if name in MOVES:
            return self._move(func, args, kwargs, source)
        if name == "copy_":
            self._copy_into(*args, **kwargs)
            return func(*args, **kwargs)
        if name == "pin_memory":
            return _pinned(args[0].clone())
        if name == "is_pinned":
            return _is_pinned(args[0])
        if kwargs.get("pin_memory"):
            return _pinned(func(*args, **{**kwargs, "pin_memory": False}))
        if kwargs.get("device") is not None and name != "_parse_to":
            return self._make(func, args, kwargs, source)
        if source is None:
            if name in READS or name == "numpy":
                self._check_arrived(args[0])
            return func(*args, **kwargs)
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert cuda:{source} device type tensor to numpy.")
        if _waits(name, args, kwargs):
            self._gpu.wait(source)
        result = func(*args, **kwargs)
        if result is not args[0]:
            put_on(source, result)
        return result

    def _property(self, getter, tensor, source):
        if source is None:
            return getter(tensor)
        answer = PLACE_PROPERTIES.get(getattr(getter.__self__, "__name__", ""))
        if answer:
            return answer(source)
        value = getter(tensor)
        if isinstance(value, torch.Tensor):  # Such as a gradient, which autograd made out of our sight.
            put_on(source, value)
        return value

    def _make(self, func, args, kwargs, source):
        """A call that names the device of its result."""
        if not is_gpu(kwargs["device"]):
            return func(*args, **kwargs)
        target = self._gpu.index_of(kwargs["device"])
        timeline = self._gpu.timeline(target)
        result = func(*args, **{**kwargs, "device": "cpu"})
        if func.__name__ in FROM_HOST_DATA and source is None:
            timeline.wait()
            if args and result is args[0]:
                result = result.clone()
        put_on(target, result)
        return result

    def _move(self, func, args, kwargs, source):
        tensor, *options = args
        target = self._target(func.__name__, options, kwargs, source)
        result = tensor
        if func.__name__ == "to":  # It may change the dtype too.
            result = on_cpu(func)(*args, **kwargs)
        if target != source:
            if result is tensor:
                result = tensor.clone()
            non_blocking = kwargs.get("non_blocking") or any(option is True for option in options)
            if target is None and non_blocking:
                self._send_to_host(source, result)
            else:
                self._wait_for_copy(source, target, non_blocking and _is_pinned(tensor))
        if target is not None:
            put_on(target, result)
        return result

    def _target(self, name, options, kwargs, source):
        """The index of the device that `to`, `cpu` or `cuda` leads to. None is the host."""
        device = kwargs.get("device", options[0] if options else None)
        if name == "cpu":
            return None
        if name == "cuda" or is_gpu(device):
            return self._gpu.index_of(device)
        if isinstance(device, torch.Tensor):
            return first_device([device])
        return None if isinstance(device, str | torch.device) else source

    def _copy_into(self, tensor, other=None, non_blocking=False, src=None):
        other = src if other is None else other
        source = first_device([other])
        target = first_device([tensor])
        if source != target:
            is_pinned = _is_pinned(tensor) or _is_pinned(other)
            self._wait_for_copy(source, target, non_blocking and is_pinned)

    def _wait_for_copy(self, source, target, is_asynchronous):
        timeline = self._gpu.timeline(source if target is None else target)
        if None in (source, target) and not is_asynchronous:
            timeline.wait()

    def _send_to_host(self, source, result):
        """torch gives such a copy pinned memory, and calls CUDA again when that is freed."""
        _pinned(result)
        note(result, "simulated_block", OwnedByProcess(self._gpu))
        note(result, "simulated_arrival", self._gpu.timeline(source).busy_until)

    def _check_arrived(self, tensor):
        """CUDA would not wait here. It would give whatever the memory held before."""
        arrival = noted(tensor, "simulated_arrival")
        if arrival is not None and arrival > self._gpu.clock.now() + ROUNDING_S:
            self._gpu.forbidden_calls.append("a copy was read before it had arrived")


def _pinned(tensor):
    note(tensor, "simulated_pinned", True)
    return tensor


def _is_pinned(tensor):
    return bool(noted(tensor, "simulated_pinned"))


def _waits(name, args, kwargs):
    """Whether the host needs values from the device, as the result itself or to know the result's size."""
    if name == "where":
        return len(args) == 1 and not kwargs
    if name == "__getitem__":
        return _has_mask(args[1])
    if name == "__setitem__":  # With one value for all places, torch fills them without counting them.
        return _has_mask(args[1]) and isinstance(args[2], torch.Tensor) and args[2].numel() > 1
    return name in READS or name in SIZED_BY_VALUES


def _has_mask(index):
    return any(isinstance(part, torch.Tensor) and part.dtype == torch.bool for part in leaves([index]))


def on_any_thread(function):
    """The mode belongs to one thread. Others may still name a GPU, but their tensors are not followed."""
    redirected = on_cpu(function)

    def call(*args, **kwargs):
        if torch._C._is_torch_function_mode_enabled() and not is_dynamo_compiling():
            return function(*args, **kwargs)
        return redirected(*args, **kwargs)

    call.__name__ = function.__name__  # torch hands the mode this wrapper, and the mode goes by names.
    return call
