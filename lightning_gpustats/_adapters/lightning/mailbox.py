"""Brings the summary back from the workers of ddp_spawn and ddp_fork, whose callbacks do not return."""

import multiprocessing
import os
import tempfile
import uuid
import weakref
from pathlib import Path

from lightning_gpustats._outputs.summary import Summary
from lightning_gpustats._records import report, report_json
from lightning_gpustats._util.signals import ignoring

Address = tuple[str, int]
"""A token, and the process that gave it out."""


class Mailbox:
    """A temporary file, named by a token that the monitor's copies in child processes share."""

    def __init__(self, address: Address | None = None) -> None:
        # A copy in the same process is a second monitor, and must not take the first one's mail.
        is_from_another_process = address is not None and address[1] != os.getpid()
        self._token = address[0] if address and is_from_another_process else uuid.uuid4().hex
        weakref.finalize(self, _collect, self._token)

    def address(self) -> Address:
        return self._token, os.getpid()

    def send_to_parent(self, summary: report.Summary) -> None:
        parent = multiprocessing.parent_process()
        if parent and parent.pid:
            descriptor, draft = tempfile.mkstemp()  # Readable by this user alone.
            with open(descriptor, "w", encoding="utf-8") as file:
                file.write(report_json.to_json(summary))
            os.replace(draft, _path(self._token, parent.pid))

    def receive(self) -> Summary | None:
        data = _collect(self._token)
        return report_json.from_json(Summary, data) if data else None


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
