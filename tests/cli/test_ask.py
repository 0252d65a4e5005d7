"""`ask`, on real jobs in processes of their own."""

import dataclasses
import json
import multiprocessing
import os
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._outputs import asker, files, request_file, storing, text
from lightning_gpustats._outputs.report_file import ReportFile
from lightning_gpustats._records.asking import Request
from lightning_gpustats._topics.hangs import collect
from tests.cli import jobs
from tests.cli.jobs import command, heartbeat, job
from tests.cli.test_status import RUNNING
from tests.helpers import Fit, Model, loader, trainer_with, wait_until
from tests.planted import line_of


@pytest.fixture(autouse=True)
def patient_asker(monkeypatch):
    """Other tests load the machine."""
    monkeypatch.setattr(asker, "WAIT_S", 30.0)


def test_a_job_that_stands_still_answers_and_then_one_that_is_dead_does_not(capsys, monkeypatch):
    monkeypatch.setattr(collect, "NOTABLE_S", 1.0)
    with job("logs", stuck_at=10, after_steps=0):
        wait_until(lambda: heartbeat("logs").get("still_s"))
        code, out, _ = command(capsys, "ask", "logs", "--json")
        answer = json.loads(out)
        (rank,) = answer["ranks"]
        assert (code, list(answer), answer["trace"]) == (0, ["ranks", "gpus", "trace"], None)
        assert (list(rank), rank["step"], rank["phase"]) == (
            ["rank", "step", "phase", "threads"],
            10,
            "other",
        )
        assert rank["threads"][0]["name"] == "training thread"
        assert rank["threads"][0]["stack"][0]["line"] == line_of(jobs.train, "stuck")

        code, out, err = command(capsys, "ask", "logs", "--trace", "2")
        assert (code, "no trace was recorded: it has made no step for" in err) == (1, True)
        assert out.startswith("rank 0: step 10, in other, no progress for")
        assert sorted(os.listdir("logs")) == ["gpustats.heartbeat", "gpustats.json"]
    code, out, err = command(capsys, "ask", "logs", "--json")
    assert (code, json.loads(out)["ranks"], "is dead" in err) == (1, [], True)


def ask(steps=0):
    report, run_id = asker.live_run("logs")
    *_, answer = asker.ask(report, Request(uuid.uuid4().hex, run_id, steps))
    return answer


def fit_while(question, *, model=None):
    """Returns the answer, and the fit, which goes on until that has come."""
    model = model or Model(forward=2)
    with ThreadPoolExecutor(1) as pool:
        asked = []

        def go_on(self, *args):
            if self.global_step > 8 and not asked and list(Path("logs").rglob("*.heartbeat")):
                asked.append(pool.submit(question))
            self.trainer.should_stop = bool(asked) and asked[0].done()

        model.on_train_batch_end = go_on.__get__(model)
        run = Fit(model, loader(10**6), log_every_n_steps=10**6)
    return asked[0].result(), run


def test_two_askers_at_once_get_the_cards_present_readings(live_gpu, driver):
    def both():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(ask, (0, 0)))

    answers, _ = fit_while(both)
    for answer in answers:
        (card,) = answer.ranks[0].gpus
        assert (card.uuid[:4], card.util_pct is None, card.mem_used_mib is None) == ("GPU-", False, False)


def test_a_trace_is_recorded_and_explained_and_its_steps_count_in_no_figure(capsys):
    (code, out, err), run = fit_while(lambda: command(capsys, "ask", "logs", "--trace", "3", "--json"))
    (traced,) = json.loads(out)["trace"]["ranks"]
    assert (code, traced["steps"], Path(traced["file"]).exists(), "1 rank" in err) == (0, 3, True, True)
    assert run.summary.steps - run.summary.rank_zero.steady_steps >= 3 + 4


def test_a_job_with_a_profiler_of_its_own_says_so_and_keeps_it():
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=9, warmup=1, active=1)):
        answer, _ = fit_while(lambda: ask(1))
    assert "another profiler is in use" in answer.ranks[0].trace.why_not


class Stuck(Model):
    def loss(self, batch):
        while self.global_rank == 1 and Path("hang").exists():
            time.sleep(0.5)  # stuck
        return super().loss(batch)


