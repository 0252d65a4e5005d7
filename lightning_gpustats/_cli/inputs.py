"""Reads a run, and tells a profiler trace from a damaged one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lightning_gpustats._outputs import files
from lightning_gpustats._util.errors import BadInput


class TraceForRun(BadInput):
    """A trace was named in place of a run."""


@contextmanager
def pointing_to_trace(location: str) -> Iterator[None]:
    """Turns a failure to read a run into TraceForRun, where the location holds a trace."""
    try:
        yield
    except BadInput:
        if not is_trace(location):
            raise
        raise TraceForRun(
            f"{location} holds a profiler trace, not a run. Use: lightning-gpustats trace {location}"
        ) from None


def is_trace(location: str) -> bool:
    """Tells whether this is a trace, or a folder that has traces and no run."""
    from lightning_gpustats._traces import sources  # Only now, since a sound run needs none of that package.

    if os.path.isdir(os.path.expanduser(location)):
        with suppress(BadInput):
            return not files.find(location)
    return "://" not in location and sources.has_trace(location)
