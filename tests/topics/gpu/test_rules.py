"""An idle, hot, broken, shared or unused card, each beside a near miss."""

import os
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_gpustats._topics import accounting
from tests.helpers import loader
from tests.sim import driver as sim
from tests.topics.steady import assert_only, fit


@pytest.mark.parametrize(("util", "planted"), [(15, True), (85, False)])
def test_gpu_underused(gpu, driver, util, planted):
    driver.set_card(0, util=util)
    driver.set_card(1, util=0)  # Watched, but not the trainer's.
    if finding := assert_only(fit(monitor={"devices": [0, 1]}), "gpu_underused", planted):
        assert "15%" in finding.evidence
        assert "raise batch_size (now 4)" in finding.advice


def test_a_reading_that_the_hosts_lead_contradicts_is_not_called_healthy(gpu, driver):
    driver.set_card(0, util=55)
    assert fit().summary.verdict.startswith("not enough to tell: the GPU ran no kernel for 45% of the time")


def test_a_wait_in_nccl_is_never_counted_as_idle_for_sure_and_a_long_one_not_at_all(gpu, driver):
    driver.set_card(0, util=60)
    run = fit().summary
    steps = run.rank_zero.steady_steps
    working = {"forward": 0.5 * steps, "backward": 0.3 * steps}
    # Each step of a second waits for a fifth of it, and one step waits for ten minutes more.
    seconds = working | {"rank_wait": 0.2 * steps + 600}
    rank = replace(
        run.rank_zero,
        seconds=seconds,
        phases_ms={label: 1000 * span / steps for label, span in seconds.items()},
        stalled_s={"rank_wait": 600},
        restart_s=0.0,
        hooks_gpu_ms=0.0,
    )
    run = replace(run, ranks=(rank,), settings={**run.settings, "gpu_collectives": "nccl"})
    assert accounting.without_kernels_s(run, rank, working) == 0
    assert accounting.without_kernels_s(run, rank, working, at_most=True) == pytest.approx(0.4 * steps)


def test_low_utilization_for_want_of_batches_is_input_bound_alone(gpu, driver):
    driver.set_card(0, util=20)
    assert fit(load_ms=500).codes == ["input_bound"]


@pytest.mark.slow
@pytest.mark.parametrize("interruption", ["epochs", "validation", "checkpoints"])
def test_utilization_just_after_an_interruption_is_ignored(gpu, driver, interruption):
    driver.set_card(0, util=5)
    run = {
        "epochs": lambda: fit(data=loader(10), max_epochs=11),
        "validation": lambda: fit(val=loader(1), val_check_interval=10),
        "checkpoints": lambda: fit(ModelCheckpoint("saved", every_n_train_steps=10)),
    }[interruption]()
    assert run.summary.verdict.startswith("not enough to tell: utilization was only 5%")
    assert "utilization in steady steps" in run.summary.not_measured


def test_100_steps_at_the_default_interval_show_an_underused_gpu(gpu, driver):
    driver.set_card(0, util=5)
    assert fit(log_every_n_steps=50).codes == ["gpu_underused"]


def test_two_plain_readings_do_not_stand_for_all_of_a_long_step(gpu, driver):
    driver.set_card(0, util=0, buffered=0)
    verdict = fit(model={"forward": 12000, "optimizer": 1200}, log_every_n_steps=50).summary.verdict
    assert verdict.startswith("not enough to tell: utilization was only 0%, but was read too seldom")


