"""`status` and `report` on jobs that are alive, suspended, stuck or dead."""

import dataclasses
import json
import os
import pty
import signal
import subprocess
import sys
import time
from datetime import datetime, timezone
from pathlib import Path

import fsspec
import psutil
import pytest
from blessed import Terminal

from lightning_gpustats._cli import follow
from lightning_gpustats._outputs import liveness, status
from lightning_gpustats._outputs.report_file import ReportFile
from lightning_gpustats._records.endings import Heartbeat, Process
from lightning_gpustats._records.lineage import Unsaved
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics.hangs import collect
from lightning_gpustats._util import processes
from tests.cli import jobs
from tests.cli.jobs import command, heartbeat, job
from tests.helpers import ROOT, Fit, wait_until
from tests.planted import line_of

RUNNING = Summary(1, "fit", "running", 500, 60.0, {}, run_id="a", verdict="input_bound", remaining_s=427.0)


def states(capsys, *paths):
    code, out, _ = command(capsys, "status", "--json", *paths)
    return code, [row["state"] for row in json.loads(out)]


def test_a_job_is_running_then_suspended_then_dead(capsys):
    with job("logs/a") as process:
        code, out, _ = command(capsys, "status", "logs", "--json")
        (row,) = json.loads(out)
        assert list(row) == ["path", "state", "step", "updated", "last_step_s", "verdict"]
        assert (code, row["path"], row["state"], row["step"] >= 29) == (0, "logs/a", "running", True)

        os.kill(process.pid, signal.SIGSTOP)
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        code, out, _ = command(capsys, "status", "logs")
        assert (code, out.split()[1], out.split()[-1]) == (0, "running", "suspended")
        assert "fit running" in (report := command(capsys, "report", "logs")[1])
        assert ("suspended" in report, " left" in report) == (True, False)

        os.kill(process.pid, signal.SIGKILL)  # It stays a zombie until it is joined.
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
        assert states(capsys, "logs") == (1, ["dead"])

    report = " ".join(command(capsys, "report", "logs", "--html", "run.html")[1].split())
    assert report.startswith("gpustats fit dead")
    assert "Verdict killed" in report
    assert f"after {heartbeat('logs/a')['steps']} steps, in " in report
    assert "since its last checkpoint, at step 10" in report
    assert "Memory was " in report
    assert " left" not in report
    assert "killed" in Path("run.html").read_text()
    assert "A was killed" in command(capsys, "compare", "logs", "logs")[1]


def test_a_job_that_stands_still_says_where_before_it_counts_as_hung(capsys, monkeypatch):
    monkeypatch.setattr(collect, "NOTABLE_S", 1.0)
    with job("logs", stuck_at=60):
        wait_until(lambda: heartbeat("logs")["still_s"])
        report = command(capsys, "report", "logs")[1]
        code, row, _ = command(capsys, "status", "logs")
    assert "no progress for" in report.splitlines()[0]
    assert ("it stands still in other" in report, " left" in report) == (True, False)
    assert f"jobs.py:{line_of(jobs.train, 'stuck')} in train" in report
    assert (code, "no progress for" in row, " left" in row) == (0, True, False)


def test_a_hung_job(capsys):
    with job("logs", stuck_at=40, hang_after_s=1):
        wait_until(lambda: states(capsys, "logs") == (1, ["hung"]))


def test_a_run_that_ends_takes_its_heartbeat_with_it(capsys):
    Fit()
    assert (states(capsys, "logs"), list(Path("logs").rglob("*.heartbeat"))) == ((0, ["finished"]), [])


def ago(seconds):
    return datetime.fromtimestamp(time.time() - seconds, timezone.utc).isoformat()


def leave(folder, age_s, *, file_age_s=None, process=Process("node7", "another machine", 1), **fields):  # noqa: B008
    """The files of a job that last wrote so long ago, by its own clock."""
    file = ReportFile(folder)
    file.write(RUNNING)
    file.write_heartbeat(
        Heartbeat("a", ago(age_s), fields.pop("every_s", 0.2), process, 520, 519, 0.1, **fields)
    )
    if "://" not in folder:
        written_at = time.time() - (age_s if file_age_s is None else file_age_s)
        os.utime(f"{folder}/gpustats.heartbeat", (written_at, written_at))


@pytest.mark.parametrize(
    ("age_s", "file_age_s", "state"),
    [(1, 1, "running"), (6 * 3600, 6 * 3600, "dead"), (7200, 1, "running"), (-7200, 7200, "dead")],
    ids=["recent", "silent", "its clock is behind", "its clock is ahead"],
)
def test_a_job_on_another_host(capsys, age_s, file_age_s, state):
    leave("logs", age_s, file_age_s=file_age_s)
    assert states(capsys, "logs")[1] == [state]


