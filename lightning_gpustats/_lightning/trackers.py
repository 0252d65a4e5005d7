"""What W&B and MLflow get beyond series: the verdict, and the report as files of their run."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from lightning_gpustats._base.clock import Deadline
from lightning_gpustats._probes.probe import Context
from lightning_gpustats._records.summary import Summary
from lightning_gpustats._run.sink import Sink
from lightning_gpustats._run.summarize import is_short
from lightning_gpustats._views import files, html


class TrackerSink(Sink):
    """It sends from a thread of its own, since a tracker's server may never answer."""

    tracker = ""

    def __init__(self, logger: Any, context: Context) -> None:
        self.name = f"sending the report to {type(logger).__name__}"
        self._logger, self._notices = logger, context.notices
        self._final: SimpleQueue[Summary | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="gpustats-tracker", daemon=True)

    def run_id(self) -> str | None:
        """None while the logger has no run. Asking must not start one."""
        raise NotImplementedError

    def send_verdict(self, key: str, verdict: str) -> None:
        raise NotImplementedError

    def send_file(self, name: str, text: str) -> None:
        raise NotImplementedError

    def open(self, summarize: Callable[[], Summary]) -> None:
        self._thread.start()  # Now, since a run may end at exit, when Python starts no more threads.

    def report(self) -> Mapping[str, object]:
        return {"tracker_runs": {self.tracker: str(run_id)}} if (run_id := self.run_id()) else {}

    def _serve(self) -> None:
        summary = self._final.get()
        with self._notices.guard(self.name):
            if summary and not is_short(summary) and self.run_id():
                stage = [] if summary.stage == "fit" else [summary.stage]
                self.send_verdict("/".join([*stage, "gpustats", "verdict"]), summary.verdict)
                for suffix, render in (("json", files.to_json), ("html", html.render)):
                    self.send_file(f"{'-'.join(['gpustats', *stage])}.{suffix}", render(summary))

    def finish(self, summary: Summary | None, deadline: Deadline) -> None:
        self._final.put(summary)
        if self._thread.is_alive():
            self._thread.join(max(0.05, deadline.left_s))
        if summary and self._thread.is_alive():
            self._notices.warn(f"{self.name} is not done, and goes on while this process lives.")


class WandbSink(TrackerSink):
    tracker = "wandb"

    def run_id(self) -> str | None:
        return getattr(self._logger._experiment, "id", None)

    def _is_open(self) -> bool:
        """A hook of the user's may have called wandb.finish."""
        run = self._logger.experiment
        return not (run.disabled or getattr(run, "_is_finished", False))

    def send_verdict(self, key: str, verdict: str) -> None:
        if self._is_open():
            self._logger.experiment.summary[key] = verdict

    def send_file(self, name: str, text: str) -> None:
        if self._is_open():
            run = self._logger.experiment
            Path(run.dir, name).write_text(text, encoding="utf-8")
            run.save(str(Path(run.dir, name)), base_path=run.dir, policy="now")


class MlflowSink(TrackerSink):
    tracker = "mlflow"

    def run_id(self) -> str | None:
        return getattr(self._logger, "_run_id", None)

    def send_verdict(self, key: str, verdict: str) -> None:
        self._logger.experiment.set_tag(self.run_id(), key, verdict)

    def send_file(self, name: str, text: str) -> None:
        self._logger.experiment.log_text(self.run_id(), text, name)
