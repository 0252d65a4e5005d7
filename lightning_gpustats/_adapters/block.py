"""What `watch` asks of an adapter for the length of one `with` block."""

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_gpustats._records.report import Summary

Thread = tuple[int, int]
"""A process and one of its threads."""

watched_threads: set[Thread] = set()
"""Each may be inside one block."""


def this_thread() -> Thread:
    return os.getpid(), threading.get_ident()


class Arguments(NamedTuple):
    """Those of `watch`, checked."""

    fabric: Any
    """Its first: a Fabric, an Accelerator, a Trainer of transformers, or None."""
    device: Any
    loggers: list[Any] | None
    log_dir: str | None
    first_step: int


def is_from(given: object, package: str, name: str) -> bool:
    """Tells whether it is an instance of that class. The package is not imported for this."""
    return any(kind.__name__ == name and kind.__module__.startswith(package) for kind in type(given).__mro__)


class WatchSession:
    """One `with` block of `watch`. This base class watches nothing."""

    def start(self) -> None:
        """Starts the run. Whatever it raises, it leaves nothing behind."""

    def summary(self) -> Summary | None:
        """Returns the report so far, or after `end` the final one. Safe on any thread."""
        return None

    def tell(self, action: Callable[..., None], *arguments: object) -> None:
        """Tells the run of a batch or a phase that the user has marked."""

    def end(self, error: BaseException | None) -> None:
        pass
