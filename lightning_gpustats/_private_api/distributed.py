"""torch.distributed's default group."""

from typing import Any

import torch.distributed as dist

from lightning_gpustats._private_api.access import private
from lightning_gpustats._util.signals import ignoring


def is_up() -> bool:
    """Some builds of torch have no distributed package."""
    return dist.is_available() and dist.is_initialized()


@private(costs="the other ranks", otherwise=None)
def default_store() -> Any:
    """The one channel between ranks that is no collective, and needs no port of our own."""
    return dist.distributed_c10d._get_default_store() if is_up() else None


@private(costs="which hung rank waits for which", otherwise=None)
def collectives_so_far() -> int | None:
    """How many this rank has started, where the backend counts them."""
    world: Any = dist.group.WORLD if is_up() else None
    with ignoring(RuntimeError):
        return None if world is None else int(world._get_sequence_number_for_group())
    return None
