"""The report as a sink: gpustats.json on a timer, grave findings at once, and the text at the end."""

import os
import threading
from collections.abc import Callable

from lightning_gpustats._analysis import findings
from lightning_gpustats._base import console
from lightning_gpustats._base.clock import Backoff, Deadline
from lightning_gpustats._base.signals import ignoring
from lightning_gpustats._probes.probe import Context
from lightning_gpustats._records.job import SHORT_RUN_S
from lightning_gpustats._records.summary import Summary
from lightning_gpustats._run.sink import Sink
from lightning_gpustats._run.summarize import is_short
from lightning_gpustats._views import text
from lightning_gpustats._views.files import ReportFile

MAX_SHORT_FILES = 10


class Saver(Sink):
    """All its writing is on a thread of its own, since a folder may be remote."""

    name = "the report"

    def __init__(self, context: Context) -> None:
        self._context = context
        job = context.job
        folder = job.log_dir or job.root_dir
        # Fixed now, in case the script changes its folder.
        self._folder = folder if "://" in folder else os.path.abspath(folder)
        self._file: ReportFile | None = None
        self._is_ended = False
        self._final: Summary | None = None
        self._final_path: str | None = None
        self._thread = threading.Thread(target=self._serve, name="gpustats-file", daemon=True)

    def open(self, summarize: Callable[[], Summary]) -> None:
        self._summarize = summarize
        self._thread.start()
        if self._context.job.stage == "fit":
            self._warn(summarize())

    def _warn(self, summary: Summary) -> None:
        for finding in filter(findings.is_urgent, summary.findings):
            self._context.notices.warn_once(
                finding.code, f"{finding.code}: {finding.evidence} {finding.advice}"
            )

    def _serve(self) -> None:
        news, guard = (
            self._context.news,
            self._context.notices.guard(f"writing gpustats.json to {self._folder}"),
        )
        first_s, longest_s = self._context.job.refresh_s
        refresh = Backoff(
            first_s if self._context.job.stage == "fit" else max(first_s, SHORT_RUN_S), longest_s
        )
        while True:
            has_news = news.wait(refresh.left_s)
            news.clear()
            if self._is_ended:
                break
            if (refresh.is_due() and self._context.timer.is_running) or has_news:  # The Tuner leaves no file.
                with guard:
                    summary = self._summarize()
                    self._warn(summary)
                    self._write(summary)
        with guard:
            self._final_path = self._write(self._final) if self._final else None

    def _write(self, summary: Summary) -> str:
        if self._file is None:
            self._file = self._choose_file(summary)
        return self._file.write(summary)

    def _choose_file(self, summary: Summary) -> ReportFile:
        job = self._context.job
        if job.log_dir is None:
            new = ReportFile(os.path.join(self._folder, "gpustats", summary.run_id))
        else:
            new = ReportFile(self._folder)
        if not (summary is self._final and is_short(summary)):
            return new
        # Libraries call predict in loops, which must not fill the folder.
        earlier: list[ReportFile] = job.short_reports.setdefault((self._folder, summary.stage), [])
        if len(earlier) < MAX_SHORT_FILES:
            earlier.append(new)
        return earlier[-1]

    def finish(self, summary: Summary | None, deadline: Deadline) -> None:
        if self._is_ended:  # A signal has made the run close again.
            return
        self._final, self._is_ended = summary, True
        self._context.news.set()
        if self._thread.is_alive():
            self._thread.join(max(0.1, deadline.left_s))
        if self._thread.is_alive():
            self._context.notices.warn(f"gpustats.json is still being written to {self._folder}.")
        if summary and not is_short(summary):
            path = self._final_path
            with ignoring(OSError):  # The current folder may have been deleted.
                path = path and path.removeprefix(os.getcwd() + os.sep)
            console.show(text.render(summary, saved_as=path, max_lines=text.END_OF_RUN_LINES))
