"""What is read from which card, on both backends."""

import os
from functools import partial

import pynvml
import pytest
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_gpustats._topics.gpu.driver.passes import FIRST_FULL_PASSES, PassSchedule
from tests.helpers import Fit, Model, loader
from tests.sim import driver as sim
from tests.sim.driver import uuid

EVERYTHING = {"stats": "all", "temperature": True, "fan_speed": True}


def last_of(run, label):
    prefix = f"{label}/"
    return {k.removeprefix(prefix): s[max(s)] for k, s in run.series.items() if k.startswith(prefix)}


def test_every_group_of_an_h100(gpu, driver):
    driver.set_card(2, power_share=0.25, heat_share=0.1)
    errors = {7: lambda: driver.set_card(2, ecc_corrected=10)}
    run = Fit(Model(forward=400, at=errors), monitor=EVERYTHING, devices=[2])
    assert last_of(run, "gpu2") == pytest.approx(
        {
            "util_pct": 82,
            "mem_used_mib": 12000,
            "mem_free_mib": 81559 - 480 - 12000,
            "mem_busy_pct": 32,
            "temp_c": 52,
            "mem_temp_c": 62,
            "power_w": 420,
            "power_throttled_pct": 25,
            "thermal_throttled_pct": 10,
            "torch_allocated_mib": 3000,
            "torch_reserved_mib": 5000,
            "torch_peak_mib": 4000,
            "sm_clock_mhz": 1950,
            "mem_clock_mhz": 2617,
            "ecc_corrected": 3,
            "ecc_uncorrected": 0,
            "sm_active_pct": 12 + pynvml.NVML_GPM_METRIC_SM_UTIL,
            "tensor_active_pct": 12 + pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
            "dram_active_pct": 12 + pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
            "pcie_tx_mibps": 12 + pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC,
            "pcie_rx_mibps": 12 + pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC,
            "nvlink_tx_mibps": 12 + pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC,
            "nvlink_rx_mibps": 12 + pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC,
        }
    )
    assert run.summary.energy_j == pytest.approx(420 * 8)
    assert not run.summary.gpus[0].energy_estimated
    assert driver.get("gpm_buffers") == 0


def test_the_defaults_chart_these_keys_and_say_nothing(gpu, said):
    run = Fit(Model(forward=400))
    card = "util_pct mem_used_mib mem_free_mib mem_busy_pct power_w power_throttled_pct thermal_throttled_pct"
    allocator = "torch_allocated_mib torch_reserved_mib torch_peak_mib"
    times = "step_ms data_ms transfer_ms forward_ms backward_ms optimizer_ms other_ms samples_per_s"
    assert set(run.series) == {
        "loss",
        "host/cpu_pct",
        "host/rss_mib",
        *(f"gpu0/{key}" for key in f"{card} {allocator}".split()),
        *(f"time/{key}" for key in f"{times} job_samples_per_s".split()),
    }
    assert said == []


def test_one_pass_for_each_interval_with_each_call_made_once(gpu, driver):
    Fit(Model(forward=400), monitor=EVERYTHING)
    passes = 4 + 2  # The log points, the baseline at the start, and the last energy reading.
    calls = driver.calls(0)
    assert calls.pop("fan") == calls.pop("gpm_support") == 1
    assert calls.pop("gpm_sample") == passes - 1  # The last comes within 1 s.
    assert set(calls.values()) == {passes}


@pytest.mark.slow
def test_counters_and_what_only_the_rules_need_are_read_once_a_second_in_a_fast_loop(gpu, driver):
    run = Fit(Model(forward=10), loader(500), monitor={"temperature": True})
    assert len(run.series["gpu0/temp_c"]) == 100
    calls = driver.calls(0)
    assert calls["utilization"] == 102
    # The baseline, the first 16 points, one for each later second, and the last reading.
    assert calls["sm_clock"] == calls["processes"] == calls["energy"] == 1 + 16 + 4 + 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["none", "lasting", "now and then"])
def test_counters_stay_right_in_a_fast_loop_whatever_another_sensor_does(gpu, driver, fault):
    def plant(step):
        fails = {"none": False, "lasting": step >= 150, "now and then": step % 50 < 5}[fault]
        driver.fail(0, utilization=sim.UNKNOWN if fails else 0)

    driver.set_card(0, power_share=0.25)
    run = Fit(Model(forward=10, at={step: partial(plant, step) for step in range(650)}), loader(650))
    throttled = run.series["gpu0/power_throttled_pct"]
    assert min(throttled) == 104
    assert len(throttled) == 6
    for x, pct in throttled.items():  # The counters advance in jumps of 0.1 s.
        assert (pct, run.series["gpu0/power_w"][x]) == pytest.approx((25, 400), rel=0.1)
    assert run.summary.energy_j == pytest.approx(400 * 6.5, abs=400 * 0.11)


