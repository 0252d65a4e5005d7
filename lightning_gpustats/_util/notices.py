"""What the monitor tells its user while a run goes on, and the guard that keeps its errors out of the run."""

import errno
import os
from collections.abc import Hashable

from lightning_gpustats._util import console, frames
from lightning_gpustats._util.signals import ignoring, pass_on_if_signalled
from lightning_gpustats._util.units import plain
from lightning_gpustats._util.urls import without_secrets

FAILED = "failed, and training goes on"


class Notices:
    """Says each thing once in a run. Safe on any thread."""

    def __init__(self, rank: int = 0, *, hold: bool = False) -> None:
        """Prepares a run's messages. With `hold`, all messages but errors are kept back until `release`."""
        self.not_measured: list[str] = []
        """What the report will list as not measured."""
        self._rank = rank
        self._said: set[Hashable] = set()
        self._held: list[str] | None = [] if hold else None

    def warn_once(
        self, about: Hashable, text: str, *, not_measured: str | None = None, every_rank: bool = True
    ) -> None:
        """Warns unless it has warned `about` this before.

        `not_measured` names what could not be measured. Without `every_rank`, rank zero speaks for all.
        """
        is_ours_to_say = every_rank or self._rank == 0
        if not (self._is_new(about, not_measured) and is_ours_to_say):
            return
        held = self._held
        if held is None:
            self.warn(text)
        else:
            held.append(text)

    def warn(self, text: str, *rows: str) -> None:
        """Warns at once. `text` takes one line, and `rows` come below it."""
        speaker = f"lightning-gpustats (rank {self._rank})" if self._rank else "lightning-gpustats"
        one_line = plain(without_secrets(" ".join(text.split())))
        console.warn("\n".join([f"{speaker}: {one_line}", *rows]))

    def leave_out(self, what: str) -> None:
        """Names something in the report's `not_measured`, with no warning."""
        self.not_measured.append(what)

    def release(self) -> None:
        """Says what was kept back, and keeps nothing back from now on."""
        held = self._held or []
        self._held = None
        for text in held:
            self.warn(text)

    def failed(self, what: str, error: Exception, not_measured: str | None = None) -> None:
        """Turns an error of ours into one warning. One from the user's signal handler is raised again."""
        pass_on_if_signalled(error)
        is_out_of_files = isinstance(error, OSError) and error.errno == errno.EMFILE
        if not self._is_new((what, type(error).__name__, is_out_of_files), not_measured):
            return
        if is_out_of_files:  # It is no fault of that part's.
            self.warn_once("files", "the process has too many open files, so some readings are left out.")
        else:
            with ignoring(Exception):  # Even an exception's text may raise.
                console.log.debug("%s failed", what, exc_info=error)
                self.warn(f"{what} {FAILED}: {_described(error)}")

    def guard(self, what: str, not_measured: str | None = None) -> "Guard":
        """Returns a reusable context manager that hands any error inside it to `failed`."""
        return Guard(self, what, not_measured)

    def _is_new(self, about: Hashable, not_measured: str | None) -> bool:
        if about in self._said:
            return False
        self._said.add(about)
        if not_measured:
            self.leave_out(not_measured)
        return True


def _described(error: Exception) -> str:
    """Describes an error. One from the user's code is given by its line, since its text may hold a secret."""
    kind = type(error).__name__
    stack = frames.of_error(error)
    raised_in = next(
        (frame for frame in stack if frames.author_of(frame.file, frame.module) == frames.USER), None
    )
    if raised_in is None:
        return f"{kind}: {error}"
    if isinstance(error, OSError) and type(error.errno) is int:
        return f"{kind}: {os.strerror(error.errno)}"
    return f"{kind} at {frames.shown(raised_in.file)}:{raised_in.number}"


class Guard:
    """The edge between us and the user's run: an error inside becomes one warning."""

    def __init__(self, notices: Notices, what: str, not_measured: str | None) -> None:
        self._notices = notices
        self._what = what
        self._not_measured = not_measured

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._notices.failed(self._what, error, self._not_measured)
        return True
