"""Files that would take all memory, pipes that close, and jobs of any size."""

import dataclasses
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_gpustats._outputs.summary import Summary
from lightning_gpustats._records import report_json
from lightning_gpustats._records.findings import Finding
from tests import sample_reports
from tests.helpers import ROOT

STORED = ROOT / "tests" / "stored" / "gpustats-format-1.json"


def start(*arguments, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "lightning_gpustats", *map(str, arguments)]
    return subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("item", ["[]", "{}", '"ab"', "0.5"])
def test_a_file_of_countless_small_values_gets_one_line_under_a_cap(item):
    values = ",".join([item] * (15 * 2**20 // (len(item) + 1)))
    Path("gpustats.json").write_text(f'{{"format": 1, "ranks": [{values}]}}')
    done = start("report", ".", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (400 * 2**20,) * 2))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize("arguments", [("report", STORED, "--json"), ("status", STORED, "--follow")])
def test_a_closed_pipe_is_no_error(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    done = start(*arguments, stdout=writing, timeout=60)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, "")


def job_of(ranks):
    one = sample_reports.STORED
    return dataclasses.replace(
        one,
        ranks=tuple(
            dataclasses.replace(one.rank_zero, rank=rank, gpu=f"GPU-{rank:036}") for rank in range(ranks)
        ),
        gpus=tuple(dataclasses.replace(one.gpus[0], uuid=f"GPU-{rank:036}") for rank in range(ranks)),
        findings=(Finding("straggler", "", "", rank=ranks - 1),),
        missing_ranks=(),
    )


@pytest.mark.slow
def test_ten_thousand_ranks_all_fit():
    read = report_json.from_json(Summary, report_json.to_json(job_of(10_240)).encode())
    assert (len(read.ranks), len(read.gpus), read.unlisted_ranks) == (10_240, 10_240, 0)


def test_a_job_too_large_for_the_file_keeps_its_count_and_the_rank_that_is_named(monkeypatch):
    monkeypatch.setattr(report_json, "MAX_BYTES", 2**17)
    read = report_json.from_json(Summary, report_json.to_json(job_of(400)).encode())
    assert (read.rank_count, read.ranks[-1].rank, read.unlisted_ranks > 0) == (400, 399, True)
