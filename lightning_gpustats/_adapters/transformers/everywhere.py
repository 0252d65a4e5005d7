"""Watches every Trainer of a process, for `lightning-gpustats run`."""

import functools
from collections.abc import Callable
from typing import Any

from lightning_gpustats._adapters.block import Arguments, this_thread, watched_threads
from lightning_gpustats._adapters.transformers.block import TrainerWatchSession
from lightning_gpustats._adapters.transformers.job import STAGES
from lightning_gpustats._records import launch


def watch_every(trainer_class: type) -> None:
    for method in STAGES:
        setattr(trainer_class, method, _watched(method, getattr(trainer_class, method)))


def _watched(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def watched(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        thread = this_thread()
        is_off = launch.from_environment().options.log_every_n_steps == 0
        if is_off or thread in watched_threads:  # By a block of the user's own, or by an outer call.
            return original(trainer, *args, **kwargs)
        block = TrainerWatchSession(
            Arguments(trainer, None, None, None, 0), launch.from_environment().options
        )
        try:
            watched_threads.add(thread)
            return block.call(method, original, trainer, *args, **kwargs)
        finally:
            watched_threads.discard(thread)

    return watched
