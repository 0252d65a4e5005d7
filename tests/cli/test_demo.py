"""`lightning-gpustats demo`."""

import os

import pytest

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


@pytest.mark.slow
def test_the_demo_with_a_slow_loader(clock, monkeypatch):
    monkeypatch.setattr("lightning_gpustats._cli.demo_training.time", clock)
    main(["demo", "--steps", "55", "--plant", "slow-loader"])
    assert files.read("gpustats_demo").verdict == "input_bound"
