"""Where a tensor would be on a machine with GPUs. It is noted on the storage, which views share.

Every tensor really lives on the CPU. One that counts as on cuda:1 gives its device as `cpu:1`. So torch keeps
to its CPU code, while `x.to(y.device)` and `device=y.device` still lead to the right card.
"""

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SEQUENCES = (list, tuple)
_CPU = torch.device("cpu")


def storage_of(value):
    """None for all but plain, dense tensors."""
    if type(value) not in _PLAIN:
        return None
    try:
        return value.untyped_storage()
    except RuntimeError:  # Sparse, or wrapped by torch.func.
        return None


def noted(value, name):
    return getattr(storage_of(value), name, None)


def note(value, name, fact):
    storage = storage_of(value)
    if storage is not None:
        setattr(storage, name, fact)


def leaves(values):
    for value in values:
        if isinstance(value, _SEQUENCES):
            yield from value
        else:
            yield value


def device_of(value):
    """The index of the device that a tensor is on. None for the host, and for what is no tensor."""
    return getattr(storage_of(value), "simulated_device", None)


def first_device(values):
    """Of the first of these tensors, or lists of them, that is on a device."""
    for value in values:
        if type(value) in _PLAIN:
            index = device_of(value)
        elif isinstance(value, _SEQUENCES):
            index = first_device(value)
        else:
            continue
        if index is not None:
            return index
    return None


def put_on(index, result):
    if isinstance(result, _SEQUENCES):
        for part in result:
            put_on(index, part)
    elif (storage := storage_of(result)) is not None:
        storage.simulated_device = index


def is_gpu(device):
    """Whether this value of a `device` argument names a GPU."""
    if isinstance(device, torch.device):
        return device.index is not None or device.type in ("cuda", "mps")
    return isinstance(device, str) and device.startswith(("cuda", "mps", "cpu:"))


def call_on_cpu(function, args, kwargs):
    """Replaces every GPU among the arguments by the CPU."""
    if is_gpu(kwargs.get("device")):
        kwargs = {**kwargs, "device": _CPU}
    return function(*[_CPU if is_gpu(arg) else arg for arg in args], **kwargs)


def on_cpu(function):
    return lambda *args, **kwargs: call_on_cpu(function, args, kwargs)
