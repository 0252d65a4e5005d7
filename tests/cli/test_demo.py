"""`lightning-gpustats demo`."""

import os

import pytest
import torch

from lightning_gpustats._cli.main import main
from lightning_gpustats._outputs import files
from tests.helpers import read_tensorboard


@pytest.mark.slow
def test_the_demo_without_a_gpu_invents_nothing(capsys):
    assert main(["demo", "--steps", "20", "--log-dir", "my logs"]) == 0
    out = capsys.readouterr().out
    assert "No CUDA GPU" in out
    assert "tensorboard --logdir 'my logs'" in out
    series = read_tensorboard("my logs/healthy/version_0")
    assert {key.partition("/")[0] for key in series} == {"loss", "time", "host"}
    assert series["loss"][19] < series["loss"][9]


@pytest.mark.parametrize("folder", ["a file", "a file/below", "/proc/none", "none://logs"])
def test_the_demo_refuses_a_folder_that_it_cannot_write(capsys, tmp_path, folder):
    (tmp_path / "a file").write_text("kept")
    assert main(["demo", "--log-dir", folder]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"cannot write to {folder}: " in line
    assert (tmp_path / "a file").read_text() == "kept"


def test_the_demo_in_a_slurm_job_of_many_tasks_and_in_the_current_folder(capsys):
    os.environ.update(SLURM_NTASKS="4", SLURM_JOB_NAME="job")
    assert main(["demo", "--steps", "2", "--log-dir", ""]) == 0
    assert capsys.readouterr().out.endswith("tensorboard --logdir .\n")
    assert files.read(".").steps == 2


TELLS_REASONS = torch.__version__ >= "2.7"
"""Why it has compiled a function again."""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "steps", "verdict", "words"),
    [
        ("slow-loader", 55, "input_bound", "num_workers"),
        ("slowdown", 100, "slowdown", "forward grew"),
        ("leak", 70, "memory_growth", "The list module.kept"),
        ("recompile", 55, "recompiling", "weight changed" if TELLS_REASONS else "compiled _weigh again"),
        ("hang", 20, "hang", "at step 15"),
    ],
)
def test_each_plant_names_its_own_cause(request, monkeypatch, plant, steps, verdict, words):
    if plant.startswith("slow"):
        monkeypatch.setattr("lightning_gpustats._cli.demo_training.time", request.getfixturevalue("clock"))
    main(["demo", "--steps", str(steps), "--plant", plant])
    run = files.read("gpustats_demo")
    assert (run.verdict, words in f"{run.findings[0].evidence} {run.findings[0].advice}") == (verdict, True)
