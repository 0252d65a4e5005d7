"""`doctor`, `demo`, LightningCLI and the examples."""

import json
import os
import sys
import time

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringDataModule, DemoModel

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._cli import checkup, torch_probe
from lightning_gpustats._cli.main import main
from lightning_gpustats._outputs import files
from tests.conftest import use_library
from tests.helpers import ROOT, python, read_tensorboard
from tests.sim import driver as sim

EXAMPLES = ROOT / "examples"


def run_doctor(capsys):
    """The exit code, the text on one line, and the JSON."""
    code = main(["doctor"])
    screen = capsys.readouterr().out
    assert len(screen.splitlines()) <= 24
    assert max(map(len, screen.splitlines())) <= 80
    assert main(["doctor", "--json"]) == code
    return code, " ".join(screen.split()), json.loads(capsys.readouterr().out)


def test_doctor_on_a_working_machine(gpu, driver, capsys):
    driver.set(cards=8)
    driver.set_card(1, **sim.GEFORCE)
    gpu.uuids = [sim.uuid(3), sim.uuid(1)]
    os.environ["CUDA_VISIBLE_DEVICES"] = "3,1"
    code, screen, facts = run_doctor(capsys)
    assert (code, facts["problems"], facts["driver"]["backend"]) == (0, [], "nvml")
    for words in (
        "libnvidia-ml.so.1",
        "590.48.01",
        "cuda:0 = GPU 3, cuda:1 = GPU 1",
        "GPU 1: mem_temp_c",
        "one query",
    ):
        assert words in screen
    assert facts["cards"][0]["lacks"] == ["fan_pct"]


def test_doctor_through_nvidia_smi(gpu, smi, capsys, monkeypatch):
    use_library(monkeypatch, "absent.so")
    code, _, facts = run_doctor(capsys)
    assert (code, facts["driver"]["location"], len(facts["cards"])) == (0, str(smi), 4)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("a CPU-only torch", "CPU-only build Fix Install a CUDA build"),
        ("an empty mask", "CUDA_VISIBLE_DEVICES='' hides every GPU"),
        ("an invalid mask", "CUDA_VISIBLE_DEVICES='7' hides every GPU"),
        ("an old driver", "CUDA up to 11.4, too old for this torch's CUDA 12.8"),
        ("no kernels", "compute capability 12.0"),
        ("no driver", "no NVIDIA driver answers"),
        ("a lost card", "GPU 0 is lost"),
    ],
)
def test_doctor_names_the_cause_and_fails(gpu, driver, capsys, monkeypatch, fault, words):
    gpu.uuids = [sim.uuid(0)] if fault in ("no kernels", "a lost card") else []
    {
        "a CPU-only torch": lambda: monkeypatch.setattr(torch.version, "cuda", None),
        "an empty mask": lambda: os.environ.update(CUDA_VISIBLE_DEVICES=""),
        "an invalid mask": lambda: os.environ.update(CUDA_VISIBLE_DEVICES="7"),
        "an old driver": lambda: driver.set(cuda=11040),
        "no kernels": lambda: setattr(gpu, "capability", (12, 0)),
        "no driver": lambda: driver.set(init_error=9),
        "a lost card": lambda: driver.set_card(0, error=sim.GPU_IS_LOST),
    }[fault]()
    code, screen, facts = run_doctor(capsys)
    assert (code, facts["can_train_on_gpu"], len(facts["problems"])) == (1, False, 1)
    assert words in screen


@pytest.mark.parametrize(("visible", "code"), [((0, 1), 0), ((1,), 1), ((), 1)])
def test_doctor_names_a_card_that_gives_no_handle(gpu, driver, backend, capsys, monkeypatch, visible, code):
    if backend == "nvidia-smi":
        use_library(monkeypatch, "absent.so")
    driver.set_card(1, handle_error=sim.GPU_IS_LOST)
    gpu.uuids = [sim.uuid(card) for card in visible]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, visible)) or "3"
    exit_code, _, facts = run_doctor(capsys)
    name = "1" if backend == "nvml" else "0000:31:00.0"
    assert exit_code == code
    assert [p["problem"] for p in facts["problems"]] == [f"GPU {name} does not answer (the GPU is lost)"]


def test_doctor_takes_another_jobs_card_for_no_fault(gpu, driver, backend, capsys, monkeypatch):
    if backend == "nvidia-smi":
        use_library(monkeypatch, "absent.so")
    driver.set_card(1, handle_error=sim.NO_PERMISSION)
    gpu.uuids = [sim.uuid(0)]
    assert run_doctor(capsys)[2]["problems"] == []


