"""The process's CPU time and memory, and the job that it belongs to."""

import multiprocessing
import os
import sys
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from lightning_gpustats._util import host
from tests.helpers import Fit, Model, loader


@pytest.mark.skipif(sys.platform == "win32", reason="has no forkserver")
def test_cpu_time_counts_workers_that_a_fork_server_started(clock):
    def burn():
        code = "import time\nwhile time.process_time() < 0.5: pass"
        worker = multiprocessing.get_context("forkserver").Process(target=exec, args=(code, {}))
        worker.start()
        worker.join()

    try:
        run = Fit(Model(forward=2000, at={6: burn}), loader(10))
    finally:
        from multiprocessing.forkserver import _forkserver

        _forkserver._stop()
    assert run.series["host/cpu_pct"][9] / 100 * host.usable_cores() * 10 >= 0.48


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_resident_memory_is_what_psutil_says(clock, monkeypatch, platform):
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform=platform))
    kept, seen = [], {}

    def grow(step):
        kept.append(torch.ones(64 * 2**20, dtype=torch.uint8))
        seen[step] = psutil.Process().memory_info().rss / 2**20

    run = Fit(Model(at={step: partial(grow, step) for step in (4, 9)}), loader(10))
    assert run.series["host/rss_mib"] == pytest.approx(seen, abs=16)


@pytest.mark.parametrize(
    ("environment", "jobs"),
    [
        ({}, []),
        ({"SLURM_JOB_ID": "9", "SLURM_GPUS_ON_NODE": "4"}, [("slurm", "9", 4)]),
        ({"SLURM_JOB_ID": "9", "SLURM_GPUS": "a100:2,h100:1"}, [("slurm", "9", 3)]),
        (
            {"NNI_EXP_ID": "e", "NNI_TRIAL_JOB_ID": "t", "SLURM_JOB_ID": "9"},
            [("nni", "e/t", None), ("slurm", "9", None)],
        ),
    ],
)
def test_the_job_is_recorded(gpu, environment, jobs):
    os.environ.update(environment)
    assert [tuple(job.values()) for job in Fit().saved["jobs"]] == jobs
