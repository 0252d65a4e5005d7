"""Brings the summary back from the workers of ddp_spawn and ddp_fork, whose callbacks do not return."""

import multiprocessing
import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

from lightning_gpustats._base.signals import ignoring
from lightning_gpustats._records.summary import Summary
from lightning_gpustats._views import files


class Mailbox:
    """A temporary file, named by a token that the monitor's copies in child processes share."""

    def __init__(self, token: str | None = None, sent_by: int | None = None) -> None:
        is_second_monitor = sent_by == os.getpid()
        self._token = uuid.uuid4().hex if token is None or is_second_monitor else token
        weakref.finalize(self, _collect, self._token)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mailbox, (self._token, os.getpid())

    def send_to_parent(self, summary: Summary) -> None:
        parent = multiprocessing.parent_process()
        if parent and parent.pid:
            descriptor, draft = tempfile.mkstemp()  # Readable by this user alone.
            with open(descriptor, "w", encoding="utf-8") as file:
                file.write(files.to_json(summary))
            os.replace(draft, _path(self._token, parent.pid))

    def receive(self) -> Summary | None:
        data = _collect(self._token)
        return files.from_json(data) if data else None


def _path(token: str, pid: int) -> Path:
    return Path(tempfile.gettempdir(), f"lightning-gpustats-{token}-{pid}.json")


def _collect(token: str) -> bytes | None:
    with ignoring(OSError):
        path = _path(token, os.getpid())
        if os.access(path, os.F_OK):  # Quick, since a finalizer loses what a signal handler raises in it.
            data = path.read_bytes()
            path.unlink()
            return data
    return None
