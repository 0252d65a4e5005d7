"""Tells a LoopObserver of each DataLoader's start and fetches."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from lightning_gpustats._adapters.hooks import Hooks
from lightning_gpustats._adapters.loop.observer import LoopObserver
from lightning_gpustats._private_api import data_loader, dynamo
from lightning_gpustats._util.patch import FunctionWrapper


def hear_loaders(hooks: Hooks) -> None:
    """Has the loaders' passes and fetches reported. The listener of `hooks` is a LoopObserver."""

    def iterate(original: Callable[..., Any], loader: object) -> Any:
        iterator = None
        hooks.tell(LoopObserver.begin_pass, loader)
        try:
            iterator = original(loader)
            return iterator
        finally:
            hooks.tell(LoopObserver.end_pass_start, loader, iterator)

    def fetch(original: Callable[..., Any], iterator: object) -> Any:
        hooks.tell(LoopObserver.begin_fetch, iterator)
        try:
            batch = original(iterator)
        except BaseException as error:
            hooks.tell(LoopObserver.fail_fetch, iterator, isinstance(error, StopIteration))
            raise
        hooks.tell(LoopObserver.end_fetch, iterator, batch)
        return batch

    for function in (iterate, fetch):
        dynamo.never_compile(function.__code__)
    hooks.keep(FunctionWrapper(DataLoader, "__iter__", iterate))
    if site := data_loader.fetch_site():
        hooks.keep(FunctionWrapper(*site, fetch))
