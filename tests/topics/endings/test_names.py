"""Each ending is called what it was, whatever the disk does."""

import dataclasses
import errno
import json
import multiprocessing
import os
import re
import resource
import sys
import time
from pathlib import Path
from threading import Thread
from types import ModuleType

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.tuner import Tuner
from tqdm import tqdm

from lightning_gpustats import GPUStatsMonitor, watch
from lightning_gpustats._outputs import files, search, status, storing
from lightning_gpustats._outputs.report_file import ReportFile
from lightning_gpustats._records.findings import Finding
from lightning_gpustats._records.hangs import Hang
from lightning_gpustats._util import console
from tests.cli.jobs import command
from tests.cli.test_status import RUNNING, ago, leave, states
from tests.helpers import Fit, Model, loader, trainer_with, wait_until


def raising(error):
    def call():
        raise error

    return call


def test_a_job_is_seen_before_its_first_step(capsys):
    class SlowSetup(Callback):
        def on_fit_start(self, *args):
            wait_until(lambda: list(Path("logs").rglob("*.heartbeat")))
            rows.append(command(capsys, "status", "logs")[1])

    rows = []
    Fit(Model(), loader(3), SlowSetup())
    assert rows[0].split()[1:5] == ["running", "no", "step", "yet"]


def test_a_search_of_the_tuners_that_takes_long_leaves_no_file():
    model = Model(at={1: lambda: wait_until(lambda: list(Path().rglob("gpustats.json")))})
    model.lr = 0.1
    Tuner(trainer_with(GPUStatsMonitor(), logger=False)).lr_find(model, loader(9), num_training=5)
    assert list(Path().rglob("gpustats*")) == []


def slow_disk():
    write = LocalFileSystem.pipe_file
    LocalFileSystem.pipe_file = lambda *args, **kwargs: (time.sleep(2.2), write(*args, **kwargs))


def full_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))


def fit_until(trouble):
    def begin():
        wait_until(lambda: list(Path().rglob("*.heartbeat")))
        trouble()

    Fit(Model(at={5: begin}), loader(10), logger=False)


@pytest.mark.parametrize("trouble", [slow_disk, full_disk])
def test_a_finished_job_is_never_called_killed(capsys, trouble):
    process = multiprocessing.get_context("fork").Process(target=fit_until, args=(trouble,))
    process.start()
    process.join()
    assert (process.exitcode, states(capsys, ".")) == (0, (0, ["finished"]))
    report = " ".join(command(capsys, "report", ".")[1].split())
    assert report.startswith("gpustats fit finished")
    assert ("could not be written" in report, "10 steps" in report) == (
        trouble is full_disk,
        trouble is slow_disk,
    )


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_job_that_trains_on_a_full_disk_is_not_hung(capsys, is_elsewhere):
    with watch(log_dir="ours"):
        wait_until(Path("ours/gpustats.heartbeat").exists)
        beat = json.loads(Path("ours/gpustats.heartbeat").read_text())
        Path("logs").mkdir()
        Path("logs/gpustats.json").write_bytes(Path("ours/gpustats.json").read_bytes())
    os.utime("logs/gpustats.json", (time.time() - 600,) * 2)
    beat["process"]["machine"] += " elsewhere" * is_elsewhere
    Path("logs/gpustats.heartbeat").write_text(
        json.dumps(beat | {"updated": ago(600)})
    )  # Only touched since.
    code, row, _ = command(capsys, "status", "logs")
    assert (code, row.split()[1], "it cannot write its report" in row) == (0, "running", True)


@pytest.mark.parametrize("can_overwrite", [True, False])
def test_a_mounted_bucket_gets_one_readable_report(monkeypatch, can_overwrite):
    def refuse(code):
        return lambda *args: raising(OSError(code, os.strerror(code)))()

    write = storing._write
    monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    monkeypatch.setattr(os, "replace", refuse(errno.ENOSYS))
    if not can_overwrite:
        monkeypatch.setattr(
            storing, "_write", lambda *args: write(*args) if args[2] == "xb" else refuse(errno.EPERM)()
        )
    file = ReportFile("logs")
    for state in ("running", "running", "finished"):
        file.write(dataclasses.replace(RUNNING, status=state))
    assert (os.listdir("logs"), files.read("logs").status) == (["gpustats.json"], "finished")


@pytest.mark.parametrize("tuner", ["optuna", "ray"])
def test_a_pruned_trial_is_an_early_end(capsys, tuner):
    module = ModuleType("ray.train._internal.session")
    exec("import sys\ndef report(): sys.exit(0)", vars(module))
    pruned = type("TrialPruned", (Exception,), {"__module__": "optuna.exceptions"})
    stop = module.report if tuner == "ray" else raising(pruned())
    run = Fit(Model(at={40: stop}), loader(50), raises=BaseException)
    assert (run.summary.status, run.codes, states(capsys, "logs")) == ("finished", [], (0, ["finished"]))


def test_a_run_that_is_stopped_keeps_its_real_finding_first(clock):
    run = Fit(Model(forward=10, at={70: sys.exit}), loader(100, ms=30), raises=SystemExit)
    assert (run.summary.verdict, run.codes) == ("input_bound", ["input_bound", "unsaved_progress"])


