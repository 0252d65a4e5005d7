"""Bindings, drivers and cards that do not behave as the usual ones do."""

import os
import sys
from types import ModuleType

import pytest

from lightning_gpustats._records.metrics import METRICS
from lightning_gpustats._topics.gpu.driver.connection import Connection
from lightning_gpustats._topics.gpu.driver.devices import chosen_cards
from tests.helpers import ROOT, Fit, Model, loader, python
from tests.real_gpu.kernel_times import device_us
from tests.sim import driver as sim

MEND = "pip install --force-reinstall nvidia-ml-py"
FROM_DRIVER = [metric for metric in METRICS if metric.from_driver]


def test_nvml_knows_a_call_for_every_key(driver, clock):
    driver.set_card(0, fan=40)
    connection = Connection(lambda source: source.cards()[:1], FROM_DRIVER, backend="nvml")
    connection.read()
    driver.set(virtual_now=10**9)
    clock.sleep(2)
    (sample,) = connection.read().samples.values()
    connection.close()
    assert set(sample.values) == {metric.key for metric in FROM_DRIVER}


@pytest.mark.parametrize("binding", [None, ModuleType("pynvml")], ids=["missing", "too old"])
def test_without_a_usable_binding_nvidia_smi_reads_and_the_mend_is_told(gpu, smi, said, monkeypatch, binding):
    monkeypatch.setitem(sys.modules, "pynvml", binding)
    run = Fit()
    assert (run.summary.settings["backend"], run.values("gpu0/util_pct")) == ("nvidia-smi", {80})
    (line,) = said
    assert MEND in line


@pytest.mark.slow
def test_import_and_doctor_with_a_binding_for_python_2(smi, tmp_path):
    (tmp_path / "pynvml.py").write_text("print 'nvml'\n")
    code = (
        "import sys; sys.modules['pynvml'] = None; from lightning_gpustats import GPUStatsMonitor; "
        "del sys.modules['pynvml']; from lightning_gpustats._cli.main import main; main(['doctor'])"
    )
    result = python("-c", code)
    assert "Traceback" not in result.stderr
    text = " ".join(result.stdout.split())
    assert all(words in text for words in ("Backend nvidia-smi", MEND, "GPU 3 Simulated H100"))


def test_a_healthy_card_is_read_though_another_is_off_the_bus(gpu, driver, backend, said):
    driver.set_card(0, handle_error=sim.GPU_IS_LOST)
    run = Fit(monitor={"backend": backend}, devices=[2])
    assert run.series["gpu2/util_pct"] == dict.fromkeys([4, 9, 14, 19], 82)
    assert "gpu_fault" not in run.codes
    assert said == []


@pytest.mark.parametrize("cuda_tells", [sim.uuid(1, 2), sim.uuid(1)], ids=["the slice", "the board"])
def test_a_healthy_slice_is_read_though_another_card_is_off_the_bus(gpu, driver, cuda_tells):
    driver.set_card(0, handle_error=sim.GPU_IS_LOST)
    driver.set_card(1, **sim.MIG)
    gpu.uuids = [cuda_tells]
    os.environ["CUDA_VISIBLE_DEVICES"] = sim.uuid(1, 2)[:12]
    assert Fit().values("gpu0/mem_used_mib") == {2000}


def test_the_trainers_own_card_off_the_bus_is_called_lost(gpu, driver, backend, said):
    driver.set_card(0, handle_error=sim.GPU_IS_LOST)
    assert "gpu0/util_pct" not in Fit(monitor={"backend": backend}).series
    (line,) = said
    assert "the GPU is lost" in line


@pytest.mark.parametrize("lost", [1, sim.uuid(1)])
def test_a_list_with_one_unreachable_card_reads_the_others(gpu, driver, backend, lost):
    driver.set_card(1, handle_error=sim.GPU_IS_LOST)
    run = Fit(monitor={"devices": [0, lost, 3], "backend": backend})
    assert [run.values(f"gpu{card}/util_pct") for card in range(4)] == [{80}, set(), set(), {83}]
    connection = Connection(lambda source: chosen_cards(source, (0, lost)), (), backend=backend)
    (fault,) = connection.read().unreachable
    connection.close()
    assert "does not answer (the GPU is lost)" in fault


def test_memory_where_the_newer_call_gives_unknown_error(gpu, driver, said):
    driver.set(memory_v2_error=sim.UNKNOWN)
    run = Fit(Model(forward=100, at={10: lambda: driver.set(memory_v2_error=0)}))
    assert run.series["gpu0/mem_used_mib"] == dict.fromkeys([4, 9, 14, 19], 10480)
    assert said == []


def test_an_error_of_both_memory_calls_does_not_give_up_the_newer(gpu, driver):
    driver.fail(0, memory=sim.UNKNOWN)
    run = Fit(Model(forward=100, at={10: lambda: driver.fail(0, memory=0)}))
    assert run.series["gpu0/mem_used_mib"] == {14: 10000, 19: 10000}


@pytest.mark.parametrize("devices", [None, "all", sim.uuid(0)[4:]])
def test_a_uuid_without_its_prefix(gpu, driver, backend, said, devices):
    driver.set(cards=1, bare_uuids=1)
    run = Fit(monitor={"backend": backend, "devices": devices})
    assert (run.values("gpu0/util_pct"), run.values("gpu0/torch_peak_mib")) == ({80}, {4000})
    assert said == []


