"""Finding nvidia-smi, running it, and reading what it prints."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_gpustats._topics.gpu.driver.nvidia import locate, smi_output
from lightning_gpustats._topics.gpu.driver.nvidia.child import CannotRun, ChildRunner
from lightning_gpustats._topics.gpu.driver.nvidia.smi import SmiSource
from lightning_gpustats._topics.gpu.driver.source import LOST
from lightning_gpustats._util import background
from tests.conftest import use_library
from tests.helpers import ROOT, Fit, Model, wait_until
from tests.sim import driver as sim

SMI = {"backend": "nvidia-smi"}
FIELDS = ["uuid", "utilization.gpu", "power.draw"]


@pytest.mark.parametrize("why", ["Library Not Found", "Insufficient Permissions"])
def test_auto_falls_back_and_says_so_once(gpu, driver, smi, said, monkeypatch, why):
    if "Library" in why:
        use_library(monkeypatch, "absent.so")
    else:
        driver.set(init_error=sim.NO_PERMISSION)
    run = Fit()
    assert run.values("gpu0/util_pct") == {80}
    assert run.summary.settings["backend"] == "nvidia-smi"
    (line,) = said
    assert why in line
    assert str(smi) in line


def test_backend_nvml_never_falls_back(gpu, driver, smi):
    driver.set(init_error=sim.NO_PERMISSION)
    assert "gpu0/util_pct" not in Fit(monitor={"backend": "nvml"}).series
    assert driver.get("smi_runs") == 0


def test_one_run_for_each_interval_covers_all_stats_and_devices(gpu, driver, smi):
    Fit(monitor={**SMI, "devices": "all", "stats": "all"})
    assert driver.get("smi_runs") == 4 + 3  # And the listing, the baseline and the last reading.


def test_a_field_that_the_driver_does_not_know_is_dropped(gpu, driver, smi, said):
    driver.set(driver=535)
    run = Fit(Model(forward=400), monitor=SMI)
    assert (run.values("gpu0/power_w"), run.values("gpu0/power_throttled_pct")) == ({300}, set())
    assert driver.get("smi_runs") == 4 + 3 + 2
    (line,) = said
    assert "does not report power_throttled_pct, thermal_throttled_pct" in line


def test_output_past_one_mebibyte_is_refused(gpu, driver, smi, said):
    run = Fit(
        Model(at={5: lambda: driver.set(smi_floods=1), 10: lambda: driver.set(smi_floods=0)}), monitor=SMI
    )
    assert list(run.series["gpu0/util_pct"]) == [4, 14, 19]
    (line,) = said
    assert "1 MiB" in line


@pytest.mark.parametrize("given_as", ["file", "folder", "WSL", "a wrong path"])
def test_it_is_found_off_path(gpu, built, tmp_path, said, given_as):
    folder = tmp_path / ("wsl" if given_as in ("WSL", "a wrong path") else "a b; $(c)")
    folder.mkdir()
    program = shutil.copy(
        built / "bin" / "nvidia-smi", folder / ("smi" if given_as == "file" else "nvidia-smi")
    )
    hint = {"file": program, "folder": folder, "a wrong path": "/no/such/smi"}.get(given_as)
    path = os.environ["PATH"]
    assert Fit(monitor={**SMI, "nvidia_smi_path": hint}).values("gpu0/util_pct") == {80}
    assert os.environ["PATH"] == path
    assert len(said) == (given_as == "a wrong path")


@pytest.mark.parametrize(
    "obstacle", ["not executable", "no program", "~nobody_here/bin", "no current folder"]
)
def test_the_search_goes_on_past_an_obstacle(gpu, smi, tmp_path, obstacle):
    (first := tmp_path / "first").mkdir()
    hint = obstacle if obstacle.startswith("~") else "relative/bin"
    if obstacle == "no current folder":
        os.chdir(first)
        first.rmdir()
    elif obstacle != hint:
        (first / "nvidia-smi").touch(0o755 if obstacle == "no program" else 0o644)
        os.environ["PATH"] = f"{first}{os.pathsep}{os.environ['PATH']}"
    try:
        assert SmiSource([], hint=hint).open().location == str(smi)
    finally:
        os.chdir(tmp_path)


def test_one_that_cannot_be_run_is_not_called_missing(gpu, tmp_path, said):
    (tmp_path / "smi").touch(0o644)
    Fit(monitor={**SMI, "nvidia_smi_path": tmp_path / "smi"})
    (line,) = said
    assert f"cannot run {tmp_path / 'smi'}: Permission denied" in line


def test_the_home_folder_as_the_place(gpu, built):
    os.environ["HOME"] = str(built / "bin")
    assert Fit(monitor={**SMI, "nvidia_smi_path": "~"}).values("gpu0/util_pct") == {80}


def test_one_in_the_current_folder_is_never_run_and_a_failure_lists_the_places(
    gpu, driver, built, tmp_path, said
):
    shutil.copy(built / "bin" / "nvidia-smi", tmp_path)
    os.environ["PATH"] = os.pathsep.join(["", ".", str(tmp_path), "/opt/tools"])
    Fit(monitor={**SMI, "nvidia_smi_path": "nvidia-smi"})
    assert driver.get("smi_runs") == 0
    (line,) = said
    assert f"not found in /opt/tools, {tmp_path / 'wsl'}" in line


def test_the_order_of_places_on_windows(monkeypatch, tmp_path):
    store = tmp_path / "Windows/Sysnative/DriverStore/FileRepository"
    for name, age in (("nv_dispi.inf_b", 1), ("nvmi.inf_a", 3), ("nv_dispi.inf_c", 2), ("other.inf", 9)):
        (store / name).mkdir(parents=True)
        (store / name / "nvidia-smi.exe").touch()
        os.utime(store / name / "nvidia-smi.exe", (age, age))
    monkeypatch.setattr(locate, "WINDOWS", True)
    os.environ.update(
        PATH=f'"{tmp_path}/on path"',
        SYSTEMROOT=f"{tmp_path}/Windows",
        PROGRAMW6432=f"{tmp_path}/Program Files",
        PROGRAMFILES=f"{tmp_path}/Program Files (x86)",
    )
    assert [str(path.parent.relative_to(tmp_path)) for path in locate.smi_candidates(None)] == [
        "on path",
        "Windows/System32",
        "Windows/Sysnative",
        "Program Files/NVIDIA Corporation/NVSMI",
        "Program Files (x86)/NVIDIA Corporation/NVSMI",
        *(
            str(store.relative_to(tmp_path) / name)
            for name in ("nvmi.inf_a", "nv_dispi.inf_c", "nv_dispi.inf_b")
        ),
    ]


@pytest.mark.parametrize("then", ["wait", "exit"])
def test_a_wrapper_scripts_own_child_is_killed_with_it(then):
    with pytest.raises(TimeoutError):
        ChildRunner().run(["/bin/sh", "-c", f"sleep 600 & echo $! > pid; {then}"], 1.0)
    pid = int(Path("pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a child of its parent's end")
@pytest.mark.parametrize(
    "script",
    [
        pytest.param("echo $$ > draft; sleep 0.5; mv draft pid; exec sleep 60", id="alone"),
        pytest.param("sleep 60 & echo $! > draft; sleep 0.5; mv draft pid; wait", id="behind a wrapper"),
    ],
)
def test_a_hung_child_ends_with_a_job_that_is_killed(script):
    hung = ["/bin/sh", "-c", script]
    program = f"""
