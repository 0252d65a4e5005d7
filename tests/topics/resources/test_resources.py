"""Open files, threads and memory, on the real clock and the real kernel."""

import json
import os
import resource
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import Callback
from torch.utils.data import DataLoader

from lightning_gpustats import watch
from lightning_gpustats._outputs import files
from lightning_gpustats._records import resources
from lightning_gpustats._records.report import Rank, Summary
from lightning_gpustats._records.resources import BusyThreads, Climb, OpenFiles, Resource
from lightning_gpustats._topics.resources import collect
from tests import sample_reports as samples
from tests.helpers import Fit, Model, Rows, loader, python, wait_until
from tests.judging import judge

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


@pytest.fixture
def few_files():
    """Lowers the limit to 200 more than are open."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(map(int, os.listdir("/proc/self/fd"))) + 200
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    yield limit
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_every_resource_has_its_first_peak_last_and_limit(gpu, few_files):
    at = {5: lambda: setattr(gpu, "allocated_mib", 900), 15: lambda: setattr(gpu, "allocated_mib", 300)}
    found = Fit(Model(at=at), loader(30)).saved["ranks"][0]["resources"]
    assert set(found) == {"gpu_memory_mib", "host_memory_mib", "open_files", "threads"}
    assert all(0 <= each["first"] <= each["peak"] >= each["last"] for each in found.values())
    assert (found["open_files"]["limit"], found["gpu_memory_mib"]["last"]) == (few_files, 300)
    assert found["gpu_memory_mib"]["peak"] >= 900


def test_the_workers_memory_is_read_and_charted():
    def wait_for_a_reading():
        wait_until(lambda: "workers_memory_mib" in model.trainer.callbacks[0].summary.rank_zero.resources)

    model = Model(at={6: wait_for_a_reading})
    run = Fit(model, loader(20, num_workers=1))
    assert (
        0
        < run.summary.rank_zero.resources["workers_memory_mib"].peak
        < max(run.values("host/workers_rss_mib"))
    )


def test_memory_that_a_validation_took_and_freed_is_shown_with_no_finding(monkeypatch, capsys):
    class Gathering(Callback):
        def on_validation_start(self, trainer, module):
            held = torch.ones(3 * 2**26)  # 768 MiB, since earlier tests' memory may be freed meanwhile.
            peak_mib = lambda: trainer.callbacks[0].summary.rank_zero.resources["host_memory_mib"].peak  # noqa: E731
            before_mib = trainer.callbacks[0].summary.rank_zero.resources["host_memory_mib"].settled
            wait_until(lambda: peak_mib() > before_mib + 500)
            del held

    monkeypatch.setitem(resources._LEAST_GROWTH, "host_memory_mib", 400)
    monkeypatch.setattr(resources, "_GROWN_TIMES", 1.0)
    run = Fit(Model(), loader(10), Gathering(), val=loader(1))
    assert run.codes == []
    assert " in validation and fell to " in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("phase", ["steps", "validation"])
def test_files_that_run_out_are_named_and_the_report_is_still_written(few_files, phase):
    kept = []

    class Leaking(Callback):
        def leak(self, *args):
            Path("shard.h5").touch()
            kept.extend(open("shard.h5") for _ in range(10))  # noqa: SIM115

    setattr(Leaking, "on_train_batch_start" if phase == "steps" else "on_validation_start", Leaking.leak)
    try:
        run = Fit(Model(), loader(5), Leaking(), val=loader(1), max_epochs=100, logger=False, raises=OSError)
    finally:
        for file in kept:
            file.close()
    finding = run.summary.findings[0]
    assert (finding.code, "crash" in run.codes) == ("open_files", False)
    assert f"met the limit of {few_files:,} open files" in finding.evidence
    assert ".h5 files" in finding.evidence
    assert ("in the training steps" if phase == "steps" else "in validation") in finding.evidence
    assert files.read(".").verdict == "open_files"


def with_files(levels, kind="pipes", **settings):
    climb = Climb(tuple(levels), tuple(range(len(levels))), 100.0)
    opened = OpenFiles(climb, {kind: 300}, {"data/restart": levels[-1] - levels[0]})
    level = Resource(levels[0], max(levels), levels[-1], 1024, settled=levels[0])
    rank = Rank(0, open_files=opened, resources={"open_files": level})
    return judge(Summary(1, "fit", "running", 500, 100.0, {}, ranks=(rank,), settings=settings)).findings


def test_pipes_of_replaced_loaders_are_told_of_before_they_run_out():
    (finding,) = with_files(range(50, 450, 20), persistent_workers=True)
    assert "each time a DataLoader starts" in finding.evidence
    assert "reach the limit of 1,024 in about" in finding.evidence
    assert finding.advice.startswith("Set persistent_workers=False (now True)")


@pytest.mark.parametrize(
    "levels",
    [[50, 400] * 10, [50] * 10 + [400] * 10, [min(400, 50 + 40 * each) for each in range(20)], range(50, 70)],
    ids=["workers come and go", "one jump", "every shard is open", "far from the limit"],
)
def test_files_that_do_not_head_for_the_limit(levels):
    assert with_files(levels) == ()


@pytest.mark.slow
def test_a_loader_that_is_made_anew_is_never_told_to_keep_its_workers(free_cores):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch() as monitor:
        for _ in range(8):
            data = DataLoader(Rows(8, 0), 4, num_workers=1, worker_init_fn=lambda worker: time.sleep(0.1))
            for batch in monitor.batches(data):
                model(batch).sum().backward()
                optimizer.step()
    assert monitor.summary.findings[0].advice.startswith("Make the DataLoader once")


CROWDED = """
import os, sys, time, torch, lightning_gpustats
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
torch.set_num_threads(int(sys.argv[1]))
model = torch.nn.Sequential(torch.nn.Linear(32, 128), torch.nn.Softplus(), torch.nn.Linear(128, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
with lightning_gpustats.watch(log_dir="logs") as monitor:
    for batch in monitor.batches(torch.randn(1, 2048, 32).expand(100_000, -1, -1)):
        model(batch).sum().backward()
        optimizer.step()
        if monitor.summary.rank_zero.busy_threads:
            break
"""


@pytest.mark.slow
@pytest.mark.parametrize("threads", [8, 1])
def test_more_threads_than_cores(threads):
    python("-c", CROWDED, threads)
    findings = {each["code"]: each for each in json.loads(Path("logs/gpustats.json").read_text())["findings"]}
    assert ("cpu_contention" in findings) == (threads == 8)
    if threads == 8:
        assert "torch.get_num_threads() is 8" in findings["cpu_contention"]["evidence"]
        assert "torch.set_num_threads(1)" in findings["cpu_contention"]["advice"]


@pytest.mark.parametrize(
    ("threads", "torch_threads", "advice"),
    [
        (BusyThreads(32, 2.0, 25.0), 32, "torch.set_num_threads(2)"),
        (BusyThreads(33, 2.0, 25.0, 32), 2, "OPENBLAS_NUM_THREADS"),
        (BusyThreads(2, 0.5, 1.5), 2, None),
        (BusyThreads(4, 2.0, 2.0), 32, None),
    ],
    ids=["torch's", "NumPy's", "another job's load", "CUDA's and NCCL's helpers"],
)
def test_whose_threads_they_are(threads, torch_threads, advice):
    settings = {"cpu_cores": 2, "torch_threads": torch_threads}
    run = Summary(
        1, "fit", "finished", 500, 9.0, {}, ranks=(Rank(0, busy_threads=threads),), settings=settings
    )
    assert [advice in finding.advice for finding in judge(run).findings] == [True] * bool(advice)


@pytest.mark.parametrize(
    ("accelerator", "threads", "codes"),
    [("cpu", 2, ["cpu_contention"]), ("cuda", 2, []), ("cuda", 16, ["cpu_contention"])],
)
def test_autograds_thread_on_a_busy_host_is_no_pool_of_torchs(accelerator, threads, codes):
    settings = {"cpu_cores": 1, "torch_threads": threads, "accelerator": accelerator}
    rank = Rank(0, busy_threads=BusyThreads(threads, 0.4, threads / 4))
    run = Summary(1, "fit", "finished", 500, 9.0, {}, ranks=(rank,), settings=settings)
    assert [finding.code for finding in judge(run).findings] == codes


@pytest.mark.parametrize(
    ("threads", "verdict"),
    [
        (BusyThreads(1, 0.85, 0.15), "no bottleneck found"),
        (BusyThreads(4, 3.4, 0.6), "no bottleneck found"),
        (BusyThreads(1, 0.7, 0.3), "not enough to tell: training waited for a free core for 30% of the time"),
    ],
)
def test_only_long_waits_for_a_core_rule_out_health(clock, threads, verdict):
    run = Fit(Model(forward=50), loader(130), logger=False).summary
    ranks = (replace(run.rank_zero, busy_threads=threads),)
    assert judge(replace(run, ranks=ranks, settings={"cpu_cores": 4})).verdict.startswith(verdict)


def test_a_costly_gauge_is_rationed(monkeypatch):
    reads = []

    def costly(gauge):
        reads.append(time.thread_time())
        while time.thread_time() < reads[-1] + 0.11:
            pass

    monkeypatch.setattr(collect.Threads, "read", costly)
    Fit(Model(at={3: lambda: time.sleep(1.5)}), loader(5))
    assert len(reads) == 3  # At the start, at the first tick, and at the end.


def test_files_that_stand_at_their_limit_have_run_out_though_no_error_came():
    levels = (*range(10, 100, 6), *[100] * 6)
    opened = OpenFiles(Climb(levels, tuple(range(len(levels))), 100.0), {resources.PIPES: 80}, {})
    level = Resource(10, 100, 100, limit=100, settled=20)
    stuck = replace(samples.three_steps(), status="running")
    rank = replace(stuck.rank_zero, resources={"open_files": level}, open_files=opened)
    finding = judge(replace(stuck, ranks=(rank,))).findings[0]
    assert finding.code == "open_files"
    assert finding.evidence.startswith("The run met the limit of 100 open files. Open files climbed from 10")
