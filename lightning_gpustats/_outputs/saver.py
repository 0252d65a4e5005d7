"""The report as an output: its files on timers, urgent findings at once, and the text at the end."""

import os
from collections.abc import Callable
from functools import partial

from lightning_gpustats._core.context import Context
from lightning_gpustats._core.output import SHORT_RUN_S, Judged, Output, is_short
from lightning_gpustats._outputs import heartbeat, listener, text
from lightning_gpustats._outputs.locations import is_remote
from lightning_gpustats._outputs.report_file import ReportFile
from lightning_gpustats._private_api import cpython
from lightning_gpustats._records.report import Summary
from lightning_gpustats._util import console
from lightning_gpustats._util.background import BackgroundLoop
from lightning_gpustats._util.backoff import Backoff
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.signals import ignoring
from lightning_gpustats._util.urls import without_secrets

MOST_SHORT_FILES = 10
_LAST_REPORT_S = 30.0
"""How long the process's exit waits for a last report that is under way."""
_MARKING_S = 0.1
_GROWTH_BETWEEN_REPORTS = 3.0
"""A report costs over 10 ms of the GIL. In between, the heartbeat has the latest step."""

ShortReports = dict[tuple[str, str], int]
"""How many short runs one monitor has had, by folder and stage."""


class Saver(Output):
    """The output that saves the report.

    All its writing is on a thread of its own, since a folder may be remote.
    """

    name = "the report"

    def __init__(self, context: Context, short_reports: ShortReports) -> None:
        job = context.job
        folder = job.log_dir or job.root_dir
        self._context = context
        self._short_reports = short_reports
        # Absolute, since the script may change its working folder.
        self._folder = folder if "://" in folder else os.path.abspath(folder)
        self._file: ReportFile | None = None
        self._run_id = ""
        self._has_news = False
        self._heartbeats: heartbeat.HeartbeatMaker | None = None
        self._next_beat = Deadline(0.0)
        self._final: Summary | None = None
        self._final_path: str | None = None
        self._was_late = False
        first_s, longest_s = job.refresh_s
        if job.stage != "fit":
            first_s = max(first_s, SHORT_RUN_S)
        self._refresh = Backoff(first_s, longest_s, growth=_GROWTH_BETWEEN_REPORTS)
        self._guard = context.notices.guard(f"writing gpustats.json to {self._folder}")
        self._listening_guard = context.notices.guard("listening for questions")
        listen_every_s = listener.ON_REMOTE_STORE_S if is_remote(self._folder) else listener.ON_DISK_S
        self._listener = listener.QuestionListener(context, listen_every_s)
        self._loop = BackgroundLoop("file", self._take_turn, at_end=self._write_final, guard=self._guard)

    def start(self, judge_so_far: Callable[[], Judged]) -> None:
        self._judge_so_far = judge_so_far
        shared = self._context.shared
        shared.save_report_now = self._save_now
        shared.save_last_report = lambda summary: self.finish(summary, Deadline(_LAST_REPORT_S))
        shared.save_trace = self._save_trace
        self._loop.start()
        if self._context.job.stage == "fit":
            self._warn(judge_so_far())

    def _save_now(self) -> None:
        self._has_news = True
        self._loop.wake()

    def _take_turn(self) -> float:
        if self._refresh.is_due() or self._has_news:
            self._has_news = False
            with self._guard:
                judged = self._judge_so_far()
                self._warn(judged)
                self._write(judged.summary)
            self._next_beat = Deadline(0.0)
        if self._file is None:
            return self._refresh.left_s
        if not self._next_beat.left_s:
            self._beat(self._file)
        listen_in_s = listener.ON_REMOTE_STORE_S
        with self._listening_guard, ignoring(OSError):
            listen_in_s = self._listener.take_turn(self._file)
        return min(self._refresh.left_s, self._next_beat.left_s, listen_in_s)

    def _beat(self, file: ReportFile) -> None:
        every_s = heartbeat.ON_REMOTE_STORE_S if is_remote(self._folder) else heartbeat.ON_DISK_S
        self._next_beat = Deadline(every_s)
        # A full disk is told of once, for the report. On Windows, a reader may hold the file for a moment.
        with self._guard, ignoring(OSError):
            try:
                self._heartbeats = self._heartbeats or heartbeat.HeartbeatMaker(self._context, every_s)
                file.write_heartbeat(self._heartbeats.take(self._run_id))
            except OSError:
                file.touch_heartbeat()

    def _save_trace(self, packed: bytes) -> str:
        summary = self._judge_so_far().summary
        return self._new_file(summary).write_beside(f"gpustats-{summary.run_id}.trace.json.gz", packed)

    def _warn(self, judged: Judged) -> None:
        for finding in judged.urgent:
            self._context.notices.warn_once(
                finding.code, f"{finding.code}: {finding.evidence} {finding.advice}"
            )

    def _write_final(self) -> None:
        final = self._final
        if final is None:
            if self._file:  # As after a search of the Tuner's, which is no run.
                self._file.remove()
            return
        if self._file is None and is_short(final) and not self._has_room_for_short_run(final.stage):
            return
        try:
            self._final_path = self._write(final)
        except Exception:
            self._mark_ending()
            raise
        if self._file:
            self._file.clear_up(final.status if self._was_late else None)

    def _mark_ending(self) -> None:
        """Marks the run as ended.

        Its last report may never come, and a reader must not take the run for killed.
        """
        with ignoring(Exception):  # The failure of the report itself is told of.
            if self._file and self._final and not self._final_path:
                self._file.mark_ending(self._final.status)

    def _write(self, summary: Summary) -> str | None:
        if self._file is None:
            self._file = self._new_file(summary)
        self._run_id = summary.run_id
        return self._file.write(summary)

    def _new_file(self, summary: Summary) -> ReportFile:
        if self._context.job.log_dir is None:
            return ReportFile(os.path.join(self._folder, "gpustats", summary.run_id))
        return ReportFile(self._folder)

    def _has_room_for_short_run(self, stage: str) -> bool:
        """Counts a short run, and tells whether it may be saved.

        Libraries call predict in loops, which must not fill the folder.
        """
        earlier = self._short_reports.get((self._folder, stage), 0)
        self._short_reports[self._folder, stage] = earlier + 1
        if earlier == MOST_SHORT_FILES:
            self._context.notices.warn(
                f"{MOST_SHORT_FILES} short runs of {stage} are saved in {self._folder}. A further one is "
                f"saved only if it has a finding or takes {SHORT_RUN_S:.0f} s. monitor.summary has each."
            )
        return earlier < MOST_SHORT_FILES

    def finish(self, summary: Summary | None, deadline: Deadline) -> None:
        if self._loop.is_stopping:  # A signal has made the run close again.
            return
        self._final = summary
        self._loop.ask_to_stop()
        if not self._loop.join(max(0.1, deadline.left_s - _MARKING_S)):
            self._finish_later(deadline)
            self._context.notices.warn(f"gpustats.json is still being written to {self._folder}.")
        if summary and not is_short(summary):
            console.show(text.render(summary, saved_as=self._shown_path(), max_lines=text.END_OF_RUN_LINES))

    def _finish_later(self, deadline: Deadline) -> None:
        self._was_late = True
        cpython.call_at_exit(partial(self._loop.join, _LAST_REPORT_S))
        marking = BackgroundLoop("ending", self._mark_ending)
        with ignoring(RuntimeError):  # No thread starts while Python exits.
            marking.start()
        marking.join(min(_MARKING_S, deadline.left_s))

    def _shown_path(self) -> str | None:
        path = self._final_path and without_secrets(self._final_path)
        with ignoring(OSError):  # The current folder may have been deleted.
            return path and path.removeprefix(os.getcwd() + os.sep)
        return path