import os, sys, threading, time
from {ChildRunner.__module__} import ChildRunner
threading.Thread(target=ChildRunner().run, args=({hung}, 60)).start()
while not os.path.exists("pid"):
    time.sleep(0.01)
if not os.fork():  # As a DataLoader worker, which outlives the job.
    open("forked", "w").close()
    sys.stdin.read()
    os._exit(0)
"""
    environment = {**os.environ, "PYTHONPATH": ROOT}
    with subprocess.Popen([sys.executable, "-c", program], env=environment, stdin=subprocess.PIPE) as job:
        wait_until(Path("forked").exists)
        child = psutil.Process(int(Path("pid").read_text()))
        job.kill()
        wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 20)


def test_a_query_without_files_left_says_why(monkeypatch):
    def refuse():
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(os, "pipe", refuse)
    with pytest.raises(CannotRun, match="Too many open files"):
        ChildRunner().run(["/bin/sh"], 10)


def test_a_query_starts_no_thread_that_could_pass_for_the_users(monkeypatch):
    started = []
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (started.append(thread), start(thread)))
    ChildRunner().run([sys.executable, "-c", ""], timeout_s=60)
    assert started
    assert all(map(background.is_ours, started))


def test_a_query_leaves_no_file_open():
    before = psutil.Process().num_fds()
    assert ChildRunner().run(["/bin/sh", "-c", "echo row"], 10) == (0, b"row\n")
    with pytest.raises(CannotRun):
        ChildRunner().run(["/no/such/program"], 10)
    assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("71", 71),
        ("312.50", 312.5),
        ("88 %", 88),
        ("512 MiB", 512),
        ("7 us", 7),
        ("0x0000000000000024", 0x24),
    ],
)
def test_numbers(cell, value):
    assert smi_output.number(cell) == value


@pytest.mark.parametrize(
    ("cell", "meaning"),
    [
        ("[N/A]", None),
        ("N/A", None),
        ("[Not Supported]", None),
        ("[Requested functionality has been deprecated]", None),
        ("[GPU is lost]", LOST),
        ("[GPU requires reset]", LOST),
        ("[Insufficient Permissions]", "Insufficient Permissions"),
        ("nan", "nan"),
        ("-1", "-1"),
        ("", "no output"),
    ],
)
def test_cells_that_are_no_numbers(cell, meaning):
    assert smi_output.number(cell) is None
    assert (None if smi_output.is_unsupported(cell) else smi_output.cause(cell)) == meaning


def test_a_name_may_hold_commas():
    assert smi_output.rows("GPU-ab, Card, rev. 2\n", ["uuid", "name"])["GPU-ab"]["name"] == "Card, rev. 2"


NOISE = [
    b"uuid, utilization.gpu [%], power.draw [W]",
    b"Unable to determine the device handle for GPU0000:41:00.0: Unknown Error",
    b"WARNING: one, two, three",
    b"\xff\xfe\x00, 1, 2",
    b"",
]
tables = st.dictionaries(
    st.uuids().map("GPU-{}".format), st.tuples(st.integers(0, 100), st.integers(0, 99999)), max_size=4
)


@given(tables, st.lists(st.sampled_from(NOISE)), st.sampled_from([b"\n", b"\r\n"]), st.randoms(), st.data())
def test_rows_come_back_by_uuid_from_any_noise_and_a_cut_never_changes_one(
    table, noise, newline, random, data
):
    lines = noise + [
        f"{uuid}, {util}, {centiwatts / 100:.2f}".encode() for uuid, (util, centiwatts) in table.items()
    ]
    random.shuffle(lines)
    output = b"".join(line + newline for line in lines)

    def parse(output):
        rows = smi_output.rows(smi_output.decode(output), FIELDS)
        return {
            uuid: tuple(smi_output.number(row[field]) for field in FIELDS[1:]) for uuid, row in rows.items()
        }

    expected = {uuid: (util, centiwatts / 100) for uuid, (util, centiwatts) in table.items()}
    assert parse(output) == expected
    assert parse(output[: data.draw(st.integers(0, len(output)))]).items() <= expected.items()


@given(st.binary() | st.text().map(str.encode))
def test_any_bytes_are_read_without_an_error(output):
    text = smi_output.decode(output)
    assert all(uuid in text for uuid in [*smi_output.rows(text, FIELDS), *smi_output.slices(text)])
    assert smi_output.number(text) is None or 0 <= smi_output.number(text) < 1e21
    assert "\n" not in smi_output.cause(text)
