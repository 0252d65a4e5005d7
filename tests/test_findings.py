"""Each cause planted in a real Trainer, beside a near miss that must stay silent."""

import os
import time

import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lightning_gpustats._util.host import usable_cores
from tests.helpers import Fit, Model, Rows, SlowDisk, host_work, loader, wait_for_device
from tests.sim import driver as sim

HEALTHY = "no bottleneck found"


def fit(*callbacks, load_ms=0, model=None, data=None, **options):
    """103 steps of 100 ms on the GPU: 100 steady ones."""
    times = {"forward": 30, "backward": 60, "optimizer": 10, **(model or {})}
    data = loader(103, load_ms) if data is None else data
    return Fit(Model(**times), data, *callbacks, **options)


def assert_only(run, code, planted):
    assert (run.codes, run.summary.verdict) == (([code], code) if planted else ([], HEALTHY))
    return run.finding(code) if planted else None


def test_a_healthy_run_has_no_findings(gpu, said):
    run = fit(ModelCheckpoint("saved"), load_ms=80, model={"validation": 30}, val=loader(5))
    assert (run.summary.verdict, run.codes, said, run.summary.not_measured) == (HEALTHY, [], [], ())


def test_lightnings_own_small_costs_are_no_finding_in_a_toy(clock):
    toy = {"forward": 0.3, "backward": 0.3, "optimizer": 0.1}
    assert fit(Slow(0.4), load_ms=0.4, model=toy).summary.verdict == HEALTHY


def test_too_few_steps_are_not_enough_to_tell(gpu):
    run = fit(data=loader(20, 500))
    assert (run.summary.verdict, run.codes) == ("not enough to tell: 17 steady steps, and 50 are needed", [])


@pytest.mark.parametrize(
    ("steps", "each", "verdict"),
    [
        (8, 10, "input_bound"),
        (
            8,
            8,
            "not enough to tell: 5 steady steps of 40 batches in all, and 5 steps of 50 in all are needed",
        ),
        (
            7,
            16,
            "not enough to tell: 4 steady steps of 64 batches in all, and 5 steps of 50 in all are needed",
        ),
    ],
)
def test_under_accumulation_batches_are_the_evidence(clock, steps, each, verdict):
    run = Fit(Model(forward=20), loader(steps * each, 20), accumulate_grad_batches=each)
    assert run.summary.verdict == verdict


def test_a_few_long_steps_are_enough(gpu):
    assert fit(data=loader(20, 5000)).codes == ["input_bound"]


def test_time_that_no_hook_shows_is_not_called_healthy(clock):
    class Hidden(Model):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: host_work(100) or 1)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    verdict = Fit(Hidden(forward=100), loader(103)).summary.verdict
    assert verdict == "not enough to tell: 50% of the time lies outside every known phase"


@pytest.mark.parametrize(("load_ms", "planted"), [(200, True), (115, False)])
def test_input_bound(gpu, load_ms, planted):
    if finding := assert_only(fit(load_ms=load_ms), "input_bound", planted):
        assert finding.lost_s == pytest.approx(10)
        assert "100 ms of each 200 ms step" in finding.evidence
        assert (
            finding.advice
            == f"num_workers=0, and this process may use {usable_cores():g} cores: raise num_workers."
        )


def test_one_slow_first_fetch_is_not_input_bound(gpu):
    assert fit(load_ms=lambda batch: 4000 * (batch == 0)).summary.verdict == HEALTHY


def test_input_bound_by_restarts_advises_persistent_workers(clock):
    class Restarting(DataLoader):
        def __iter__(self):
            host_work(1000)
            return iter([torch.ones(4, 2)] * 10)

    run = fit(data=Restarting(Rows(10, 0), 4, num_workers=2), max_epochs=11)
    assert "persistent_workers=True" in assert_only(run, "input_bound", True).advice


@pytest.mark.parametrize(("ms", "planted"), [(60, True), (15, False)])
def test_transfer_bound(gpu, ms, planted):
    if finding := assert_only(fit(model={"transfer": ms}), "transfer_bound", planted):
        assert finding.lost_s == pytest.approx(6)
        assert "pin_memory=False" in finding.advice


@pytest.mark.parametrize(("ms", "planted"), [(400, True), (15, False)])
def test_validation_heavy(gpu, ms, planted):
    run = fit(model={"validation": ms}, val=loader(10), val_check_interval=10)
    if finding := assert_only(run, "validation_heavy", planted):
        assert finding.lost_s == pytest.approx(40)
        assert "80%" in finding.evidence
        assert "val_check_interval=10" in finding.advice


