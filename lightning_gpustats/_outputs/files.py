"""Finds and reads saved reports, just as they were written."""

import json
import os
import posixpath
import re
import sys
import tarfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from lightning_gpustats._outputs.locations import (
    ENDINGS,
    OWN_FOLDER,
    ending_of,
    heartbeat_of,
    hidden_in,
    number_of,
    places_beside,
)
from lightning_gpustats._outputs.search import reports_below
from lightning_gpustats._outputs.summary import Summary
from lightning_gpustats._records import codec
from lightning_gpustats._records.endings import Heartbeat
from lightning_gpustats._records.report_json import MAX_BYTES, UnreadableReport, from_json
from lightning_gpustats._records.status_fields import StatusFields, read_status_fields
from lightning_gpustats._util import console
from lightning_gpustats._util.filesystems import locate
from lightning_gpustats._util.units import plain
from lightning_gpustats._util.urls import without_secrets

_MOST_NAMED_FOLDERS = 3
_LARGEST_HEARTBEAT_BYTES = 2**14


@dataclass(frozen=True)
class FoundReport:
    """One report. Reading it raises UnreadableReport."""

    fs: Any
    path: str
    """On its file system."""
    shown_path: str
    """As the user would type it."""

    @property
    def name(self) -> str:
        """The name of the run: its folder, or its file where that is not the folder's first."""
        folder, file = posixpath.split(self.shown_path)
        if file != "gpustats.json" or "::" in folder:
            return self.shown_path
        return "/".join(part for part in folder.split("/") if part != OWN_FOLDER) or "."

    def read(self) -> Summary:
        with _reading(self.shown_path):
            return from_json(Summary, self._bytes(self.path, MAX_BYTES))

    def status_fields(self) -> StatusFields:
        with _reading(self.shown_path):
            return read_status_fields(self._bytes(self.path, MAX_BYTES))

    def read_heartbeat(self) -> Heartbeat | None:
        """Returns its heartbeat, or None where it has none that can be read."""
        with suppress(UnreadableReport, RecursionError), _reading(self.shown_path):
            data = self._bytes(heartbeat_of(self.path), _LARGEST_HEARTBEAT_BYTES)
            return codec.from_plain(Heartbeat, json.loads(data))
        return None

    def read_ending(self) -> str | None:
        """Returns the status of a run that ended, and could not write its last report."""
        with suppress(OSError):
            return next((status for status in ENDINGS if self.fs.exists(ending_of(self.path, status))), None)
        return None

    def age_s(self) -> float | None:
        """Returns its age by the file system's clock."""
        return self._age_s(self.path)

    def heartbeat_age_s(self) -> float | None:
        return self._age_s(heartbeat_of(self.path))

    def _age_s(self, path: str) -> float | None:
        with suppress(OSError, NotImplementedError):
            return time.time() - float(self.fs.modified(path).timestamp())
        return None

    def _bytes(self, path: str, most: int) -> bytes:
        """Returns the file's bytes, and one more than `most` where it is too long."""
        if isinstance(self.fs, LocalFileSystem) and os.path.exists(path) and not os.path.isfile(path):
            raise UnreadableReport("it is no ordinary file")  # To open a pipe would block.
        with self.fs.open(path, "rb") as file:
            data: bytes = file.read(most + 1)
        return data


def find(
    location: str, *, is_deep: bool = False, tell: Callable[[str], object] = console.warn
) -> list[FoundReport]:
    """Returns this file, or a folder's own reports, or else those below it. Raises UnreadableReport.

    With `is_deep`, it gives those below a folder that has its own too. `tell` hears what was not searched.
    """
    skipped: dict[str, str] = {}
    with _reading(location):
        fs, top = locate(location)
        if fs.exists(top) and not fs.isdir(top):
            return [FoundReport(fs, top, without_secrets(location))]
        target = os.path.realpath(top) if isinstance(fs, LocalFileSystem) and os.path.islink(top) else top
        folders = list(filter(fs.isdir, [top, hidden_in(top), *places_beside(target)]))
        if not folders:
            fs.info(top)  # It raises what is wrong.
            return [FoundReport(fs, top, without_secrets(location))]
        paths = [] if is_deep else _reports_among(fs.ls(folder, detail=False) for folder in folders)
        paths = paths or _reports_among(reports_below(fs, folder, skipped.setdefault) for folder in folders)
        if skipped:
            tell(_about_skipped({_as_typed(fs, path, top, location): why for path, why in skipped.items()}))
        if not paths:
            raise UnreadableReport("the folder holds no gpustats.json")
    return [FoundReport(fs, path, _as_typed(fs, path, top, without_secrets(location))) for path in paths]


def _about_skipped(reasons: dict[str, str]) -> str:
    named = [f"{folder} ({why})" for folder, why in reasons.items()][:_MOST_NAMED_FOLDERS]
    more = f", and {len(reasons) - len(named):,} more" if len(reasons) > len(named) else ""
    return plain(f"Not searched in full: {', '.join(named)}{more}. Name a folder to have it searched.")


def _reports_among(listings: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(path for listing in listings for path in listing if number_of(path)))


def _as_typed(fs: Any, path: str, top: str, location: str) -> str:
    """Returns a path as the user would type it. `location` is how the user typed `top`."""
    if path.startswith(top.rstrip("/") + "/") or not top:
        typed = "" if location == "." else location.rstrip("/") + "/"
        return typed + path.removeprefix(top).lstrip("/")
    if "://" in location:
        return without_secrets(fs.unstrip_protocol(path))
    return path if os.path.isabs(location) else os.path.relpath(path).replace(os.sep, "/")


def natural_order(report: FoundReport) -> list[tuple[str, int]]:
    """Returns a sorting key, with version_2 before version_10."""
    return [(text, int(digits or 0)) for text, digits in re.findall(r"(\D*)(\d{0,18})", report.name)]


def latest_fit(reports: Sequence[FoundReport]) -> tuple[FoundReport, Summary]:
    """Returns the latest fit, or the latest run where none is a fit. Raises UnreadableReport."""
    if len({posixpath.dirname(report.path) for report in reports}) == 1:
        newest_first = sorted(reports, key=lambda report: -number_of(report.path))
    else:
        newest_first = sorted(reports, key=_when_written, reverse=True)
    for report in newest_first:
        summary = report.read()
        if summary.stage == "fit":
            return report, summary
    return newest_first[0], newest_first[0].read()


def _when_written(report: FoundReport) -> tuple[Any, int, str]:
    with _reading(report.shown_path):
        return report.fs.modified(report.path), len(report.path), report.path


def read(location: str) -> Summary:
    """Returns the report in this file, or the latest fit in or below this folder. Raises UnreadableReport."""
    return latest_fit(find(location))[1]


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UnreadableReport(f"cannot read {without_secrets(what)}: no such file or folder") from None
    except _reading_errors() as error:
        raise UnreadableReport(
            f"cannot read {without_secrets(what)}: {without_secrets(str(error))}"
        ) from None


def _reading_errors() -> tuple[type[Exception], ...]:
    """Returns the errors that reading a location can raise.

    Beyond OSError: an unknown protocol, a missing package, a bad chain or archive, and no credentials.
    """
    of_s3 = getattr(sys.modules.get("botocore.exceptions"), "BotoCoreError", OSError)
    of_archives = zipfile.BadZipFile, tarfile.TarError
    return UnreadableReport, OSError, ValueError, ImportError, TypeError, *of_archives, of_s3