@pytest.mark.slow
def test_energy_runs_to_the_end_of_a_fast_loop_without_a_report(gpu):
    run = Fit(Model(forward=10), loader(190), monitor={"report": False})
    assert run.summary.energy_j == pytest.approx(400 * 1.9, abs=400 * 0.11)


def test_a_pass_that_came_too_soon_for_a_rate_is_followed_by_another_full_one():
    schedule = PassSchedule()
    for _ in range(FIRST_FULL_PASSES + 1):
        schedule.note(brief=False, asked_at=0.0, answered_at=0.05)
    assert (schedule.is_brief(0.99), schedule.is_brief(1.0)) == (True, False)
    schedule.note(brief=False, asked_at=1.0, answered_at=1.01)
    assert not schedule.is_brief(1.05)
    schedule.note(brief=False, asked_at=1.05, answered_at=1.06)
    assert schedule.is_brief(1.1)


@pytest.mark.parametrize(("devices", "charted"), [("all", [0, 2, 3]), ([1], [])])
def test_a_card_that_gives_no_handle_is_told_of(gpu, driver, backend, said, devices, charted):
    driver.set_card(1, handle_error=sim.GPU_IS_LOST)
    run = Fit(monitor={"devices": devices, "backend": backend})
    assert [card for card in range(4) if f"gpu{card}/util_pct" in run.series] == charted
    (line,) = said
    assert "does not answer (the GPU is lost)" in line
    assert run.summary.not_measured


@pytest.mark.slow
def test_no_rate_spans_a_loss_between_two_readings_of_the_counters(gpu, driver):
    lost = {
        200: lambda: driver.set_card(0, error=pynvml.NVML_ERROR_GPU_IS_LOST),
        205: lambda: driver.set_card(0, error=0),
    }
    run = Fit(Model(forward=10, at=lost), loader(400))
    assert min(x for x in run.series["gpu0/power_throttled_pct"] if x >= 200) >= 305


def test_without_a_report_only_the_charted_is_read(gpu, driver):
    Fit(monitor={"stats": (), "memory_utilization": False, "report": False})
    assert driver.calls(0) == {"utilization": 5, "samples": 5}


def test_counter_figures_span_a_second_and_power_is_the_recent_reading_until_then(gpu, driver):
    driver.set_card(0, power_share=0.5)
    run = Fit(Model(forward=50), loader(41), monitor=EVERYTHING)
    # The host reaches a log point before the GPU ends its step: at 0.2 s, 0.45 s and so on.
    for key in ("power_throttled_pct", "sm_active_pct"):
        assert list(run.series[f"gpu0/{key}"]) == [24]
    assert run.series["gpu0/power_w"] == {**dict.fromkeys(range(4, 40, 5), 300), 24: pytest.approx(400)}


def test_both_backends_give_the_same_values(gpu, driver, smi):
    driver.set_card(0, power_share=0.25, heat_share=0.5, fan=44, mean_power=300)
    runs = [
        Fit(Model(forward=400), monitor={**EVERYTHING, "backend": name}) for name in ("nvml", "nvidia-smi")
    ]
    through_nvml, through_smi = (last_of(run, "gpu0") for run in runs)
    only_gpm = {key for key in through_nvml if key.endswith(("_active_pct", "_mibps"))}
    assert through_smi == pytest.approx({k: v for k, v in through_nvml.items() if k not in only_gpm})
    assert [run.summary.gpus[0].energy_estimated for run in runs] == [False, True]
    assert runs[1].summary.energy_j == pytest.approx(runs[0].summary.energy_j)


@pytest.mark.parametrize(
    ("mask", "order"),
    [("3,1", [3, 1]), (f"{uuid(2)[:12]},{uuid(0)[:12]}", [2, 0]), (None, [1, 3, 0, 2])],
    ids=["indices", "short UUIDs", "CUDA's own order"],
)
@pytest.mark.parametrize("device", [0, 1])
def test_the_trainers_card_is_found_by_uuid_and_no_other_is_read(gpu, driver, backend, mask, order, device):
    gpu.uuids = [uuid(card) for card in order]
    if mask:
        os.environ["CUDA_VISIBLE_DEVICES"] = mask
    run = Fit(monitor={"backend": backend}, devices=[device])
    assert {key: set(s.values()) for key, s in run.series.items() if "util_pct" in key} == {
        f"gpu{device}/util_pct": {80 + order[device]}
    }
    assert [card for card in range(4) if driver.calls(card)] == [order[device]]


