"""torch.distributed's groups."""

import json
import math
from typing import Any

import torch
import torch.distributed as dist

from lightning_gpustats._private_api.access import private
from lightning_gpustats._util.signals import ignoring

_SAME_SIZE_ON_ALL_RANKS = ("all_reduce", "broadcast", "reduce")


def is_up() -> bool:
    """Tells whether there is a process group. Some builds of torch have no distributed package."""
    return dist.is_available() and dist.is_initialized()


@private(costs="the other ranks", otherwise=None)
def default_store() -> Any:
    """Returns the one channel between ranks that is no collective, and needs no port of our own."""
    return dist.distributed_c10d._get_default_store() if is_up() else None


def backend_for_gpus() -> str | None:
    """Returns the default group's. Its configuration reads as "cpu:gloo,cuda:nccl"."""
    pairs = [entry.partition(":") for entry in dist.get_backend_config().split(",")] if is_up() else []
    return next((backend for device, _, backend in pairs if device == "cuda"), None)


@private(costs="where the ranks meet", otherwise=None)
def collectives_so_far() -> int | None:
    """Returns how many this rank has started in all its groups.

    None where the backend does not count them.
    """
    with ignoring(RuntimeError):
        if is_up():
            return sum([group._get_sequence_number_for_group() for group in list(_groups())])
    return None


def _groups() -> Any:
    return dist.distributed_c10d._world.pg_map


@private(costs=None, otherwise=())
def communication_hooks(ddp_model: Any) -> list[Any]:
    """Returns what was given to the model's `register_comm_hook`."""
    return [hook for hook, _ in ddp_model._comm_hooks]


@private(costs=None, otherwise=None)
def timeout_s(device: Any) -> float | None:
    """Returns the time after which the default group ends a job whose collective does not finish."""
    world: Any = dist.group.WORLD if is_up() else None
    kinds = [torch.device("cpu")] if device.type == "cpu" else [torch.device("cuda"), torch.device("cpu")]
    for kind in kinds if world else ():
        with ignoring(RuntimeError):  # The group has no backend for it.
            return float(world._get_backend(kind).options._timeout.total_seconds())
    return None


@private(costs=None, otherwise=())
def latest_collectives() -> list[tuple[int, str]]:
    """Returns the default group's last ones, by their numbers, from torch's flight recorder.

    Only that of the CPU's backends is read. NCCL's queries CUDA events while it holds the GIL, and in a job
    that hangs, that query may never return.
    """
    entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(True, False)).get("entries", ())  # type: ignore[attr-defined]
    world: Any = dist.group.WORLD
    found = []
    for entry in entries:
        if entry["process_group"][0] == world.group_name and not entry["is_p2p"]:
            name = entry["profiling_name"].partition(":")[2]
            if name in _SAME_SIZE_ON_ALL_RANKS:
                name += f" of {sum(map(math.prod, entry['input_sizes'])):,}"
            found.append((int(entry["collective_seq_id"]), name))
    return found
