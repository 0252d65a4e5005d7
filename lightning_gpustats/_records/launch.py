"""What `lightning-gpustats run` tells the processes below it, through their environment."""

import json
import os
from typing import NamedTuple

from lightning_gpustats._records.options import Options

VARIABLE = "LIGHTNING_GPUSTATS_RUN"
"""The startup file reads it too, and imports nothing of ours for that."""


class Launch(NamedTuple):
    options: Options = Options()
    log_dir: str | None = None


def from_environment() -> Launch:
    """Returns the defaults in a process that `run` has not started."""
    told = json.loads(os.environ.get(VARIABLE) or "{}")
    return Launch(Options(**told.get("options", {})), told.get("log_dir"))
