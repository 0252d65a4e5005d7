"""The inside of torch's DataLoader, which tells nothing of its workers."""

from collections.abc import Mapping
from importlib import import_module
from types import CodeType
from typing import Any

from lightning_gpustats._private_api.access import Site, private, site

_WORKERS = "the DataLoaders' workers"


@private(costs=_WORKERS, otherwise=None)
def worker_parts() -> tuple[list[Site], CodeType]:
    """Returns the methods through which a worker loads a batch, and the code of the worker's loop."""
    fetch = import_module("torch.utils.data._utils.fetch")
    loop = import_module("torch.utils.data._utils.worker")._worker_loop
    fetchers = (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)
    return [site(fetcher, "fetch") for fetcher in fetchers], loop.__code__


@private(costs="the wait for data", otherwise=None)
def fetch_site() -> Site:
    """Returns where every DataLoader's iterator hands out a batch."""
    return site(import_module("torch.utils.data.dataloader")._BaseDataLoaderIter, "__next__")


@private(costs=_WORKERS, otherwise=True)
def has_live_workers(attributes: Mapping[str, Any]) -> bool:
    """Tells by a loader's attributes whether its persistent workers have started already."""
    return attributes["_iterator"] is not None


@private(costs=_WORKERS, otherwise=())
def worker_pids(iterator: Any) -> list[int]:
    return [process.pid for process in vars(iterator)["_workers"]]


@private(costs=_WORKERS, otherwise=True)
def has_shut_down(iterator: Any) -> bool:
    return bool(iterator._shutdown)


@private(costs=_WORKERS, otherwise=None)
def batches_taken(iterator: Any) -> int:
    """Returns how many it has handed out in this pass."""
    return int(iterator._num_yielded)


@private(costs="the death of a worker", otherwise=())
def which_are_at_work(iterator: Any) -> list[bool]:
    """Tells for each worker whether it runs. One whose share of an iterable data set has run out ends."""
    return list(iterator._workers_status)