@pytest.mark.parametrize("skew_s", [600, -600])
@pytest.mark.parametrize("beats", [True, False])
def test_where_our_own_clock_may_be_wrong_the_next_beat_decides(capsys, monkeypatch, skew_s, beats):
    leave("logs", skew_s)
    sleep = time.sleep

    def beat_meanwhile(seconds):
        if beats:
            Path("logs/gpustats.json").unlink()
            leave("logs", skew_s)
        sleep(0 if beats else seconds)

    monkeypatch.setattr(time, "sleep", beat_meanwhile)
    assert states(capsys, "logs")[1] == ["running" if beats else "dead"]


@pytest.mark.parametrize(
    ("offset_s", "age_s", "state"), [(0, 1, "running"), (900, 1, "dead"), (0, 99, "hung")]
)
def test_a_process_id_on_this_host_counts_only_with_its_start_time(capsys, offset_s, age_s, state):
    started = [time_s - offset_s for time_s in processes.start_times(psutil.Process())]
    leave("logs", age_s, process=Process("here", processes.machine(), os.getpid(), *started))
    assert states(capsys, "logs")[1] == [state]


def test_a_job_that_died_near_its_memory_limit(capsys):
    unsaved = Unsaved(120, 1800.0, False, 399)
    memory = {"host_mib": 61 * 1024, "host_limit_mib": 64 * 1024, "is_memory_climbing": True}
    leave("logs/b", 6 * 3600, phase="data", unsaved=unsaved, **memory)
    row = command(capsys, "status", "logs")[1].split("   ")
    assert row[:4] == [
        "logs/b",
        "dead?",
        "step 519, 6 h ago",
        "host memory 61.0 GiB of 64.0 GiB, and climbing",
    ]
    (finding,) = json.loads(command(capsys, "report", "logs", "--json")[1])["findings"]
    assert (finding["code"], finding["step"], finding["phase"], finding["lost_s"]) == (
        "killed",
        519,
        "data",
        1800,
    )
    assert "Memory was near its limit" in finding["evidence"]
    assert "OOM kill" in finding["advice"]


@pytest.mark.parametrize(
    ("age_s", "state"), [(10, "running"), (liveness.SILENCE_WITHOUT_HEARTBEAT_S + 1, "dead")]
)
def test_a_report_of_an_earlier_release_goes_by_its_files_age(capsys, age_s, state):
    path = ReportFile("logs").write(RUNNING)
    os.utime(path, (time.time() - age_s,) * 2)
    assert states(capsys, "logs")[1] == [state]


def test_any_file_system(capsys):
    leave("memory://runs/a", 1, every_s=30)
    try:
        assert command(capsys, "status", "memory://runs")[1].split()[:2] == ["memory://runs/a", "running"]
    finally:
        fsspec.filesystem("memory").rm("/runs", recursive=True)


@pytest.mark.parametrize("content", [b"", b"{", b"[1]", b'{"format": 1}', b"[" * 100_000, b"\xff\xfe\x00"])
def test_one_unreadable_file_is_one_rows_problem(capsys, content):
    for name in ("run_2", "run_9", "run_10"):
        ReportFile(f"logs/{name}").write(dataclasses.replace(RUNNING, status="finished"))
    Path("logs/run_9/gpustats.json").write_bytes(content)
    Path("logs/run_2/gpustats.heartbeat").write_bytes(content)
    assert states(capsys, "logs", "absent") == (0, ["finished", "unreadable", "finished", "unreadable"])
    assert command(capsys, "status", "logs/run_9")[0] == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_copy_from_windows_has_the_same_row(capsys, encoding):
    path = Path(ReportFile("logs").write(dataclasses.replace(RUNNING, status="failed")))
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert states(capsys, "logs") == (1, ["failed"])


def test_the_live_table_puts_trouble_first_and_fits_the_screen():
    rows = [status.Status(f"logs/run_{number}\x1b[2J" + "x" * 90, "finished", 5) for number in range(40)]
    rows[30] = status.Status("logs/stuck", "hung", 7)
    terminal = Terminal(force_styling=None)
    lines = follow.screen(terminal, rows, 0, 10, "12:00:00").splitlines()
    assert lines[0].startswith("1 hung, 39 finished")
    assert lines[2].split()[:2] == [".../stuck", "hung"]
    assert (len(lines), lines[-1].split(";")[0]) == (13, "rows 1-10 of 40")
    assert all(len(line) < terminal.width and "\x1b" not in line for line in lines)


@pytest.mark.slow
def test_follow_in_a_terminal_shows_a_change_and_ends_on_q():
    ReportFile("logs/a").write(dataclasses.replace(RUNNING, status="finished"))
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "lightning_gpustats", "status", "logs", "--follow"]
    environment = {**os.environ, "TERM": "xterm", "PYTHONPATH": str(ROOT), "COLUMNS": "100", "LINES": "20"}
    with subprocess.Popen(arguments, stdin=theirs, stdout=theirs, env=environment) as process:
        shown = b""
        while b"1 finished" not in shown:
            shown += os.read(ours, 4096)
        ReportFile("logs/b").write(dataclasses.replace(RUNNING, status="failed"))
        while b"1 failed" not in shown:
            shown += os.read(ours, 4096)
        os.write(ours, b"q")
        assert process.wait(60) == 1
    os.close(ours)
    os.close(theirs)
