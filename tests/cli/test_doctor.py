"""`lightning-gpustats doctor`."""

import json
import os
import time

import pytest
import torch

from lightning_gpustats._cli import checkup, torch_probe
from lightning_gpustats._cli.main import main
from tests.conftest import use_library
from tests.helpers import python
from tests.sim import driver as sim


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
