"""The limits that this process will meet first: the machine's, a cgroup's or an rlimit."""

import functools
import os
import sys
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from lightning_gpustats._util.host import read_system_file
from lightning_gpustats._util.signals import ignoring
from lightning_gpustats._util.units import MIB

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")


class Limit(NamedTuple):
    used_mib: float
    """By all processes under the limit, without the cached files that the kernel can drop."""
    limit_mib: float

    @property
    def room_mib(self) -> float:
        return max(0.0, self.limit_mib - self.used_mib)


class _Files(NamedTuple):
    limit: str
    used: str
    cache_keys: tuple[str, ...]
    """In memory.stat."""


_VERSION_1 = _Files(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
)
_VERSION_2 = _Files("memory.max", "memory.current", ("inactive_file", "active_file"))


def of_memory() -> Limit:
    """Returns the one with the least room."""
    machine = psutil.virtual_memory()
    limits = [Limit((machine.total - machine.available) / MIB, machine.total / MIB)]
    for folder, is_version_2 in _cgroups("memory"):
        files = _VERSION_2 if is_version_2 else _VERSION_1
        with ignoring(OSError, ValueError):  # No such level inside a container, or a limit of "max".
            limit = int(read_system_file(f"{folder}/{files.limit}"))
            if limit < machine.total:
                limits.append(Limit(_used_bytes(folder, files) / MIB, limit / MIB))
    for name, counted in (("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")):
        if sys.platform == "linux" and (most_bytes := _rlimit(name)):
            limits.append(Limit(getattr(psutil.Process().memory_info(), counted) / MIB, most_bytes / MIB))
    return min(limits, key=lambda each: each.room_mib)


def of_open_files() -> int | None:
    return _rlimit("RLIMIT_NOFILE")


def of_threads() -> int | None:
    """Returns the limit on threads. Other processes' threads count toward it too."""
    limits = [_rlimit("RLIMIT_NPROC")]
    for folder, _ in _cgroups("pids"):
        with ignoring(OSError, ValueError):
            limits.append(int(read_system_file(f"{folder}/pids.max")))
    return min(filter(None, limits), default=None)


def _rlimit(name: str) -> int | None:
    if sys.platform == "win32":
        return None
    import resource  # Windows has none.

    soft_limit, _ = resource.getrlimit(getattr(resource, name))
    return None if soft_limit == resource.RLIM_INFINITY else soft_limit


def _cgroups(controller: str) -> list[tuple[Path, bool]]:
    """Returns ours and all above it, each with whether it is of version 2.

    SLURM and Kubernetes set the limit on one of the upper ones.
    """
    with ignoring(OSError):  # Only Linux has them.
        return _folders_of(controller, read_system_file(MEMBERSHIPS), CGROUPS)
    return []


@functools.lru_cache(maxsize=4)
def _folders_of(controller: str, memberships: bytes, root: Path) -> list[tuple[Path, bool]]:
    folders = []
    for line in os.fsdecode(memberships).splitlines():
        _, controllers, path = line.split(":", 2)
        own = PurePosixPath(path.lstrip("/"))
        for level in (own, *own.parents):
            if not controllers:
                folders.append((root / level, True))
            elif controller in controllers.split(","):
                folders.append((root / controller / level, False))
    return folders


def _used_bytes(folder: Path, files: _Files) -> int:
    words = read_system_file(f"{folder}/memory.stat").decode().split()
    statistics = dict(zip(words[::2], words[1::2], strict=False))
    cached = sum(int(statistics.get(key, 0)) for key in files.cache_keys)
    return int(read_system_file(f"{folder}/{files.used}")) - cached
