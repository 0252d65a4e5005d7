"""Writes gpustats.json, and the files beside it."""

import json
import os
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from lightning_gpustats._outputs import request_file, storing
from lightning_gpustats._outputs.locations import answer_of, ending_of, heartbeat_of, number_of
from lightning_gpustats._outputs.storing import ReplaceMode
from lightning_gpustats._records import codec, report
from lightning_gpustats._records.asking import Request
from lightning_gpustats._records.endings import Heartbeat
from lightning_gpustats._records.report_json import to_json
from lightning_gpustats._util.filesystems import locate


class ReportFile:
    """One file in a folder that other runs may share. Each write replaces the one before. Blocks."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._name: str | None = None
        self._run_id = ""
        self._has_heartbeat = False
        self._answers: list[str] = []
        self._way: ReplaceMode | None = None
        self._local_place: tuple[Any, str] | None = None
        self._new_folders: list[Path] = []
        """Those that it has made, innermost first."""

    def _locate(self) -> tuple[Any, str]:
        if self._local_place:
            return self._local_place
        located = locate(self.folder)
        if isinstance(located[0], LocalFileSystem):  # It caches no listings, and any thread may use it.
            self._local_place = located
        return located

    def _open_folder(self) -> tuple[Any, str, ReplaceMode]:
        fs, folder = self._locate()
        if self._way is None and isinstance(fs, LocalFileSystem) and not self._new_folders:
            levels = (Path(folder), *Path(folder).parents)
            self._new_folders = list(takewhile(lambda level: not level.exists(), levels))
        fs.makedirs(folder, exist_ok=True)
        self._way = self._way or storing.way_of(fs, folder)
        return fs, folder, self._way

    def write(self, summary: report.Summary) -> str | None:
        """Returns the path, or None where the folder takes only the last report."""
        fs, folder, way = self._open_folder()
        if way is ReplaceMode.NEVER and summary.status == "running":
            return None
        data = to_json(summary).encode()
        # On a store that cannot claim a name, the run that finds another's report in its file moves on.
        has_file = self._name is not None and way is not ReplaceMode.NEVER
        if not has_file or (
            way is ReplaceMode.WHOLE and _is_another_runs(fs, f"{folder}/{self._name}", self._run_id)
        ):
            self._name = _write_new(fs, folder, data, way)
        else:
            storing.put(fs, f"{folder}/{self._name}", data, way)
        self._run_id = summary.run_id
        return os.path.join(self.folder, str(self._name))

    def write_heartbeat(self, beat: Heartbeat) -> None:
        """Writes the heartbeat, once the report has a name."""
        if self._name and self._way:
            fs, folder = self._locate()
            data = json.dumps(codec.to_plain(beat)).encode()
            storing.put(fs, heartbeat_of(f"{folder}/{self._name}"), data, self._way)
            self._has_heartbeat = True

    def take_request(self) -> Request | None:
        if not self._has_heartbeat:
            return None
        fs, folder = self._locate()
        return request_file.take(fs, f"{folder}/{self._name}", self._run_id)

    def write_answer(self, request_id: str, data: bytes) -> None:
        """Writes the answer to `ask`. The asker removes it. One that has given up leaves it to `clear_up`."""
        fs, folder, way = self._open_folder()
        path = answer_of(f"{folder}/{self._name}", request_id)
        self._answers = [*(each for each in self._answers if each != path and fs.exists(each)), path]
        storing.put(fs, path, data, way)

    def touch_heartbeat(self) -> None:
        """Shows life where nothing can be written, as on a full disk."""
        fs, folder = self._locate()
        if self._has_heartbeat and isinstance(fs, LocalFileSystem):
            os.utime(heartbeat_of(f"{folder}/{self._name}"))

    def mark_ending(self, status: str) -> None:
        """Says how the run ended by a file's name. To rename a file takes no room, and no open file."""
        if self._name is None:
            return
        fs, folder = self._locate()
        path = f"{folder}/{self._name}"
        if isinstance(fs, LocalFileSystem):
            with suppress(OSError):
                os.replace(heartbeat_of(path), ending_of(path, status))
                return
        fs.pipe_file(ending_of(path, status), b"")

    def clear_up(self, status: str | None = None) -> None:
        """Removes the heartbeat, any answers, and the mark of this ending."""
        if self._name is None:
            return
        fs, folder = self._locate()
        path = f"{folder}/{self._name}"
        leftovers = [heartbeat_of(path), *self._answers] if self._has_heartbeat else []
        for leftover in [*leftovers, ending_of(path, status)] if status else leftovers:
            with suppress(OSError):  # A reader goes by the last report, whatever lies beside it.
                fs.rm_file(leftover)

    def remove(self) -> None:
        """Leaves nothing of the run, and no folder that was made only for it."""
        self.clear_up()
        fs, folder = self._locate()
        with suppress(OSError):
            if self._name:
                fs.rm_file(f"{folder}/{self._name}")
            for level in self._new_folders:
                level.rmdir()

    def write_beside(self, name: str, data: bytes) -> str:
        """Returns the path."""
        fs, folder, way = self._open_folder()
        storing.put(fs, f"{folder}/{name}", data, way)
        return os.path.join(self.folder, name)


def _write_new(fs: Any, folder: str, data: bytes, way: ReplaceMode) -> str:
    """Writes a new file under the first number after those that the folder has. Returns the name."""
    number = 0
    with suppress(FileNotFoundError):  # An object store has no empty folders.
        number = max(map(number_of, fs.ls(folder, detail=False)), default=0)
    while True:
        number += 1
        name = "gpustats.json" if number == 1 else f"gpustats-{number}.json"
        with suppress(FileExistsError):
            storing.put(fs, f"{folder}/{name}", data, way, claim=True)
            return name


def _is_another_runs(fs: Any, path: str, run_id: str) -> bool:
    try:
        return json.dumps(run_id).encode() not in fs.cat_file(path)
    except FileNotFoundError:
        return False
