"""The state of every run in some folders, from a few fields of each one's files."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_gpustats._outputs import files, liveness, short_names
from lightning_gpustats._outputs.files import FoundReport
from lightning_gpustats._records.endings import NO_LAST_REPORT
from lightning_gpustats._records.report_json import UnreadableReport
from lightning_gpustats._records.status_fields import StatusFields
from lightning_gpustats._topics.endings import killed
from lightning_gpustats._util.units import duration, millis, plain, roughly

UNREADABLE = "unreadable"
_GAP = "   "
_PARTS_OF_WIDTH = 4
"""A name may take one of so many."""
TROUBLE = ("hung", "dead", "failed")
_STATES = {liveness.FROZEN: "hung", liveness.SILENT: "dead", liveness.GONE: "dead"}


@dataclass(frozen=True)
class Status:
    path: str
    state: str
    step: int | None = None
    """The last that has ended, on the loggers' axis."""
    updated: str | None = None
    last_step_s: float | None = None
    verdict: str | None = None
    notes: tuple[str, ...] = ()
    """What else its row shows."""
    figures: tuple[str, ...] = ()
    """These come before the notes, and give way to them where room is short."""
    is_sure: bool = True
    """False where the state rests only on the job's silence, or where its exit code is hidden."""


class StatusTable:
    """The runs under some locations, which it can look at again and again."""

    def __init__(self, locations: Sequence[str]) -> None:
        self._locations = locations
        self._heartbeats = liveness.HeartbeatChecker()
        self.unsearched: list[str] = []
        """What the last look has left out, in words."""

    def look(self) -> list[Status]:
        """Returns each run's status. May wait a few seconds for a heartbeat.

        Raises UnreadableReport where no location has a run.
        """
        rows = self._look_once()
        if self._heartbeats.wait_s:
            time.sleep(self._heartbeats.wait_s)
            rows = self._look_once()
        return rows

    def _look_once(self) -> list[Status]:
        self._heartbeats.begin_look()
        self.unsearched = []
        reports: dict[str, FoundReport] = {}
        problems: dict[str, UnreadableReport] = {}
        for location in self._locations:
            try:
                found = files.find(location, is_deep=True, tell=self.unsearched.append)
                reports |= {report.path: report for report in found}
            except UnreadableReport as error:
                problems[location] = error
        if not reports:
            raise next(iter(problems.values()))
        rows = [self._row(report) for report in sorted(reports.values(), key=files.natural_order)]
        return rows + [Status(location, UNREADABLE, notes=(str(why),)) for location, why in problems.items()]

    def _row(self, report: FoundReport) -> Status:
        found = self._heartbeats.by_heartbeat(report)
        try:
            fields = report.status_fields()
        except UnreadableReport as error:
            return Status(report.name, UNREADABLE, notes=(str(error),))
        if fields.status != "running":
            return _from_report(
                report.name, fields, fields.status, liveness.by_report(report, fields.updated)
            )
        if ending := report.read_ending():
            verdict = fields.verdict.partition(":")[0]
            notes = (verdict, NO_LAST_REPORT)
            return Status(report.name, ending, None, fields.updated or None, None, fields.verdict, notes)
        if not (found and found.beat and found.beat.run_id == fields.run_id):
            found = liveness.by_report(report, fields.updated)
        state = _STATES.get(found.state, "hung" if fields.hang else "running")
        return _from_report(report.name, fields, state, found)


def _from_report(name: str, fields: StatusFields, state: str, found: liveness.Liveness) -> Status:
    beat = found.beat
    step = fields.last_step
    last_step_s = None if step is None or fields.hang else found.silent_s
    if beat:
        step = beat.step
        last_step_s = None if beat.last_step_s is None else beat.last_step_s + found.silent_s
    if beat and found.is_only_touched:
        last_step_s = None
    if not beat and step is not None and fields.hang:
        last_step_s = fields.hang.still_s + found.silent_s
    is_only_silent = found.state in (liveness.SILENT, liveness.FROZEN) and fields.status == "running"
    verdict = "killed" if state == "dead" and not fields.hang else fields.verdict
    return Status(
        path=name,
        state=state,
        step=step,
        updated=(beat.updated if beat else fields.updated) or None,
        last_step_s=None if last_step_s is None else round(last_step_s, 1),
        verdict=verdict,
        notes=tuple(filter(None, _notes(fields, state, found))),
        figures=_figures(fields) if state != "dead" and _are_figures_current(fields, state, found) else (),
        is_sure=fields.is_status_sure and not is_only_silent,
    )