@pytest.mark.parametrize("is_announced", [False, True])
def test_a_plain_loop_has_unsaved_progress_only_once_it_has_announced_a_checkpoint(is_announced):
    with pytest.raises(SystemExit), watch() as monitor:
        for step in monitor.batches(range(100)):
            if step == 10 and is_announced:
                with monitor.phase("checkpoint"):
                    pass
            torch.save(torch.ones(1), "picture.pt")
            if step == 50:
                sys.exit()
    assert (monitor.summary.unsaved and monitor.summary.unsaved.last_saved_step) == (
        9 if is_announced else None
    )
    assert ("unsaved_progress" in [each.code for each in monitor.summary.findings]) == is_announced


def test_a_block_that_is_used_on_another_thread_says_why_it_has_no_steps(said):
    with watch() as monitor:
        thread = Thread(target=list, args=(monitor.batches(range(9)),))
        thread.start()
        thread.join()
    assert not [line for line in said if "saw no batch" in line]
    assert "on another thread" in said[0]
    assert "on another thread" in monitor.summary.verdict


def test_a_job_that_hung_and_was_killed_is_reported_as_the_hang(capsys):
    leave("logs", 6 * 3600)
    hung = dataclasses.replace(
        RUNNING, hang=Hang(61.0, 5), verdict="hang", findings=(Finding("hang", "", ""),)
    )
    Path("logs/gpustats.json").unlink()
    ReportFile("logs").write(hung)
    report = json.loads(command(capsys, "report", "logs", "--json")[1])
    assert (report["verdict"], [each["code"] for each in report["findings"]]) == ("hang", ["hang", "killed"])
    assert json.loads(command(capsys, "status", "logs", "--json")[1])[0]["verdict"] == "hang"


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [("status", "logs"), ("report", "logs"), ("compare", "logs", "logs")])
def test_every_command_says_that_a_silent_job_elsewhere_may_be_suspended(capsys, arguments):
    leave("logs", 6 * 3600)
    Path("logs/gpustats.json").unlink()
    ReportFile("logs").write(dataclasses.replace(Fit(logger=False).summary, status="running", run_id="a"))
    assert "or suspended" in " ".join(command(capsys, *arguments)[1].split())


def test_runs_are_found_at_hydras_depth_and_behind_links_and_the_rest_is_named(capsys):
    finished = dataclasses.replace(RUNNING, status="finished")
    too_deep = "top/" + "a/" * search.DEEPEST
    for folder in ("top/multirun/2026-01-05/03-12-09/0/lightning_logs/version_0", "scratch/run", too_deep):
        ReportFile(folder).write(finished)
    os.symlink(Path("scratch").resolve(), "top/on_scratch")
    os.symlink(Path("top").resolve(), "top/multirun/circle")
    os.symlink("2026-01-05", "top/multirun/latest")
    rows = status.StatusTable(["top"])
    assert [row.path for row in rows.look()] == [
        "top/multirun/2026-01-05/03-12-09/0/lightning_logs/version_0",
        "top/on_scratch/run",
    ]
    assert f"{too_deep.rstrip('/')} (it lies too deep)" in rows.unsearched[0]


def test_old_figures_are_not_shown_as_current(capsys):
    for name, fields in {"moving": {}, "still": {"still_s": 30.0, "phase": "data"}}.items():
        leave(f"logs/{name}", 1, **fields)
        report = json.loads(Path(f"logs/{name}/gpustats.json").read_text())
        report |= {"updated": ago(127), "ranks": [{"rank": 0, "step_ms": 100.0}]}
        Path(f"logs/{name}/gpustats.json").write_text(json.dumps(report))
    moving, still = command(capsys, "status", "logs")[1].splitlines()
    assert re.search(r"100 ms a step   input_bound   (29\d|30\d) s left$", moving)
    assert ("a step" in still, "left" in still) == (False, False)


@pytest.mark.parametrize(
    "names",
    [
        [f"multirun/2026-01-05/03-12-09/{job}/lightning_logs/version_0" for job in range(12)],
        [
            f"sweep/model={model},lr={rate},seed=1/lightning_logs/version_0"
            for model in "ab"
            for rate in (0.1, 0.01)
        ],
        [f"{first}{'x' * 60}" for first in "ab"],
        ["a/b/" * 9, "b/a/" * 9],
    ],
)
def test_short_names_still_tell_the_runs_apart(names):
    short = [name for name, *_ in status.as_lines([status.Status(name, "finished") for name in names], 80)]
    assert (len(set(short)), max(map(len, short)) <= 20) == (len(names), True)


def test_a_row_keeps_its_verdict_at_80_columns():
    row = status.Status(
        "lightning_logs/" * 4,
        "running",
        41_200,
        None,
        2.0,
        None,
        ("input_bound", "38 min left"),
        ("112 ms a step",),
    )
    (line,) = map("   ".join, status.as_lines([row], 79))
    assert (len(line) < 80, line.endswith("input_bound   38 min left")) == (True, True)


def test_our_words_begin_on_a_line_of_their_own_after_a_bar(capsys):
    with tqdm(total=2):
        console.warn("a warning")
        console.show("the report")
        out, err = capsys.readouterr()
    assert (out, err.endswith("it/s]\n")) == ("\nthe report\n", True)
