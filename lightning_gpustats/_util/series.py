"""A series that covers a run of any length in bounded memory."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


def _keep_earlier(earlier: T, later: T) -> T:
    return earlier


class BoundedSeries(Generic[T]):
    """A series of at most a fixed length.

    When it outgrows its limit, each pair of neighbours becomes one item, and `stride` doubles.

    To keep the items evenly spaced, add one for every `stride` steps. One thread adds, and any may read.
    """

    def __init__(self, most: int, merge: Callable[[T, T], T] = _keep_earlier) -> None:
        self.stride = 1
        self._items: list[T] = []
        self._most = most
        self._merge = merge

    def __len__(self) -> int:
        return len(self._items)

    def items(self) -> list[T]:
        """Returns a copy, oldest first."""
        return self._items.copy()

    def add(self, item: T) -> None:
        items = self._items
        items.append(item)
        if len(items) <= self._most:
            return
        halved = list(map(self._merge, items[::2], items[1::2]))
        if len(items) % 2:
            halved.append(item)
        self._items = halved
        self.stride *= 2
