"""Leaves a request of `lightning-gpustats ask` in a live run's folder, and awaits the answer."""

import json
import os
import posixpath
import time
from collections.abc import Iterator
from contextlib import suppress

from fsspec.implementations.local import LocalFileSystem

from lightning_gpustats._outputs import files, liveness, storing
from lightning_gpustats._outputs.files import FoundReport
from lightning_gpustats._outputs.locations import answer_of, heartbeat_of, request_of
from lightning_gpustats._outputs.rows import worded_status
from lightning_gpustats._records import asking, codec
from lightning_gpustats._records.asking import Answer, Request
from lightning_gpustats._records.report import Summary
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.errors import BadInput
from lightning_gpustats._util.units import count, roughly

WAIT_S = 4.6
_REMOTE_WAIT_S = 15.0
_POLL_S = 0.05
_CHECK_LIFE_S = 2.0


class NoAnswer(Exception):
    """The run has not answered. Its message is for the user."""


def live_run(location: str) -> tuple[FoundReport, str]:
    """Returns the one run there that goes on, and its id. Raises BadInput and NoAnswer."""
    reports = files.find(location)
    observer = liveness.HeartbeatChecker()
    lives = [(report, found) for report in reports if (found := observer.by_heartbeat(report))]
    alive = [(report, found) for report, found in lives if found.state != liveness.GONE]
    # One that is only silent may have another clock, and its answer would show that.
    alive = [each for each in alive if each[1].state != liveness.SILENT] or alive
    if len(alive) > 1:
        raise BadInput(
            f"{location} holds {count(len(alive), 'live run')}. Name one, such as {alive[0][0].name}"
        )
    if not alive:
        raise NoAnswer(_why_not_alive(*files.latest_fit(reports), has_died=bool(lives)))
    report, found = alive[0]
    if found.state == liveness.SUSPENDED:
        raise NoAnswer(f"{report.name} is suspended, so it cannot answer")
    assert found.beat
    return report, found.beat.run_id


def _why_not_alive(report: FoundReport, summary: Summary, *, has_died: bool) -> str:
    if summary.status != "running":
        status = worded_status(summary.status, is_sure=summary.is_status_sure)
        return f"{report.name} has ended ({status}). `report` shows how it ran"
    if has_died:
        return f"{report.name} is dead: its process is gone. `report` shows its last state"
    return f"{report.name} has no heartbeat, so it has ended or this is a copy"


def ask(report: FoundReport, request: Request) -> Iterator[Answer]:
    """Yields each answer, until the last. Raises NoAnswer."""
    path = answer_of(report.path, request.id)
    wait_s = WAIT_S if isinstance(report.fs, LocalFileSystem) else _REMOTE_WAIT_S
    _leave(report, request, Deadline(wait_s))
    try:
        answer = _next_answer(report, path, None, Deadline(wait_s))
        if answer is None:
            raise NoAnswer(_why_silent(report, wait_s))
        yield answer
        deadline = Deadline(asking.LONGEST_TRACE_S)
        while asking.is_under_way(answer):
            answer = _next_answer(report, path, answer, Deadline(_CHECK_LIFE_S)) or answer
            if asking.is_under_way(answer):
                _refuse_to_wait_in_vain(report, deadline)
            yield answer
    finally:
        with suppress(OSError):
            report.fs.rm_file(path)
        with suppress(OSError):
            if request.id.encode() in report.fs.cat_file(request_of(report.path)):  # It was never taken.
                report.fs.rm_file(request_of(report.path))


def _leave(report: FoundReport, request: Request, deadline: Deadline) -> None:
    """Waits its turn behind another asker's request."""
    is_local = isinstance(report.fs, LocalFileSystem)
    data = json.dumps(codec.to_plain(request)).encode()
    while True:
        try:
            if (
                is_local
                and hasattr(os, "geteuid")
                and os.stat(heartbeat_of(report.path)).st_uid != os.geteuid()
            ):
                raise NoAnswer(f"{report.name} is another user's job, and answers only that user")
            way = storing.way_of(report.fs, posixpath.dirname(report.path))
            storing.put(report.fs, request_of(report.path), data, way, claim=True)
            return
        except FileExistsError:
            if not deadline.left_s:
                raise NoAnswer(
                    f"{report.name} has not yet taken an earlier request. Ask again soon"
                ) from None
            time.sleep(_POLL_S)
        except OSError as error:
            raise NoAnswer(
                f"cannot leave a request in the folder of {report.name}: {error.strerror}"
            ) from None


def _next_answer(report: FoundReport, path: str, last: Answer | None, deadline: Deadline) -> Answer | None:
    while deadline.left_s:
        report.fs.invalidate_cache()
        with suppress(OSError, ValueError):  # It has not come, or is being written in place.
            # To list the folder makes NFS forget that the file was missing.
            report.fs.ls(posixpath.dirname(path), detail=False)
            answer = codec.from_plain(Answer, json.loads(report.fs.cat_file(path)))
            if answer != last:
                return answer
        time.sleep(_POLL_S)
    return None


def _why_silent(report: FoundReport, waited_s: float) -> str:
    found = liveness.HeartbeatChecker().by_heartbeat(report)
    if found is None:
        return f"{report.name} ended before it could answer"
    text = f"{report.name} gave no answer in {waited_s:.0f} s, and last wrote {roughly(found.silent_s)} ago. "
    return text + "It may be dead or suspended, in one call that holds the GIL, or of a release before 0.4.0"


def _refuse_to_wait_in_vain(report: FoundReport, deadline: Deadline) -> None:
    found = liveness.HeartbeatChecker().by_heartbeat(report)
    if found is None or found.state == liveness.GONE:
        raise NoAnswer(f"{report.name} ended before its trace was saved")
    if not deadline.left_s:
        raise NoAnswer(f"{report.name} has not made those steps in {roughly(asking.LONGEST_TRACE_S)}")
