"""Counts the open files, and notes of which kind the new ones are, and in which phase they came."""

import errno
import os
import re
import sys
from collections import Counter

import psutil

from lightning_gpustats._core.context import Context
from lightning_gpustats._core.totals import new_sums
from lightning_gpustats._records.labels import RESTART, WARMUP, line_of
from lightning_gpustats._records.resources import IN_STEPS, PIPES, SHARED_MEMORY, SOCKETS, OpenFiles
from lightning_gpustats._topics.resources.gauges import Gauge
from lightning_gpustats._util import limits
from lightning_gpustats._util.backoff import Milestones
from lightning_gpustats._util.signals import ignoring

_MOST_LOOKED_AT = 512
_GROWTH_BETWEEN_LOOKS = 1.2
_MOST_COUNTED_AT_PAUSES = 4096
"""To count more would hold the training thread up for milliseconds."""
_EXTENSION = re.compile(r"\.[a-z][a-z0-9]{0,10}$")
_SAYS_TOO_MANY = re.compile(r"Too many open files|received 0 items of ancdata")


class OpenFilesGauge(Gauge):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._process = psutil.Process()
        self._track = context.resources.open_files
        self._first_kinds: Counter[str] | None = None
        self._gained_by_kind: dict[str, int] = {}
        self._looks = Milestones(_GROWTH_BETWEEN_LOOKS)
        self._gained_by_phase = new_sums()
        self._pause: str | None = None
        self._count_at_last_pause: int | None = None
        self._has_run_out = False
        self._spares: dict[int, int] = {}
        """Their inodes, by their numbers."""

    def read(self) -> None:
        count = self._count()
        self._track.add(count)
        self.timing.note(count)
        if limit := limits.of_open_files():
            self._track.note_limit(limit, limit if self._has_run_out else count)
        if self._looks.is_due(count) or self._has_run_out:
            kinds = _kinds_of_open_files()
            self._first_kinds = self._first_kinds or kinds
            self._gained_by_kind = dict((kinds - self._first_kinds).most_common(3))

    def _count(self) -> int:
        if sys.platform == "win32":
            return int(self._process.num_handles())
        try:
            return int(self._process.num_fds())
        except OSError as error:  # To count them takes one more.
            if error.errno == errno.EMFILE and (limit := limits.of_open_files()):
                return limit
            raise

    def on_pause(self, label: str) -> None:
        """Counts on the training thread, as a loader starts, or a validation or a checkpoint begins."""
        is_cheap = (self._track.last or 0) < _MOST_COUNTED_AT_PAUSES
        if self._pause is None and is_cheap and line_of(label) != WARMUP:
            self._note_gain(IN_STEPS)
            self._pause = label
            self.context.tape.listen(self._on_mark)

    def _on_mark(self, ended: str) -> None:
        tape = self.context.tape
        if self._pause and tape.is_in_step and tape.label != RESTART:
            self._note_gain(self._pause)
            self._pause = None
            tape.stop_listening(self._on_mark)

    def _note_gain(self, phase: str) -> None:
        with ignoring(OSError, psutil.Error):
            count = self._count()
            self._track.note(count)
            if self._count_at_last_pause is not None:
                self._gained_by_phase[phase] += count - self._count_at_last_pause
            self._count_at_last_pause = count

    def keep_spares(self) -> None:
        """Keeps a few files open, to close them at need.

        A run that has used up its files must still be able to write its report.
        """
        with ignoring(OSError):
            self._spares = {number: os.fstat(number).st_ino for number in os.pipe()}

    def end(self, error: BaseException | None) -> None:
        self._has_run_out = _is_for_lack_of_files(error)
        with ignoring(OSError, psutil.Error):
            self._track.note(self._count())
        while self._spares:
            number, inode = self._spares.popitem()
            with ignoring(OSError):
                if os.fstat(number).st_ino == inode:  # The program may have closed it, and reused the number.
                    os.close(number)

    def record(self) -> OpenFiles:
        gained = self._gained_by_phase.copy()
        if self._count_at_last_pause is not None and self._track.last:
            gained[self._pause or IN_STEPS] += self._track.last - self._count_at_last_pause
        return OpenFiles(self._track.climb(), self._gained_by_kind, dict(gained), self._has_run_out)


def _is_for_lack_of_files(error: BaseException | None) -> bool:
    """Tells whether an error, or one that caused it, says that too many files are open.

    It reads only the arguments, so that none of the error's own code runs. torch raises some of these anew.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if any(type(part) is str and _SAYS_TOO_MANY.search(part) for part in error.args):
            return True
        error = error.__cause__
    return False


def _kinds_of_open_files() -> Counter[str]:
    """Counts the open files by kind.

    Estimated from evenly spaced ones, where there are many. Only Linux tells.
    """
    try:
        numbers = os.listdir("/proc/self/fd")
    except OSError as error:
        is_full = error.errno == errno.EMFILE
        numbers = list(map(str, range(limits.of_open_files() or 0))) if is_full else []
    stride = 1 + len(numbers) // _MOST_LOOKED_AT
    kinds = Counter[str]()
    for number in numbers[::stride]:
        with ignoring(OSError):  # It has just been closed.
            kinds[_kind_of(os.readlink(f"/proc/self/fd/{number}"))] += stride
    return kinds


def _kind_of(target: str) -> str:
    if target.startswith("pipe:"):
        return PIPES
    if target.startswith("socket:"):
        return SOCKETS
    if target.startswith(("/dev/shm/", "/memfd:")):
        return SHARED_MEMORY
    if not target.startswith("/") or target.startswith("/dev/"):
        return "handles of devices and events"
    extension = _EXTENSION.search(target.removesuffix(" (deleted)"))
    return f"{extension[0]} files" if extension else "ordinary files"
