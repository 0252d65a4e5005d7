"""Tells from its files alone whether a job that has not written its last report is alive."""

import time
from datetime import datetime
from typing import NamedTuple

from lightning_gpustats._outputs.files import FoundReport
from lightning_gpustats._records.endings import Heartbeat

RUNNING = "running"
SUSPENDED = "suspended"
FROZEN = "frozen"
"""Its process is there, and no longer writes. One of its calls holds Python's GIL, or its disk is stuck."""
SILENT = "silent"
"""It no longer writes, and its process cannot be seen from here."""
GONE = "gone"

CANNOT_WRITE = "it cannot write its report"

LEAST_SILENCE_S = 60.0
"""One call that holds the GIL, such as a large pickle, can keep a healthy job from writing for this long."""
_MISSED_BEATS = 6
SILENCE_WITHOUT_HEARTBEAT_S = 300.0
"""For a copied report, or one of an earlier release. Those are refreshed at least every 128 s."""
_LONGEST_REFRESH_S = 35.0
"""Between two reports of a job that is not large."""
_LARGEST_SKEW_S = 3600.0
_LONGEST_WAIT_S = 3.0


class Liveness(NamedTuple):
    state: str
    silent_s: float
    """Since it last wrote."""
    beat: Heartbeat | None = None
    is_only_touched: bool = False
    """Whether the heartbeat's file is much newer than what it holds."""

    @property
    def age_of_figures_s(self) -> float:
        """How old its figures are. On a full disk a job can show life, and yet bring no news."""
        if self.beat is None or not self.is_only_touched:
            return self.silent_s
        return _age_s(self.beat.updated) or self.silent_s


class HeartbeatChecker:
    """Remembers the heartbeats that it has seen. One that changes shows life, whatever the clocks say."""

    def __init__(self) -> None:
        self.wait_s = 0.0
        """After this long, a second look would settle the jobs whose clock may differ from ours."""
        self._first_seen: dict[str, tuple[str, float]] = {}
        """By path: the heartbeat's `updated`, and when we first saw that."""
        self._seen_beating: set[str] = set()

    def begin_look(self) -> None:
        self.wait_s = 0.0

    def by_heartbeat(self, report: FoundReport) -> Liveness | None:
        """Tells by its heartbeat whether a run is alive.

        None where it has none. Ask before reading the report, which a job writes last as it ends.
        """
        beat = report.read_heartbeat()
        if beat is None:
            return None
        from lightning_gpustats._util import processes  # Only now, so that finished runs are read sooner.

        ages_s = [age_s for age_s in (_age_s(beat.updated), report.heartbeat_age_s()) if age_s is not None]
        limit_s = max(LEAST_SILENCE_S, _MISSED_BEATS * beat.every_s)
        process = beat.process
        state = None
        if process.machine == processes.machine():
            state = processes.state_of(process.pid, (process.started_at, process.started_after_boot_s))
        if state is None:
            silent_s = self._silence_elsewhere_s(report.path, beat, ages_s, limit_s)
            is_only_touched = self._is_only_touched(report, beat, ages_s)
            if is_only_touched:
                silent_s = min(silent_s, abs(ages_s[-1]))
            return Liveness(RUNNING if silent_s < limit_s else SILENT, silent_s, beat, is_only_touched)
        silent_s = max(0.0, ages_s[0]) if ages_s else 0.0
        if state == processes.ALIVE and self._is_only_touched(report, beat, ages_s):
            touched_s = abs(ages_s[-1])
            return Liveness(RUNNING if touched_s < limit_s else FROZEN, touched_s, beat, is_only_touched=True)
        if state == processes.ALIVE:
            return Liveness(RUNNING if silent_s < limit_s else FROZEN, silent_s, beat)
        return Liveness(SUSPENDED if state == processes.SUSPENDED else GONE, silent_s, beat)

    @staticmethod
    def _is_only_touched(report: FoundReport, beat: Heartbeat, ages_s: list[float]) -> bool:
        """Tells whether the heartbeat is newer than what it holds.

        The report's age rules out a wrong clock.
        """
        report_age_s = report.age_s()
        if len(ages_s) < 2 or report_age_s is None:
            return False
        by_content_s, by_file_s = ages_s
        is_content_old = by_content_s - by_file_s > _MISSED_BEATS * beat.every_s
        return is_content_old and report_age_s - by_file_s > _LONGEST_REFRESH_S

    def _silence_elsewhere_s(self, path: str, beat: Heartbeat, ages_s: list[float], limit_s: float) -> float:
        """Returns how long a run on another machine has been silent.

        The ages are by the job's clock and by the file server's. Either may differ from ours.
        """
        updated, since = self._first_seen.setdefault(path, (beat.updated, time.monotonic()))
        if updated != beat.updated:
            self._seen_beating.add(path)
            since = time.monotonic()
            self._first_seen[path] = (beat.updated, since)
        watched_s = time.monotonic() - since
        if path in self._seen_beating:
            return watched_s
        if recent := [abs(age_s) for age_s in ages_s if -beat.every_s < age_s < limit_s]:
            return min(recent)
        age_s = min((age_s for age_s in ages_s if age_s > 0), default=None)
        may_be_skew = age_s is None or age_s < _LARGEST_SKEW_S
        next_beat_in_s = beat.every_s + 1 - watched_s
        if may_be_skew and 0 < next_beat_in_s <= _LONGEST_WAIT_S:
            self.wait_s = max(self.wait_s, next_beat_in_s)
        if age_s is not None:
            return age_s
        # Both clocks are ahead of ours, so only a missed beat tells.
        return limit_s if next_beat_in_s <= 0 else watched_s


def by_report(report: FoundReport, updated: str) -> Liveness:
    age_s = _age_s(updated)
    if age_s is None:
        age_s = report.age_s() or 0.0
    return Liveness(RUNNING if age_s < SILENCE_WITHOUT_HEARTBEAT_S else SILENT, max(0.0, age_s))


def seconds_between(earlier: str, later: str) -> float:
    """Returns the seconds between two times, both by the job's own clock."""
    return max(0.0, (_age_s(earlier) or 0.0) - (_age_s(later) or 0.0)) if _age_s(earlier) else 0.0


def _age_s(moment: str) -> float | None:
    try:
        return time.time() - datetime.fromisoformat(moment).timestamp()
    except (ValueError, OverflowError, OSError):
        return None
