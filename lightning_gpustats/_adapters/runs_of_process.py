"""What `lightning-gpustats run` must know of every run in this process, whichever adapter has started it."""

from collections.abc import Callable

under_way: set[int] = set()
"""The ids of the runs that have started and not ended."""


def _nothing() -> None:
    pass


before_start: Callable[[], object] = _nothing
"""A loop that is only observed gives way here to any run that knows more."""
on_watched: Callable[[], object] = _nothing
"""Is called as a run begins that is sure to be reported."""
