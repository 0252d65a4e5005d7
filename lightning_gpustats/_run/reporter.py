"""Puts the ranks' figures together on rank zero, judges them and saves them, off the training thread."""

import os
import threading
from dataclasses import replace

from lightning_gpustats._analysis import rules
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._base.units import count, plain
from lightning_gpustats._lightning.loggers import CSV_LOGGERS, TENSORBOARD_LOGGERS
from lightning_gpustats._lightning.trainer import Trainer
from lightning_gpustats._ranks.exchange import Exchange
from lightning_gpustats._records.summary import Gpu, Summary
from lightning_gpustats._views.files import ReportFile


def complete(own: Summary, exchange: Exchange) -> Summary:
    """Rank zero's summary with the other ranks' parts, and the verdict."""
    shares = exchange.shares
    ranks = (*own.ranks, *(shares[rank].rank for rank in sorted(shares)))
    labels = exchange.roster.labels
    gpus: dict[str, Gpu] = {}
    for gpu in (*own.gpus, *(gpu for rank in sorted(shares) for gpu in shares[rank].gpus)):
        gpus.setdefault(gpu.uuid, replace(gpu, label=labels.get(gpu.uuid, gpu.uuid)))
    missing = exchange.missing_ranks()
    gaps = [gap for rank in ranks for gap in rank.not_measured]
    if missing:
        listed = " ".join(map(str, missing[:5])) + (" ..." if len(missing) > 5 else "")
        gaps.insert(0, f"{count(len(missing), 'rank')} in full ({listed})")
    if gpus and own.clock == "device" and not any(gpu.util_readings for gpu in gpus.values()):
        gaps.append("utilization in steady steps")
    if len(ranks) > 1 and own.stage == "fit":
        gaps.append("a rank slow in backward (all-reduce hides it)")
    whole = replace(
        own,
        ranks=ranks,
        gpus=tuple(gpus.values()),
        missing_ranks=missing,
        not_measured=tuple(dict.fromkeys(gaps)),
    )
    return rules.judge(whole)


def folder_of(trainer: Trainer, run_id: str) -> str:
    """Not trainer.log_dir, which is a broadcast."""
    for logger in trainer.loggers:
        if isinstance(logger, TENSORBOARD_LOGGERS + CSV_LOGGERS):
            return str(logger.log_dir)
    return os.path.join(trainer.default_root_dir, "gpustats", run_id)


class Reporter:
    def __init__(self, folder: str, exchange: Exchange, notices: Notices) -> None:
        # Fixed now, in case the script changes its folder.
        self._folder = folder if "://" in folder else os.path.abspath(folder)
        self._file = ReportFile(self._folder)
        self._exchange = exchange
        self._notices = notices
        self._thread: threading.Thread | None = None
        self._saved: tuple[Summary, str] | None = None

    def warn(self, summary: Summary) -> None:
        for finding in rules.urgent(summary):
            self._notices.warn_once(
                finding.code, plain(f"{finding.code}: {finding.evidence} {finding.advice}")
            )

    def refresh(self, own: Summary) -> None:
        """Does not block. Skipped while the last write is still going."""
        if not (self._thread and self._thread.is_alive()):
            self._start(own, after=None)

    def save(self, summary: Summary, wait_s: float) -> str | None:
        """The file's path, if the write ended well within `wait_s`."""
        thread = self._start(summary, after=self._thread)
        thread.join(wait_s)
        if thread.is_alive():
            self._notices.warn_once("slow folder", f"gpustats.json is still being written to {self._folder}.")
        return self._saved[1] if self._saved and self._saved[0] is summary else None

    def _start(self, summary: Summary, after: threading.Thread | None) -> threading.Thread:
        self._thread = threading.Thread(
            target=self._write, args=(summary, after), name="gpustats-file", daemon=True
        )
        self._thread.start()
        return self._thread

    def _write(self, summary: Summary, after: threading.Thread | None) -> None:
        with self._notices.guard(f"writing gpustats.json to {self._folder}"):
            if after:
                after.join()
            if summary.status == "running":
                summary = complete(summary, self._exchange)
                self.warn(summary)
            self._saved = summary, self._file.write(summary)
