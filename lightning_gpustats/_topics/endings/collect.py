"""Notes where the error that ended a run was raised."""

import re
from collections.abc import Iterator

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.reporter import status_after
from lightning_gpustats._records.endings import Crash, EndingOfRank
from lightning_gpustats._records.findings import Place
from lightning_gpustats._util import frames
from lightning_gpustats._util.clock import Deadline

_FROM_A_WORKER = re.compile(r"Caught \w+ in DataLoader worker process")
_TRACEBACK_LINE = re.compile(r'^  File "(.+)", line (\d+), in (\S+)$', re.MULTILINE)
_LOST_CONNECTION = re.compile(r"Connection (closed|reset) by peer|remote process exit|Read error \[")


def collectors(context: Context) -> list[Collector]:
    return [CrashCollector(context)]


class CrashCollector(Collector):
    name = "where the error was raised"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._crash: Crash | None = None

    def stop(self, deadline: Deadline, error: BaseException | None) -> None:
        if error is None or status_after(error) != "failed":
            return
        job = self.context.job
        message = _message_of(error)
        in_worker = frames.blame(_stack_in_worker(message))
        place = None
        if line := in_worker or frames.blame(frames.of_error(error, job.entry)):
            file, number, function = line
            place = Place(frames.shown(file), number, function, rank=job.rank, workers=int(bool(in_worker)))
        is_about_another_rank = job.world_size > 1 and bool(_LOST_CONNECTION.search(message))
        self._crash = Crash(place, self.context.tape.step, is_about_another_rank)

    def evidence(self) -> Iterator[EndingOfRank]:
        yield EndingOfRank(crash=self._crash)


def _message_of(error: BaseException) -> str:
    """Returns an error's message without calling the error's own code."""
    first = next(iter(error.args), "")
    return str.__str__(first) if issubclass(type(first), str) else ""


def _stack_in_worker(message: str) -> list[frames.Frame]:
    """Returns the stack of an error in a worker.

    A DataLoader raises a worker's error anew, with the first traceback as its text. Innermost first.
    """
    if not _FROM_A_WORKER.match(message):
        return []
    lines = reversed(_TRACEBACK_LINE.findall(message))
    return [frames.Frame(file, int(number), function, _package_of(file)) for file, number, function in lines]


def _package_of(file: str) -> str:
    folders = re.split(r"[\\/]", file)
    return next((name for name in (*frames.FRAMEWORKS, "lightning_gpustats") if name in folders[-5:-1]), "")
