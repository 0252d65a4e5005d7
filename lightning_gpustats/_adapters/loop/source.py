"""What is known of an iterable without asking it."""

import weakref
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lightning_gpustats._core.loader_info import LoaderInfo, describe_loader
from lightning_gpustats._private_api import accelerate, fabric
from lightning_gpustats._util import safe_inspect


class BatchSource(NamedTuple):
    """What the batches come from. It does not keep the iterable alive."""

    loader: LoaderInfo | None = None
    identity: "weakref.ref[Any] | None" = None
    """The loader's. Its address will not do, since that may be of a loader that has since been freed."""
    length: int | None = None


def source_of(iterable: Any, length: int | None) -> BatchSource:
    """Describes an iterable. `length` is what the user was told, if they asked."""
    for inner in ("iterable", fabric.INNER_LOADER, accelerate.INNER_LOADER):  # tqdm's wrapper comes first.
        iterable = safe_inspect.attributes(iterable).get(inner, iterable)
    if type(iterable) in (list, tuple):
        return BatchSource(length=len(iterable))
    if DataLoader in type(iterable).__mro__:
        return BatchSource(describe_loader(iterable), weakref.ref(iterable), length)
    return BatchSource(length=length)