def test_doctor_quotes_whatever_torch_raises(gpu, capsys, monkeypatch):
    def fail():
        raise torch.cuda.DeferredCudaCallError("failed lazily")

    monkeypatch.setattr(torch.cuda, "init", fail)
    assert "torch cannot use CUDA: failed lazily" in run_doctor(capsys)[1]


def test_doctor_on_a_torch_that_does_not_load(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    done = python("-m", "lightning_gpustats", "doctor", check=False)
    assert (done.returncode, done.stderr) == (1, "")
    assert "torch does not load: libcudnn.so.9" in done.stdout


def test_doctor_minds_ptx(gpu, capsys):
    gpu.capability, gpu.architectures = (12, 0), ["sm_90", "compute_90"]
    assert run_doctor(capsys)[0] == 0


def test_doctor_returns_though_the_driver_and_cuda_hang(gpu, driver, capsys, monkeypatch):
    driver.set(hang=sim.HANG_EVERYWHERE)
    monkeypatch.setattr(torch.cuda, "init", lambda: time.sleep(3600))
    monkeypatch.setattr(checkup, "DRIVER_TIMEOUT_S", 0.2)
    monkeypatch.setattr(torch_probe, "CUDA_TIMEOUT_S", 0.2)
    code, screen, _ = run_doctor(capsys)
    assert (code, screen.count("no answer in 0.2 s")) == (1, 2)
    assert "the driver is hung" in screen
    assert "Install" not in screen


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


def test_the_demo_with_a_slow_loader(clock, monkeypatch):
    monkeypatch.setattr("lightning_gpustats._cli.demo_training.time", clock)
    main(["demo", "--steps", "55", "--plant", "slow-loader"])
    assert files.read("gpustats_demo").verdict == "input_bound"


def lightning_cli(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["cli.py", "fit", *map(str, arguments)])
    return LightningCLI(DemoModel, BoringDataModule)


@pytest.mark.slow
def test_the_cli_example(driver, built):
    arguments = [
        "--config",
        EXAMPLES / "config.yaml",
        "--trainer.accelerator=cpu",
        "--trainer.callbacks.devices=0, 2",
    ]
    python(EXAMPLES / "cli.py", "fit", *arguments, env=sim.environment(built, os.environ))
    series = read_tensorboard("lightning_logs/version_0")
    assert (set(series["gpu2/temp_c"].values()), set(series["gpu0/sm_clock_mhz"].values())) == ({52}, {1980})


@pytest.mark.parametrize("name", ["GPUStatsMonitor", "lightning_gpustats.GPUStatsMonitor"])
def test_lightning_cli_round_trip(driver, clock, monkeypatch, capsys, tmp_path, name):
    options = ["stats=Power, clocks", "backend=NVML", "devices=[1, 3]"]
    arguments = [f"--trainer.callbacks+={name}", *(f"--trainer.callbacks.{option}" for option in options)]
    with pytest.raises(SystemExit):
        lightning_cli(monkeypatch, *arguments, "--trainer.max_steps=50", "--print_config")
    printed = capsys.readouterr().out
    assert (
        yaml.safe_load(printed)["trainer"]["callbacks"][0]["class_path"]
        == "lightning_gpustats.GPUStatsMonitor"
    )
    (tmp_path / "printed.yaml").write_text(printed)
    trainer = lightning_cli(monkeypatch, "--config", "printed.yaml").trainer
    assert isinstance(trainer.callbacks[0], GPUStatsMonitor)
    assert read_tensorboard(trainer.logger.log_dir)["gpu3/sm_clock_mhz"] == {49: 1935}


def test_lightning_cli_help_and_errors(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        lightning_cli(monkeypatch, "--trainer.callbacks.help=lightning_gpustats.GPUStatsMonitor")
    assert "Steps between points" in " ".join(capsys.readouterr().out.split())
    with pytest.raises(ValueError, match="ambiguous"):
        lightning_cli(monkeypatch, "--trainer.callbacks+=GPUStatsMonitor", "--trainer.callbacks.devices=2")


@pytest.mark.slow
def test_the_graph_example_splits_its_data_time():
    python(EXAMPLES / "graph_sampling.py")
    rank = files.read("lightning_logs").ranks[0]
    parts = rank.sections_ms
    assert set(parts) == {"sample", "fetch", "fetch/local", "fetch/remote", "assemble"}
    assert parts["fetch/local"] + parts["fetch/remote"] <= parts["fetch"]
    assert parts["sample"] + parts["fetch"] + parts["assemble"] <= rank.phases_ms["data"]
