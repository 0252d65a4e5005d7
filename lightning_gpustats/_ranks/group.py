"""torch.distributed's default group, which some builds of torch lack."""

from typing import Any

import torch.distributed as dist

from lightning_gpustats._base.signals import ignoring


def is_up() -> bool:
    return dist.is_available() and dist.is_initialized()


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store() if is_up() else None


def collectives_so_far() -> int | None:
    """How many this rank has started, where the backend counts them."""
    with ignoring(AttributeError, RuntimeError):
        return int(dist.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    return None