@pytest.mark.slow
@pytest.mark.parametrize("error", [sim.NOT_SUPPORTED, sim.UNKNOWN])
def test_a_card_that_refuses_memory_and_says_only_0_has_no_utilization(gpu, driver, backend, said, error):
    driver.set_card(0, util=0, mem_busy=0)
    driver.fail(0, memory=error)
    run = Fit(Model(forward=400), loader(60), monitor={"backend": backend})
    assert {"gpu0/util_pct", "gpu0/mem_busy_pct"}.isdisjoint(run.series)
    assert "gpu_underused" not in run.codes
    assert sum("has said only 0%" in line for line in said) == 1


def test_an_idle_card_that_tells_its_memory_is_underused(gpu, driver):
    driver.set_card(0, util=0)
    assert "gpu_underused" in Fit(Model(forward=400), loader(60)).codes


def test_a_card_without_memory_is_believed_once_it_has_been_busy(gpu, driver, said):
    driver.set_card(0, **sim.UNIFIED_MEMORY, util=0)
    loads = {5: lambda: driver.set_card(0, util=90), 15: lambda: driver.set_card(0, util=0)}
    assert Fit(Model(forward=400, at=loads)).series["gpu0/util_pct"] == {9: 90, 14: 90, 19: 0}
    assert not [line for line in said if "util_pct" in line]


@pytest.mark.parametrize("report", [True, False])
def test_a_heat_counter_that_misses_the_throttling_charts_no_zero(gpu, driver, backend, said, report):
    heat = {10: lambda: driver.set_card(0, reasons=0x20), 20: lambda: driver.set_card(0, reasons=0)}
    run = Fit(Model(forward=400, at=heat), loader(30), monitor={"backend": backend, "report": report})
    assert run.series["gpu0/thermal_throttled_pct"] == {4: 0, 9: 0}
    assert sum("does not count its time" in line for line in said) == 1


def test_a_heat_counter_that_counts_is_charted(gpu, driver, backend, said):
    driver.set_card(0, reasons=0x20, heat_share=0.5)
    run = Fit(Model(forward=400), monitor={"backend": backend})
    assert run.series["gpu0/thermal_throttled_pct"] == pytest.approx(dict.fromkeys([4, 9, 14, 19], 50))
    assert said == []


def fit_while_nvml_fails(driver, until=None, **monitor):
    """Log points are 2 s apart, and NVML gives only errors from step 10 on."""
    at = {10: lambda: driver.set(library_error=sim.UNKNOWN), until: lambda: driver.set(library_error=0)}
    return Fit(Model(forward=420, at=at), loader(60), monitor=monitor)


def test_nvidia_smi_takes_over_when_nvml_stops_for_good(gpu, driver, smi):
    driver.set_card(0, power_share=0.25)
    run = fit_while_nvml_fails(driver, stats="throttling, ecc")
    assert list(run.series["gpu0/util_pct"]) == [4, 9, 39, 44, 49, 54, 59]
    throttled = run.series["gpu0/power_throttled_pct"]
    assert throttled == pytest.approx(dict.fromkeys([4, 9, 44, 49, 54, 59], 25), rel=0.1)
    assert run.values("gpu0/ecc_corrected") == {0}


def test_readings_name_the_source_that_took_over(driver, smi, clock):
    connection = Connection(lambda source: source.cards(), FROM_DRIVER)
    readings = []
    for error in (0, sim.UNKNOWN, sim.UNKNOWN, 0):
        driver.set(library_error=error)
        readings.append(connection.read())
        clock.sleep(60)
    connection.close()
    assert [reading.driver.backend for reading in readings] == ["nvml", "nvml", "nvidia-smi", "nvidia-smi"]
    assert [r.nvml_failure for r in readings] == [None] * 2 + ["it stopped answering: Unknown Error"] * 2


@pytest.mark.parametrize(("until", "backend"), [(25, "auto"), (50, "nvml")])
def test_no_takeover_after_a_short_fault_or_against_the_users_choice(gpu, driver, smi, until, backend):
    run = fit_while_nvml_fails(driver, until, backend=backend)
    assert run.series["gpu0/util_pct"][59] == 80
    assert driver.get("smi_runs") == 0


def test_nvml_is_kept_where_nvidia_smi_fails_too(gpu, driver, smi):
    driver.set(smi_error=sim.UNKNOWN)
    run = fit_while_nvml_fails(driver, until=50)
    assert list(run.series["gpu0/util_pct"]) == [4, 9, 54, 59]
    assert driver.get("smi_runs") == 1


@pytest.mark.slow
def test_the_gpu_command_without_a_gpu_says_so_and_fails(tmp_path):
    result = python(ROOT / ".ci" / "gpu_checks.py", "out", check=False)
    assert result.returncode == 1
    (results,) = (tmp_path / "out").iterdir()
    assert all("no NVIDIA GPU" in text for text in (result.stdout, results.read_text()))


def test_the_hardware_tests_reference_counts_a_kernel_once():
    def event(category, name, start, us, **args):
        return {"cat": category, "name": name, "ts": start, "dur": us, "args": args}

    backward = "autograd::engine::evaluate_function: MmBackward0"
    events = [
        event("user_annotation", "the model", 0, 10),
        event("gpu_user_annotation", "the model", 0, 200),
        event("cuda_runtime", "cudaLaunchKernel", 5, 1, correlation=1),
        event("kernel", "gemm", 100, 30, correlation=1),
        event("cpu_op", backward, 20, 10),
        event("cpu_op", backward, 22, 5),
        event("cuda_driver", "cuLaunchKernel", 23, 1, correlation=2),
        event("kernel", "gemm", 140, 60, correlation=2),
    ]
    assert device_us(events) == {"data": 10, "transfer": 0, "forward": 30, "backward": 60}
