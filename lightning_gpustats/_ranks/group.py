"""torch.distributed's default group, which some builds of torch lack."""

from typing import Any

import torch.distributed as dist


def is_up() -> bool:
    return dist.is_available() and dist.is_initialized()


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store() if is_up() else None
