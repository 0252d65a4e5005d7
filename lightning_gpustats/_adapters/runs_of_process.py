"""What `lightning-gpustats run` must know of every run in this process, whichever adapter has started it."""

import os
from collections.abc import Callable

under_way: set[int] = set()
"""The ids of the runs that have started and not ended."""


def _nothing(*arguments: object) -> None:
    pass


before_start: Callable[[], object] = _nothing
"""A loop that is only observed gives way here to any run that knows more."""
has_moved_here: Callable[[], object] = _nothing
"""Tells whether an observed loop is over, now that this other thread trains."""
on_watched: Callable[[], object] = _nothing
"""Is called as a run begins that is sure to be reported."""
on_declined: Callable[[str], object] = _nothing
"""Is given the reason why some training is not watched."""


def forget_observed_loop() -> None:
    global before_start, has_moved_here
    before_start = has_moved_here = _nothing


def _after_fork() -> None:
    under_way.clear()
    forget_observed_loop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
