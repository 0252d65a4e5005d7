"""Puts a file in place whole, in the best way that its file system has."""

import errno
import os
import posixpath
import uuid
from contextlib import suppress
from enum import Enum
from typing import Any

from fsspec.implementations.local import LocalFileSystem

_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EINVAL)


class ReplaceMode(Enum):
    """How a folder lets a file be replaced."""

    WHOLE = "whole"
    IN_PLACE = "in place"
    """A mounted bucket has no rename, and shows a file only once it is closed."""
    NEVER = "never"
    """It may also refuse to overwrite."""


def way_of(fs: Any, folder: str) -> ReplaceMode:
    """Tries it out on a file of its own."""
    if not isinstance(fs, LocalFileSystem):
        return ReplaceMode.WHOLE
    draft = _draft_in(folder)
    renamed = _draft_in(folder)
    try:
        _write(draft, b"", "xb")
        if _is_supported(os.replace, draft, renamed):
            return ReplaceMode.WHOLE
        return ReplaceMode.IN_PLACE if _is_supported(_write, draft, b"", "wb") else ReplaceMode.NEVER
    finally:
        for path in (draft, renamed):
            with suppress(OSError):
                os.remove(path)


def _is_supported(action: Any, *arguments: object) -> bool:
    try:
        action(*arguments)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def put(fs: Any, path: str, data: bytes, way: ReplaceMode, *, claim: bool = False) -> None:
    """Writes a file. With `claim`, raises FileExistsError where the name is taken."""
    if way is not ReplaceMode.WHOLE:
        _put_in_place(path, data, claim=claim)
        return
    is_local = isinstance(fs, LocalFileSystem)
    if claim and not is_local:
        try:
            fs.pipe_file(path, data, mode="create")
            return
        except FileExistsError:
            raise
        except (OSError, TypeError, ValueError, NotImplementedError):
            pass  # An older fsspec, or a store with no conditional write.
    if fs.async_impl:  # An object store shows an object only once it is whole.
        fs.pipe_file(path, data)
        return
    draft = _draft_in(posixpath.dirname(path))
    try:
        fs.pipe_file(draft, data)
        if not is_local:
            fs.mv(draft, path)
        elif claim:
            _link(draft, path)
        else:
            os.replace(draft, path)
    finally:
        with suppress(OSError):
            fs.rm_file(draft)


def _put_in_place(path: str, data: bytes, *, claim: bool) -> None:
    try:
        _write(path, data, "xb" if claim else "wb")
    except OSError as error:
        if claim and not isinstance(error, FileExistsError):  # The next try must find the name free.
            with suppress(OSError):
                os.remove(path)
        raise


def _draft_in(folder: str) -> str:
    return f"{folder}/.gpustats-{uuid.uuid4().hex}.tmp"


def _write(path: str, data: bytes, mode: str) -> None:
    with open(path, mode) as file:
        file.write(data)


def _link(draft: str, path: str) -> None:
    """Gives the draft its name. Raises FileExistsError where the name is taken."""
    try:
        os.link(draft, path)
    except OSError:  # Without hard links, an empty file holds the name for an instant.
        _write(path, b"", "xb")
        os.replace(draft, path)
