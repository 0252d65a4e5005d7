"""Ends a hung job, where the user has asked for that."""

import os
from collections.abc import Set
from contextlib import suppress

import psutil

EXIT_CODE = 124
"""As the `timeout` command gives."""


def end_process(job_pids: Set[int]) -> None:
    """Ends the process, and never returns. The training thread is stuck, so nothing can be unwound.

    Those of the job's ranks and workers that this process has started end with it. A launcher ends the
    others, and failing that each ends itself once it no longer hears rank zero.
    """
    try:
        for child in psutil.Process().children(recursive=True):
            if child.pid in job_pids:
                with suppress(psutil.Error):
                    child.kill()
    finally:
        os._exit(EXIT_CODE)
