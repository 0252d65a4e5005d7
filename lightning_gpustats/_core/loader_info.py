"""Notes what a loader says of itself, so that nobody need keep the loader or call its code."""

from typing import NamedTuple

from torch.utils.data import default_collate

from lightning_gpustats._records.host import Settings, as_settings
from lightning_gpustats._util import safe_inspect
from lightning_gpustats._util.frames import address_of
from lightning_gpustats._util.safe_inspect import stored

_SETTINGS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
_DEEPEST_SAMPLER = 4


class LoaderInfo(NamedTuple):
    address: int
    """Tells it from other live loaders."""
    declared_size: int | None
    stacks_samples: bool
    """Whether it collates with torch's own function, which puts the samples first."""
    replicas: int | None
    """Into how many parts its DistributedSampler splits the data."""
    settings: Settings


def describe_loader(loader: object) -> LoaderInfo:
    """Describes a DataLoader, any other iterable, or None."""
    batch_sampler = stored(loader, "batch_sampler")
    sampler = stored(loader, "sampler")
    # With batch_size=None, the sampler or the data set makes the batches.
    makers = [batch_sampler] if batch_sampler is not None else [sampler, stored(loader, "dataset")]
    sizes = [stored(each, "batch_size") for each in (loader, *makers)]
    declared_size = next((size for size in sizes if type(size) is int), None)
    replicas = stored(sampler, "num_replicas")
    settings = {name: stored(loader, name) for name in _SETTINGS}
    plain = {name: value if safe_inspect.is_a(value, int) else None for name, value in settings.items()}
    return LoaderInfo(
        address=address_of(loader),
        declared_size=declared_size,
        stacks_samples=batch_sampler is not None and stored(loader, "collate_fn") is default_collate,
        replicas=replicas if type(replicas) is int else None,
        settings=as_settings({"batch_size": declared_size, **plain, "sampler": _name_of_sampler(loader)}),
    )


def _name_of_sampler(loader: object) -> str | None:
    """Returns the class that orders the samples, from inside torch's and Accelerate's batch samplers."""
    sampler = loader
    for _ in range(_DEEPEST_SAMPLER):
        inner = stored(sampler, "batch_sampler")
        if inner is None:
            inner = stored(sampler, "sampler")
        if inner is None:
            break
        sampler = inner
        if safe_inspect.name_of(type(sampler)) not in ("BatchSampler", "BatchSamplerShard"):
            break
    return None if sampler is loader else safe_inspect.name_of(type(sampler))


NO_LOADER = describe_loader(None)