def fit_on_two_ranks():
    os.setpgid(0, 0)
    trainer_with(GPUStatsMonitor(), strategy="ddp_fork", devices=2).fit(Stuck(forward=20), loader(10**6))


@pytest.mark.slow
def test_two_ranks_trace_the_same_steps_and_answer_while_they_hang(capsys):
    # With torch's CUDA build, Lightning refuses to fork ranks in the fork of a process that has trained.
    process = multiprocessing.get_context("spawn").Process(target=fit_on_two_ranks)
    process.start()
    try:
        wait_until(lambda: heartbeat("logs/lightning_logs/version_0").get("steps", 0) > 10)
        trace = json.loads(command(capsys, "ask", "logs", "--trace", "2", "--json")[1])["trace"]
        Path("hang").touch()
        time.sleep(1)
        lines = command(capsys, "ask", "logs")[1].splitlines()
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
    assert [(rank["rank"], rank["steps"]) for rank in trace["ranks"]] == [(0, 2), (1, 2)]
    assert [line.partition(", ")[2] for line in lines if line.startswith("rank")] == [
        "in backward",
        "in forward",
    ]
    assert f"test_ask.py:{line_of(Stuck, 'stuck')} in loss" in "".join(lines)


SOUND = {"id": "0" * 32, "run_id": "a", "trace_steps": 3}


def plant(content, *, age_s=0):
    Path("gpustats.heartbeat").touch()
    Path("gpustats.request").write_bytes(content if type(content) is bytes else json.dumps(content).encode())
    os.utime("gpustats.request", (time.time() - age_s,) * 2)


def take():
    return request_file.take(LocalFileSystem(), os.path.abspath("gpustats.json"), "a")


def test_a_sound_request_is_served_once():
    plant(SOUND)
    assert (take().trace_steps, take()) == (3, None)


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b"{", b"\xff\xfe", b"[" * 1000, json.dumps(SOUND).encode() + b" " * 2000),
        *(
            SOUND | change
            for change in ({"id": "../x"}, {"run_id": "b"}, {"trace_steps": 21}, {"trace_steps": "3"})
        ),
    ],
    ids=range(9),
)
def test_a_damaged_or_oversized_request_is_removed_and_ignored(content):
    plant(content)
    assert (take(), Path("gpustats.request").exists()) == (None, False)


@pytest.mark.parametrize("flaw", ["stale", "another user's", "a link", "a pipe"])
def test_a_request_that_is_not_to_be_trusted(monkeypatch, flaw):
    plant(SOUND, age_s=90 * (flaw == "stale"))
    if flaw == "another user's":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    elif flaw != "stale":
        os.rename("gpustats.request", "elsewhere")
        os.symlink("elsewhere", "gpustats.request") if flaw == "a link" else os.mkfifo("gpustats.request")
    assert (take(), os.path.lexists("gpustats.request")) == (None, False)


def test_a_folder_that_is_read_only_and_a_run_that_has_ended(capsys, monkeypatch):
    def refuse(*arguments):
        raise OSError(30, "Read-only file system")

    with job("logs", after_steps=0), monkeypatch.context() as patch:
        wait_until(lambda: heartbeat("logs"))
        patch.setattr(storing, "_write", refuse)
        code, _, err = command(capsys, "ask", "logs")
    assert (code, "Read-only file system" in err) == (1, True)
    ReportFile("done").write(dataclasses.replace(RUNNING, status="finished"))
    assert "has ended (finished)" in command(capsys, "ask", "done")[2]


def test_a_doubt_that_a_trace_would_settle_gives_the_command(gpu, driver):
    driver.set_card(0, busy_util=60)
    run = Fit(Model(forward=50, backward=50), loader(120), log_every_n_steps=10).summary
    assert run.verdict.startswith("not enough to tell: the GPU")
    assert "lightning-gpustats ask 'my logs' --trace 3" in text.render(files.read("logs"), path="my logs")


@pytest.mark.contained_error
def test_a_profiler_that_fails_is_told_of_at_once(monkeypatch):
    monkeypatch.setattr(torch.profiler.profile, "step", None)
    answer, run = fit_while(lambda: ask(1))
    assert ("profiler failed" in answer.ranks[0].trace.why_not, run.summary.status) == (True, "finished")