@pytest.mark.parametrize(
    ("card", "code"),
    [
        ({"heat_share": 0.9, "sm_clock": 1200, "temp": 88}, "thermal_throttling"),
        ({"reasons": 0x40, "sm_clock": 600}, "thermal_throttling"),
        ({"heat_share": 0.9, "sm_clock": 1900}, None),
        ({"power_share": 1, "sm_clock": 900}, "power_throttling"),
        ({"power_share": 1, "sm_clock": 1500, "limit": 350}, "power_throttling"),
        ({"power_share": 1, "reasons": 0x4, "sm_clock": 1500}, None),
        ({"power_share": 1, "sm_clock": 900, "limit": 70, "default_limit": 70}, None),
        ({"reasons": 0x4, "sm_clock": 300, "util": 45}, None),
    ],
    ids=["hot", "hardware slowdown", "warm", "starved", "cap lowered", "at its cap", "a T4", "resting"],
)
def test_throttling(gpu, driver, backend, said, card, code):
    driver.set_card(0, **card)
    run = fit(monitor={"backend": backend})
    assert run.codes == [code] * bool(code)
    if code:
        assert f"{card['sm_clock']} of 1980 MHz" in run.finding(code).evidence


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ecc_uncorrected": 3}, "2 uncorrected"),
        ({"error": sim.GPU_IS_LOST}, "lost gpu0"),
        ({"ecc_corrected": 90}, ""),
    ],
)
def test_gpu_fault(gpu, driver, change, words):
    run = fit(model={"at": {50: lambda: driver.set_card(0, **change)}})
    if finding := assert_only(run, "gpu_fault", bool(words)):
        assert words in finding.evidence


@pytest.mark.parametrize(
    ("ours", "others", "planted"),
    [
        (None, {7: 20000}, True),
        (1, {7: 20000}, True),
        (1, {}, False),
        (None, {7: 30}, False),
    ],
    ids=["a neighbour", "a neighbour seen from a container", "only a strange PID", "a small helper"],
)
def test_gpu_shared(gpu, driver, ours, others, planted):
    driver.set_processes(0, {ours or os.getpid(): 5600, **others})
    if finding := assert_only(fit(), "gpu_shared", planted):
        assert "1 other process held" in finding.evidence


@pytest.mark.parametrize(
    ("torch_cuda", "mask", "why"),
    [
        (None, None, "CPU-only build"),
        ("12.8", "", "CUDA_VISIBLE_DEVICES='' hides every GPU"),
        ("12.8", "0,0", "hides every GPU"),
        ("14.0", None, "too old"),
        ("12.8", "1", "accelerator is 'cpu'"),
    ],
)
def test_gpu_not_used_warns_at_the_start_and_says_why(
    driver, clock, said, monkeypatch, torch_cuda, mask, why
):
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    if mask is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = mask
    heard = []
    run = fit(model={"at": {0: lambda: heard.extend(said)}})
    assert why in assert_only(run, "gpu_not_used", True).evidence
    assert heard == said
    assert len([line for line in said if why in line]) == 1
    assert not any(driver.calls(card) for card in range(4))


@pytest.mark.slow
@pytest.mark.parametrize("mask", ["3", sim.uuid(1)])
@pytest.mark.parametrize("devices", [None, [0], "all"])
def test_gpu_not_used_counts_lost_and_unread_cards_too(driver, clock, monkeypatch, mask, devices):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    driver.set_card(1, handle_error=sim.GPU_IS_LOST)
    os.environ["CUDA_VISIBLE_DEVICES"] = mask
    evidence = fit(monitor={"devices": devices}).finding("gpu_not_used").evidence
    assert "has 4 GPUs" in evidence
    assert "hides" not in evidence


@pytest.mark.parametrize(("request_", "planted"), [({"SLURM_GPUS": "a100:2"}, True), ({}, False)])
def test_gpu_not_used_where_the_job_asked_for_one(clock, request_, planted):
    os.environ.update(SLURM_JOB_ID="77", **request_)
    if finding := assert_only(fit(), "gpu_not_used", planted):
        assert "job 77 asked for 2 GPUs" in finding.evidence


@pytest.mark.parametrize(
    ("capability", "architectures", "planted"),
    [
        ((12, 0), "sm_80 sm_90", True),
        ((12, 0), "sm_80 sm_90 compute_90", False),
        ((12, 0), "sm_90a compute_90a", True),
        ((7, 0), "sm_75 sm_80 compute_120", True),
        ((8, 9), "sm_80 sm_86", False),
        ((8, 7), "sm_80 sm_86", True),
        ((10, 3), "sm_100f", False),
        ((9, 0), "", False),
    ],
)
def test_gpu_unsupported(gpu, said, capability, architectures, planted):
    gpu.capability, gpu.architectures = capability, architectures.split()
    assert_only(fit(), "gpu_unsupported", planted)
    assert len(said) == planted
