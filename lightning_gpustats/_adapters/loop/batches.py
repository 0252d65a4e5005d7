"""What `monitor.batches` returns. The user's iterable gets the calls that it would get without it."""

import copy
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader

from lightning_gpustats._adapters.loop.source import BatchSource, source_of
from lightning_gpustats._adapters.loop.tracker import Epoch, Tracker
from lightning_gpustats._util import safe_inspect
from lightning_gpustats._util.pickled import call_class_method

T = TypeVar("T")
Tell = Callable[..., None]
"""Calls a method of the tracker, if the block is still open."""
# Accelerate's helpers in these modules make a new loader, and choose how by the class of the old one.
_PREPARES = "accelerate.accelerator"
_SKIPS_BATCHES = "accelerate.data_loader"
_OWN_ATTRIBUTES = ("_iterable", "_tell", "_length", "__orig_class__")


def _unwrapped(copied: T) -> T:
    """Returns what it wraps. A copy or a pickle holds the user's own object, and nothing of the run."""
    return copied


class Batches(Generic[T]):
    """An iterable whose fetches are timed."""

    def __init__(self, iterable: Iterable[T], tell: Tell) -> None:
        self._iterable = iterable
        self._tell = tell
        self._length: int | None = None
        # From Python 3.12, Fabric's check for these does not ask `__getattr__`.
        for name in ("state_dict", "load_state_dict"):
            if safe_inspect.declares(type(iterable), name):
                vars(self)[name] = partial(call_class_method, iterable, name)

    def __iter__(self) -> Iterator[T]:
        source = source_of(self._iterable, self._length)
        self._tell(Tracker.begin_start)
        try:
            iterator = iter(self._iterable)
        finally:
            self._tell(Tracker.end_start)
        return BatchIterator(iterator, source, self._tell)

    def __len__(self) -> int:
        """Returns the length, and notes it.

        We never ask for it ourselves, since a sampler may count by reading, or draw random numbers.
        """
        self._length = len(self._iterable)  # type: ignore[arg-type]
        return self._length

    def __bool__(self) -> bool:
        return bool(self._iterable)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterable, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _OWN_ATTRIBUTES:
            vars(self)[name] = value
        else:
            setattr(self._iterable, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The loader's for Accelerate's helpers, with a warning that the loader they make is not watched.

        Other callers get our own, since they might call a method of the loader's class on us.
        """
        caller = sys._getframe(1).f_globals.get("__name__")
        loader = self._iterable
        while type(loader) is Batches:
            loader = loader._iterable
        kind = type(loader)
        if not (caller == _SKIPS_BATCHES or (caller == _PREPARES and issubclass(kind, DataLoader))):
            return Batches
        self._tell(Tracker.lose_loader)
        return kind

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrapped, (self._iterable,)


class BatchIterator(Generic[T]):
    """One pass. Not a generator, which would keep the batch, and could not go on after an error."""

    def __init__(self, iterator: Iterator[T], source: BatchSource, tell: Tell) -> None:
        self._iterator = iterator
        self._epoch = Epoch(source, partial(_iterator_in, weakref.ref(self)))
        self._tell = tell

    def __iter__(self) -> "BatchIterator[T]":
        self._iterator = iter(self._iterator)  # Some iterators start again here.
        return self

    def __next__(self) -> T:
        if not self._epoch.is_open:
            self._epoch = Epoch(self._epoch.source, self._epoch.find_iterator)
        self._tell(Tracker.begin_fetch, self._epoch)
        try:
            batch = next(self._iterator)
        except StopIteration:
            self._tell(Tracker.exhaust_epoch, self._epoch)
            raise
        except BaseException:
            self._tell(Tracker.fail_fetch, self._epoch)
            raise
        self._tell(Tracker.end_fetch, self._epoch, batch)
        return batch

    def __del__(self) -> None:
        """Ends the epoch. Only this tells of a `break`."""
        if self._epoch.is_open and self._epoch.fetches:
            self._tell(Tracker.end_epoch, self._epoch)

    def __len__(self) -> int:
        return len(self._iterator)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __copy__(self) -> Iterator[T]:
        return copy.copy(self._iterator)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrapped, (self._iterator,)


def _iterator_in(reference: "weakref.ref[BatchIterator[Any]]") -> object:
    """Returns the iterator behind a reference. The user's own may be of a kind that cannot be held weakly."""
    wrapper = reference()
    return None if wrapper is None else wrapper._iterator