@pytest.mark.parametrize(("every", "planted"), [(5, True), (50, False)])
def test_checkpoint_heavy(gpu, every, planted):
    run = fit(ModelCheckpoint("saved", every_n_train_steps=every), plugins=[SlowDisk()])
    if finding := assert_only(run, "checkpoint_heavy", planted):
        assert finding.lost_s == pytest.approx(20 * 0.4 + 19 * 0.1)
        assert "every_n_train_steps=5" in finding.advice


class Slow(Callback):
    def __init__(self, ms):
        self.ms = ms

    def on_train_batch_end(self, *args):
        wait_for_device()
        host_work(self.ms)


@pytest.mark.parametrize(("ms", "planted"), [(50, True), (15, False)])
def test_callback_heavy_names_the_callback(gpu, ms, planted):
    if finding := assert_only(fit(Slow(ms)), "callback_heavy", planted):
        assert finding.lost_s == pytest.approx(5, abs=0.06)
        assert "Slow" in finding.evidence


def test_callback_heavy_names_the_logger(gpu):
    class Remote(CSVLogger):
        def save(self):
            wait_for_device()
            host_work(500)

    finding = assert_only(fit(logger=Remote("logs")), "callback_heavy", True)
    assert finding.advice == "log_every_n_steps=5: raise it, or send less to Remote."


@pytest.mark.parametrize(("ms", "planted"), [(20000, True), (3000, False)])
def test_slow_start(gpu, ms, planted):
    if finding := assert_only(fit(model={"at": {0: lambda: host_work(ms)}}), "slow_start", planted):
        assert finding.lost_s == pytest.approx(20)
        assert "paid once" in finding.advice


@pytest.mark.parametrize(("util", "planted"), [(15, True), (55, False)])
def test_gpu_underused(gpu, driver, util, planted):
    driver.set_card(0, util=util)
    driver.set_card(1, util=0)  # Watched, but not the trainer's.
    if finding := assert_only(fit(monitor={"devices": [0, 1]}), "gpu_underused", planted):
        assert "15%" in finding.evidence
        assert "batch_size=4" in finding.advice


def test_low_utilization_for_want_of_batches_is_input_bound_alone(gpu, driver):
    driver.set_card(0, util=20)
    assert fit(load_ms=500).codes == ["input_bound"]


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


def test_a_reading_at_the_end_of_a_long_step_does_not_stand_for_all_of_it(gpu, driver):
    driver.set_card(0, util=0)
    assert fit(model={"forward": 12000, "optimizer": 1200}).summary.verdict.endswith(
        "at the ends of long steps"
    )


def test_a_slow_only_batch_is_not_blamed_on_restarts(clock):
    assert "raise num_workers" in fit(data=loader(1, 500), max_epochs=60).finding("input_bound").advice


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
    if finding := assert_only(fit(monitor={"backend": backend}), code, bool(code)):
        assert f"{card['sm_clock']} of 1980 MHz" in finding.evidence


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


@pytest.mark.parametrize("code", ["thermal_throttling", "gpu_fault", "memory_growth"])
def test_a_grave_finding_warns_once_while_the_run_goes_on(gpu, driver, said, code):
    plant = {
        "thermal_throttling": lambda: driver.set_card(0, heat_share=1, sm_clock=700),
        "gpu_fault": lambda: driver.set_card(0, ecc_uncorrected=3),
        "memory_growth": lambda: setattr(gpu, "allocated_mib", gpu.allocated_mib + 10),
    }[code]
    heard = []

    class Listening(Callback):
        def on_train_batch_end(self, *args):
            time.sleep(0.005)  # The rules run on another thread.
            heard[:] = said

    fit(Listening(), data=loader(400), model={"at": dict.fromkeys(range(400), plant)})
    assert len(heard) == len(said) == 1
    assert code in said[0]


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


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("saver", "steps", "never"),
    [
        (list, 90, True),
        (lambda: [ModelCheckpoint("saved", every_n_train_steps=60)], 30, False),
        (lambda: [ModelCheckpoint("saved", every_n_train_steps=85)], 5, False),
        (lambda: [OnExceptionCheckpoint("saved")], 0, False),
    ],
    ids=["never saved", "long ago", "just now", "on the exception"],
)
@pytest.mark.parametrize("error", [SystemExit, ValueError])
def test_unsaved_progress(gpu, saver, steps, never, error):
    run = fit(*saver(), model={"at": {90: raising(error)}}, raises=error)
    assert run.saved["unsaved"] == {
        "steps": steps,
        "wall_s": pytest.approx(steps / 10, abs=0.11),
        "never_saved": never,
    }
    if finding := assert_only(run, "unsaved_progress", steps > 5):
        assert f"{steps} steps" in finding.evidence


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


def test_findings_come_gravest_first(gpu, driver):
    driver.set_card(0, util=80, heat_share=1, sm_clock=900)
    run = fit(load_ms=300, model={"validation": 4000}, val=loader(10))
    assert run.codes == ["thermal_throttling", "validation_heavy", "input_bound"]
