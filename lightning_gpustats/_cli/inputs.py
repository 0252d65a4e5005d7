"""Tells a saved run from a profiler trace, so that a command can point to the one that reads it."""

import os

from lightning_gpustats._outputs import files
from lightning_gpustats._traces import sources
from lightning_gpustats._util.errors import BadInput


def is_trace(location: str) -> bool:
    """Tells whether this is a trace, or a folder that has traces and no run."""
    if os.path.isdir(os.path.expanduser(location)):
        try:
            return not files.find(location)
        except BadInput:
            pass
    return "://" not in location and sources.has_trace(location)


def refuse_trace(location: str) -> None:
    """Raises BadInput for a trace that was given in place of a run."""
    if is_trace(location):
        raise BadInput(
            f"{location} holds a profiler trace, not a run. Use: lightning-gpustats trace {location}"
        )