def _are_figures_current(fields: StatusFields, state: str, found: liveness.Liveness) -> bool:
    """Tells whether a run's figures are to be shown.

    Those of a run that has ended are its last. Those of one that stands still would seem to be of now.
    """
    if fields.status != "running":
        return True
    beat = found.beat
    is_moving = state == "running" and found.state == liveness.RUNNING and not (beat and beat.still_s)
    return is_moving and not found.is_only_touched


def _figures(fields: StatusFields) -> tuple[str, ...]:
    figures = [
        "" if fields.stage == "fit" else fields.stage,
        f"{millis(fields.step_ms)} a step" if fields.step_ms else "",
        "" if fields.util_pct is None else f"GPU {fields.util_pct:.0f}%",
    ]
    return tuple(filter(None, figures))


def _notes(fields: StatusFields, state: str, found: liveness.Liveness) -> list[str]:
    beat = found.beat
    verdict = fields.verdict.partition(":")[0]
    if state == "dead":
        ending = "killed" if found.state == liveness.GONE else "killed or suspended"
        if fields.hang:
            ending = f"hang, then {ending}"
        return [killed.about_memory(beat) if beat else "", ending]
    if found.state == liveness.SUSPENDED:
        return ["suspended"]
    if found.state == liveness.FROZEN:
        return ["it no longer writes: a call holds the GIL, or its disk is stuck"]
    if state != "running":
        return [verdict]
    if found.is_only_touched:
        return [f"{liveness.CANNOT_WRITE}, so the step is {roughly(found.age_of_figures_s)} old"]
    if beat and beat.still_s:
        return [f"no progress for {duration(beat.still_s + found.silent_s)}, in {beat.phase}"]
    return [verdict, _time_left(fields, found)]


def _time_left(fields: StatusFields, found: liveness.Liveness) -> str:
    """Words the time left, counted down since the report.

    Empty once that has run out, as when the run has slowed.
    """
    age_s = found.silent_s + (
        liveness.seconds_between(fields.updated, found.beat.updated) if found.beat else 0.0
    )
    left_s = (fields.remaining_s or 0.0) - age_s
    return f"{duration(left_s)} left" if left_s > 0 else ""


def as_lines(rows: Sequence[Status], width: int | None = None) -> list[tuple[str, str, str]]:
    """Returns each row's name, state and the rest, padded to line up. With `width`, they are shortened."""
    names = [plain(row.path) for row in rows]
    if width:
        name_width = width // _PARTS_OF_WIDTH
        names = short_names.shorten(short_names.without_shared_folders(names, name_width), name_width)
    states = [row.state if row.is_sure else f"{row.state}?" for row in rows]
    progress = list(map(_progress, rows))
    widths = [max(map(len, column), default=0) for column in (names, states, progress)]
    room = width and width - widths[0] - widths[1] - 2 * len(_GAP)
    return [
        (name.ljust(widths[0]), state.ljust(widths[1]), _rest(row, moved and moved.ljust(widths[2]), room))
        for name, state, row, moved in zip(names, states, rows, progress, strict=True)
    ]


def _rest(row: Status, progress: str, room: int | None) -> str:
    """Returns the end of a run's line.

    Where room is short, the figures give way, and then the age of a running job's last step.
    """
    parts = [*row.figures, *row.notes]
    least = 1 if row.state == "dead" else len(row.notes)
    while room and len(parts) > least and len(_GAP.join([progress, *parts])) > room:
        del parts[0]
    if room and len(_GAP.join([progress, *parts])) > room:
        progress = progress.partition(", ")[0] if row.state == "running" else progress.rstrip()
    return plain(_GAP.join(filter(None, [progress, *parts]))).rstrip()


def _progress(row: Status) -> str:
    if row.state == UNREADABLE or NO_LAST_REPORT in row.notes:
        return ""
    if row.step is None:
        return "no step yet" if row.state == "running" else "no step"
    ago = "" if row.last_step_s is None else f", {roughly(row.last_step_s)} ago"
    return f"step {row.step:,}{ago}"
