"""Saved runs as they stand now. A job that died has left a report that still says "running"."""

import time
from dataclasses import replace
from typing import NamedTuple

from lightning_gpustats._outputs import files, liveness
from lightning_gpustats._outputs.files import FoundReport
from lightning_gpustats._outputs.summary import Summary
from lightning_gpustats._records import report
from lightning_gpustats._records.endings import NO_LAST_REPORT
from lightning_gpustats._records.findings import UNDECIDED
from lightning_gpustats._records.hangs import Standing
from lightning_gpustats._topics.endings.killed import as_killed
from lightning_gpustats._util.units import count, duration


class SavedRun(NamedTuple):
    name: str
    """Its folder, or its file where a folder holds several."""
    summary: Summary


def latest(location: str) -> tuple[SavedRun, int]:
    """Returns the latest fit there, and how many other runs there are. Raises UnreadableReport."""
    reports = files.find(location)
    chosen, _ = files.latest_fit(reports)
    return read(chosen, liveness.HeartbeatChecker()), len(reports) - 1


def read(saved: FoundReport, observer: liveness.HeartbeatChecker) -> SavedRun:
    """Reads a saved run, or raises UnreadableReport.

    It may wait a few seconds for the next heartbeat of another host's job.
    """
    observer.begin_look()
    found = observer.by_heartbeat(saved)
    if observer.wait_s:
        time.sleep(observer.wait_s)
        found = observer.by_heartbeat(saved)
    summary = saved.read()
    if summary.status != "running":
        return SavedRun(saved.name, summary)
    if status := saved.read_ending():
        return SavedRun(saved.name, Summary.of(_as_ended(summary, status)))
    if not (found and found.beat and found.beat.run_id == summary.run_id):
        found = liveness.by_report(saved, summary.updated)
    return SavedRun(saved.name, Summary.of(_as_it_stands(summary, found)))


def _as_ended(run: Summary, status: str) -> report.Summary:
    unmeasured = (*run.not_measured, f"all after its first {count(run.steps, 'step')}: {NO_LAST_REPORT}")
    return replace(
        run, status=status, not_measured=unmeasured, remaining_s=None, standstill=None, unsaved=None
    )


def _as_it_stands(run: Summary, found: liveness.Liveness) -> report.Summary:
    state, silent_s, beat, _ = found
    if state in (liveness.GONE, liveness.SILENT):
        return as_killed(run, beat, silent_s, is_sure=state == liveness.GONE)
    if beat is None:
        return run
    if found.is_only_touched and state == liveness.RUNNING:
        unmeasured = f"the last {duration(found.age_of_figures_s)}: {liveness.CANNOT_WRITE}"
        return replace(run, not_measured=(*run.not_measured, unmeasured), remaining_s=None)
    if state == liveness.RUNNING and beat.still_s is None:
        return run
    still_s = (beat.still_s or 0.0) + silent_s
    standing = run.standstill or Standing(still_s, beat.phase)
    standing = replace(standing, still_s=still_s, is_suspended=state == liveness.SUSPENDED)
    run = replace(run, standstill=standing, remaining_s=None)
    if run.findings:
        return run
    return replace(run, verdict=f"{UNDECIDED}: {standing.reason}", seen="", seen_where=standing.places)