@pytest.mark.parametrize("cuda_tells", [uuid(1, 2), uuid(1)], ids=["the slice", "the board"])
@pytest.mark.parametrize("length", [None, 12], ids=["whole mask", "short mask"])
def test_a_mig_slice_has_its_own_memory_and_its_boards_sensors(gpu, driver, backend, cuda_tells, length):
    driver.set_card(1, **sim.MIG)
    gpu.uuids = [cuda_tells]
    os.environ["CUDA_VISIBLE_DEVICES"] = uuid(1, 2)[:length]
    run = Fit(Model(forward=400), monitor={**EVERYTHING, "backend": backend})
    values = last_of(run, "gpu0")
    assert run.summary.gpus[0].uuid == uuid(1, 2)
    assert values["temp_c"] == 51
    assert "util_pct" not in values
    assert values.get("mem_used_mib") == (2000 if backend == "nvml" else None)
    assert values.get("sm_active_pct") == (11 + 2 + 2 if backend == "nvml" else None)


def test_an_unknown_slice_is_not_given_its_boards_memory(gpu, driver, backend):
    driver.set_card(0, **sim.MIG)
    values = last_of(Fit(monitor={"backend": backend, "temperature": True}), "gpu0")
    assert values["temp_c"] == 50
    assert "mem_used_mib" not in values


@pytest.mark.parametrize(
    ("profile", "absent"),
    [
        (sim.GEFORCE, {"mem_temp_c", "ecc_corrected", "sm_active_pct", "nvlink_rx_mibps"}),
        (sim.UNIFIED_MEMORY, {"mem_used_mib", "mem_free_mib", "fan_pct"}),
        ({"mem_temp": 0}, {"mem_temp_c"}),
    ],
    ids=["GeForce", "unified memory", "a hollow zero"],
)
def test_what_a_card_lacks_is_absent_and_said_once(gpu, driver, backend, said, profile, absent):
    driver.set_card(0, **profile)
    run = Fit(Model(forward=400), monitor={**EVERYTHING, "backend": backend})
    values = last_of(run, "gpu0")
    assert absent.isdisjoint(values)
    assert values["util_pct"] == 80
    (line,) = said
    assert all(key in line for key in absent)


def test_an_old_driver_is_read_through_the_calls_that_it_has(old_driver, cuda):
    values = last_of(Fit(Model(forward=400), monitor=EVERYTHING), "gpu0")
    assert (values["temp_c"], values["mem_used_mib"]) == (50, 10480)
    assert "sm_active_pct" not in values


@pytest.mark.parametrize(
    ("devices", "cards"),
    [
        ("3, 1", [1, 3]),
        ([uuid(2)], [2]),
        (uuid(2)[4:12], [2]),
        ([uuid(1)[:8].lower(), 1], [1]),
        ("all", [0, 1, 2, 3]),
    ],
)
def test_devices_chooses_cards_on_a_cpu_trainer(driver, clock, backend, devices, cards):
    run = Fit(monitor={"devices": devices, "backend": backend})
    assert {card: run.values(f"gpu{card}/util_pct") for card in cards} == {
        card: {80 + card} for card in cards
    }
    assert [card for card in range(4) if driver.calls(card)] == cards
    assert run.values("gpus/util_pct_max") == ({80 + max(cards)} if len(cards) > 1 else set())


def test_with_devices_the_allocator_goes_under_nvidia_smis_index(gpu):
    gpu.uuids = [uuid(3)]
    series = Fit(monitor={"devices": [0, 3]}).series
    assert [key for key in series if "allocated" in key] == ["gpu3/torch_allocated_mib"]


@pytest.mark.parametrize(
    ("cards", "per_device", "has_series"),
    [(8, None, True), (9, None, False), (9, True, True), (1, False, False)],
)
def test_per_device(driver, clock, cards, per_device, has_series):
    driver.set(cards=cards)
    run = Fit(monitor={"devices": "all", "per_device": per_device})
    assert ("gpu0/util_pct" in run.series) == has_series
    spread = [run.values(f"gpus/util_pct_{part}") for part in ("min", "mean", "max")]
    assert spread == [{80}, {80 + (cards - 1) / 2}, {79 + cards}]


@pytest.mark.parametrize("device", [7, "GPU-ffff", "GPU-a"])
def test_a_gpu_that_does_not_exist_is_an_error_that_lists_those_that_do(driver, clock, backend, device):
    run = Fit(monitor={"devices": [0, device], "backend": backend}, raises=MisconfigurationException)
    assert all(f"{card}: Simulated H100 ({uuid(card)})" in str(run.error) for card in range(4))
    assert run.trainer.global_step == 0


def test_the_users_nvml_reference_stays_open(gpu, driver):
    pynvml.nvmlInit()
    Fit()
    assert driver.references() == 1
    pynvml.nvmlShutdown()


def test_readings_return_after_someone_releases_our_reference(gpu):
    run = Fit(Model(forward=100, at={6: pynvml.nvmlShutdown}))
    assert list(run.series["gpu0/util_pct"]) == [4, 14, 19]
