"""Run by .ci/windows. It puts the stand-ins into Windows' own folders, so it refuses a real Windows."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pynvml
import pytest
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from lightning_gpustats._outputs import files
from tests.helpers import Fit, Model, loader, read_tensorboard
from tests.planted import Images, assert_names
from tests.sim import driver as sim

assert hasattr(ctypes.windll.ntdll, "wine_get_version")
BUILT = Path(os.environ["SIM_DRIVER"])
SYSTEM32 = Path(os.environ["SYSTEMROOT"], "System32")
STORE = SYSTEM32 / "DriverStore" / "FileRepository"
PLACES = {
    "System32": SYSTEM32,
    "NVSMI": Path(os.environ["PROGRAMFILES"], "NVIDIA Corporation", "NVSMI"),
    "DriverStore": STORE / "nv_dispi.inf_amd64_0a1b",
}
os.environ["SIM_NVML_STATE"] = str(BUILT / "state")


@pytest.fixture(autouse=True)
def driver(monkeypatch, tmp_path):
    state = sim.Driver(BUILT / "state")
    state.reset()
    monkeypatch.chdir(tmp_path)
    path = ";".join(folder for folder in os.environ["PATH"].split(";") if "system32" not in folder.lower())
    monkeypatch.setenv("PATH", path)
    yield state
    state.set(hang=0)
    assert os.environ["PATH"] == path
    if pynvml.nvmlLib:
        ctypes.windll.kernel32.FreeLibrary(ctypes.c_void_p(pynvml.nvmlLib._handle))
        pynvml.nvmlLib = None
        pynvml._nvmlGetFunctionPointer_cache.clear()
    for folder in (*PLACES.values(), *STORE.glob("nv*")):
        for name in ("nvml.dll", "nvidia-smi.exe"):
            (folder / name).unlink(missing_ok=True)


def install(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(BUILT / ("lib" if name == "nvml.dll" else "bin") / name, folder))


def fit(model=None, **options):
    return Fit(
        model or Model(forward=20), loader(40), monitor={"devices": [2], **options}, log_every_n_steps=10
    )


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("name", "backend"), [("nvml.dll", "nvml"), ("nvidia-smi.exe", "nvidia-smi")])
def test_each_is_found_off_path(driver, place, name, backend):
    install(name, PLACES[place])
    run = fit()
    assert (run.summary.settings["backend"], run.values("gpu2/util_pct")) == (backend, {82})
    assert run.values("gpu2/mem_used_mib") == {12000}
    assert min(run.values("host/rss_mib")) > 0
    assert files.read(run.trainer.logger.log_dir) == run.summary
    assert driver.get("smi_windows") == 0


def test_the_newest_copy_in_the_driver_store_wins():
    stale = install("nvidia-smi.exe", STORE / "nv_dispi.inf_amd64_ffff")
    stale.write_text("not a program")
    os.utime(stale, (1e9, 1e9))
    install("nvidia-smi.exe", PLACES["DriverStore"])
    assert fit().values("gpu2/util_pct") == {82}


def test_nothing_in_the_current_folder_is_used_and_the_places_are_listed(driver, caplog):
    for name in ("nvml.dll", "nvidia-smi.exe"):
        install(name, Path.cwd())
    assert fit().summary.gpus == ()
    assert (driver.get("smi_runs"), pynvml.nvmlLib) == (0, None)
    assert all(word in caplog.text for word in ("NVSMI", "DriverStore", "Sysnative"))


def test_a_hung_nvidia_smi_does_not_outlive_the_run(driver):
    install("nvidia-smi.exe", PLACES["NVSMI"])
    assert fit(Model(forward=20, at={15: lambda: driver.set(hang=1)})).summary.steps == 40
    assert "nvidia-smi.exe" not in [child.name() for child in psutil.Process().children(recursive=True)]


def test_legacy_names_reach_tensorboard_and_a_csv():
    install("nvml.dll", PLACES["DriverStore"])
    options = {"devices": [2], "legacy_names": True, "temperature": True}
    key = "device_id: 2/temperature.gpu (°C)"
    assert fit(**options).values(key) == {52}
    run = Fit(Model(forward=20), monitor=options, logger=TensorBoardLogger("tb"))
    assert set(read_tensorboard(run.trainer.logger.log_dir)[key].values()) == {52}


def test_a_line_in_a_spawned_worker_is_named():
    run = Fit(Model(), DataLoader(Images(70, 60), num_workers=1))
    assert assert_names(run.finding("input_bound").where, Images, "decode").workers == 1


def test_doctor():
    program = install("nvidia-smi.exe", PLACES["DriverStore"])
    done = subprocess.run(
        [sys.executable, "-m", "lightning_gpustats", "doctor", "--json"], input=b"", capture_output=True
    )
    facts = json.loads(done.stdout)
    assert (done.returncode, Path(facts["driver"]["location"]), len(facts["cards"])) == (1, program, 4)
    assert "CPU-only" in facts["problems"][0]["problem"]
