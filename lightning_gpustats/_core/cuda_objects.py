"""Decides when our CUDA objects are freed, since freeing one is a call to CUDA.

An event or pinned memory that is freed in a forked child ends that process. One that is freed after a CUDA
error prints a warning, and hundreds of those would bury the user's error. So they never become garbage that
anyone might collect: the run frees them as it ends, or they are never freed.
"""

import ctypes
import os
from collections import deque
from typing import Any

_in_use: set["CudaObjectOwner"] = set()


class CudaObjectOwner:
    """Holds the containers of one run's CUDA objects. Nothing else may hold those objects for long."""

    def __init__(self) -> None:
        self._containers: list[list[Any] | deque[Any]] = []

    def keep(self, *containers: list[Any] | deque[Any]) -> None:
        self._containers += containers
        _in_use.add(self)

    def free(self) -> None:
        for container in self._containers:
            container.clear()
        _in_use.discard(self)

    def never_free(self) -> None:
        """Gives up the objects for good. Not even the interpreter's exit frees them."""
        survivors = [item for container in self._containers for item in container]
        if survivors:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(survivors))
        self.free()


def _after_fork() -> None:
    for cuda_objects in list(_in_use):
        cuda_objects.never_free()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
