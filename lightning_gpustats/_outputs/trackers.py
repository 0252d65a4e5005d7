"""What W&B and MLflow get beyond series: the verdict, and the report as files of their run."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning_gpustats._core.context import Context
from lightning_gpustats._core.output import Judged, Output, is_short
from lightning_gpustats._outputs import page
from lightning_gpustats._private_api import loggers
from lightning_gpustats._records.host import SettingsOfRun
from lightning_gpustats._records.report import Summary
from lightning_gpustats._records.report_json import to_json
from lightning_gpustats._util.background import UNTIL_WOKEN, BackgroundLoop
from lightning_gpustats._util.clock import Deadline


class TrackerOutput(Output):
    """The output for one tracker.

    It sends from a thread of its own, since a tracker's server may never answer.
    """

    tracker = ""

    def __init__(self, logger: Any, context: Context) -> None:
        self.name = f"sending the report to {type(logger).__name__}"
        self._logger = logger
        self._notices = context.notices
        self._final: Summary | None = None
        guard = context.notices.guard(self.name)
        self._loop = BackgroundLoop("tracker", lambda: UNTIL_WOKEN, at_end=self._send_final, guard=guard)

    def run_id(self) -> str | None:
        """Returns the id of the tracker's run.

        None while the logger has no run. Asking must not start one.
        """
        raise NotImplementedError

    def send_verdict(self, key: str, verdict: str) -> None:
        raise NotImplementedError

    def send_file(self, name: str, text: str) -> None:
        raise NotImplementedError

    def start(self, judge_so_far: Callable[[], Judged]) -> None:
        self._loop.start()  # Now, since a run may end at exit, when Python starts no more threads.

    def evidence(self) -> Iterator[SettingsOfRun]:
        if run_id := self.run_id():
            yield SettingsOfRun(tracker_runs={self.tracker: str(run_id)})

    def _send_final(self) -> None:
        summary = self._final
        if summary is None or is_short(summary) or not self.run_id():
            return
        if summary.stage == "fit":
            key = "gpustats/verdict"
            stem = "gpustats"
        else:
            key = f"{summary.stage}/gpustats/verdict"
            stem = f"gpustats-{summary.stage}"
        self.send_verdict(key, summary.verdict)
        self.send_file(f"{stem}.json", to_json(summary))
        self.send_file(f"{stem}.html", page.render(summary))

    def finish(self, summary: Summary | None, deadline: Deadline) -> None:
        self._final = summary
        self._loop.ask_to_stop()
        if not self._loop.join(max(0.05, deadline.left_s)) and summary:
            self._notices.warn(f"{self.name} is not done, and goes on while this process lives.")


class WandbOutput(TrackerOutput):
    tracker = "wandb"

    def run_id(self) -> str | None:
        return loggers.wandb_run_id(self._logger)

    def _is_open(self) -> bool:
        run = self._logger.experiment
        return not (run.disabled or loggers.has_wandb_run_finished(run))

    def send_verdict(self, key: str, verdict: str) -> None:
        if self._is_open():
            self._logger.experiment.summary[key] = verdict

    def send_file(self, name: str, text: str) -> None:
        if self._is_open():
            run = self._logger.experiment
            Path(run.dir, name).write_text(text, encoding="utf-8")
            run.save(str(Path(run.dir, name)), base_path=run.dir, policy="now")


class MlflowOutput(TrackerOutput):
    tracker = "mlflow"

    def run_id(self) -> str | None:
        return loggers.mlflow_run_id(self._logger)

    def send_verdict(self, key: str, verdict: str) -> None:
        self._logger.experiment.set_tag(self.run_id(), key, verdict)

    def send_file(self, name: str, text: str) -> None:
        self._logger.experiment.log_text(self.run_id(), text, name)
