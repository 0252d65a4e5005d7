"""Takes a request of `lightning-gpustats ask` from the run's folder. It is data, from the job's own user."""

import os
import re
import stat
from contextlib import suppress
from typing import Any

import msgspec
from fsspec.implementations.local import LocalFileSystem

from lightning_gpustats._outputs.locations import heartbeat_of, request_of
from lightning_gpustats._records import asking
from lightning_gpustats._records.asking import Request

_ID = re.compile(r"[0-9a-f]{32}")
_NEVER_FOLLOWING_OR_WAITING = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


def take(fs: Any, report_path: str, run_id: str) -> Request | None:
    """Removes the request. Returns None where there is none, or none to honour."""
    path = request_of(report_path)
    if not (os.path.lexists(path) if isinstance(fs, LocalFileSystem) else fs.exists(path)):
        return None
    try:
        data = _read_own(path) if isinstance(fs, LocalFileSystem) else _read_remote(fs, path)
        request = msgspec.json.decode(data, type=Request)
        # The file system's own clock dates both, so the asker's clock does not matter.
        age_s = (fs.modified(heartbeat_of(report_path)) - fs.modified(path)).total_seconds()
    except (OSError, ValueError, NotImplementedError, RecursionError, msgspec.DecodeError):
        return None
    finally:
        with suppress(OSError):
            fs.rm_file(path)
    is_sound = _ID.fullmatch(request.id) and 0 <= request.trace_steps <= asking.MOST_TRACE_STEPS
    return request if is_sound and request.run_id == run_id and age_s < asking.STALE_AFTER_S else None


def _read_own(path: str) -> bytes:
    """Returns nothing for a file that is another user's, too large, or no ordinary file."""
    number = os.open(path, os.O_RDONLY | _NEVER_FOLLOWING_OR_WAITING)
    try:
        about = os.fstat(number)
        is_own = not hasattr(os, "geteuid") or about.st_uid == os.geteuid()
        is_fit = stat.S_ISREG(about.st_mode) and about.st_size <= asking.MOST_REQUEST_BYTES
        return os.read(number, asking.MOST_REQUEST_BYTES) if is_own and is_fit else b""
    finally:
        os.close(number)


def _read_remote(fs: Any, path: str) -> bytes:
    data: bytes = fs.cat_file(path, 0, asking.MOST_REQUEST_BYTES + 1)
    return data if len(data) <= asking.MOST_REQUEST_BYTES else b""
