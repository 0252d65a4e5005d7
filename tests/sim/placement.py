"""Where a tensor would be on a machine with GPUs. It is noted on the storage, which views share.

Every tensor really lives on the CPU. One that counts as on cuda:1 gives its device as `cpu:1`. So torch keeps
to its CPU code, while `x.to(y.device)` and `device=y.device` still lead to the right card.
"""

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)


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
        if isinstance(value, list | tuple):
            yield from value
        else:
            yield value


def first_device(values):
    """The index of the first device that one of these tensors, or lists of them, is on. Otherwise None."""
    for value in leaves(values):
        if type(value) in _PLAIN and (index := noted(value, "simulated_device")) is not None:
            return index
    return None


def put_on(index, result):
    for value in leaves([result]):
        note(value, "simulated_device", index)


def is_gpu(device):
    """Whether this value of a `device` argument names a GPU."""
    return isinstance(device, str | torch.device) and str(device).startswith(("cuda", "mps", "cpu:"))


def on_cpu(function):
    """The function with every GPU among its arguments replaced by the CPU."""

    def redirected(*args, **kwargs):
        if is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return function(*("cpu" if is_gpu(arg) else arg for arg in args), **kwargs)

    return redirected
