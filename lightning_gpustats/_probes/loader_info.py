"""Notes what a loader says of itself, so that nobody need keep the loader or call its code."""

from torch.utils.data import default_collate

from lightning_gpustats._base.frames import address_of
from lightning_gpustats._base.passive import stored
from lightning_gpustats._records.job import LoaderInfo
from lightning_gpustats._records.summary import as_settings

_SETTINGS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")


def describe_loader(loader: object) -> LoaderInfo:
    """It may be a DataLoader, any other iterable, or None."""
    batch_sampler = stored(loader, "batch_sampler")
    size = stored(loader, "batch_size") or stored(batch_sampler, "batch_size")
    declared_size = size if type(size) is int else None
    return LoaderInfo(
        address=address_of(loader),
        declared_size=declared_size,
        collates=batch_sampler is not None,
        stacks_samples=batch_sampler is not None and stored(loader, "collate_fn") is default_collate,
        settings=as_settings({"batch_size": declared_size, **{n: stored(loader, n) for n in _SETTINGS}}),
    )


NO_LOADER = describe_loader(None)
