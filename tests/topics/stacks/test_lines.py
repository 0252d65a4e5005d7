"""Findings name the line."""

import threading
import time
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.utils.data import DataLoader

from lightning_gpustats._private_api import stack_copy
from tests.helpers import Fit, Model, host_work, loader, wait_for_device, wait_until
from tests.planted import Images, assert_names, line_of

AS_USERS_RUN = {"enable_progress_bar": True, "enable_checkpointing": True, "log_every_n_steps": 50}


class Reporter(Callback):
    def on_train_batch_end(self, *args):
        wait_for_device()  # waits
        host_work(40)  # works


def test_on_a_gpu_the_line_that_only_waits_for_it_is_not_blamed_but_is_mentioned(gpu, sampled):
    finding = Fit(Model(forward=30, pinned=True), loader(60), Reporter()).finding("callback_heavy")
    assert assert_names(finding.where, Reporter, "works").share > 0.99
    sync = f"{Path(__file__).name}:{line_of(Reporter, 'waits')}"
    assert f"{sync}, so this work cannot run while the GPU computes" in finding.evidence


@pytest.mark.slow
@pytest.mark.parametrize("waits", [True, False])
def test_a_wait_for_the_gpu_that_exposes_the_loader(gpu, sampled, waits):
    class Logging(Model):
        def on_train_batch_end(self, *args):
            waits and wait_for_device()

    run = Fit(Logging(forward=25, pinned=not waits), DataLoader(Images(60, 15)))
    assert run.codes == ["input_bound"] * waits
    if waits:
        assert "cannot run while the GPU computes" in run.finding("input_bound").evidence
        assert_names(run.finding("input_bound").where, Images, "decode")


class Launching(Model):
    def loss(self, batch):
        host_work(30)  # on the host
        return super().loss(batch)


def test_an_idle_gpu_has_its_line(gpu, sampled, driver):
    driver.set_card(0, util=5)
    assert_names(Fit(Launching(), loader(75)).finding("gpu_underused").where, Launching, "on the host")


def test_a_healthy_run_on_the_cpu_blames_no_line(sampled, capsys):
    summary = Fit(Model(forward=30), loader(60), **AS_USERS_RUN).summary
    assert (summary.verdict, summary.findings, summary.seen_where) == ("no bottleneck found", (), ())
    assert "no bottleneck found. The model's own work takes 100%" in capsys.readouterr().out


def test_a_healthy_run_on_a_gpu_says_that_it_was_the_limit(gpu):
    summary = Fit(Model(forward=100), loader(60)).summary
    assert summary.seen.startswith("The GPU was the limit: it did the model's own work for 80%")
    assert summary.seen_where == ()


def test_a_slow_checkpoint_has_its_line(sampled):
    class FarDisk(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            host_work(150)  # far
            super().save_checkpoint(*args, **kwargs)

    run = Fit(
        Model(forward=5), loader(60), ModelCheckpoint("saved", every_n_train_steps=10), plugins=[FarDisk()]
    )
    assert_names(run.finding("checkpoint_heavy").where, FarDisk, "far")


@pytest.mark.parametrize(("ms", "is_slow"), [(3000, True), (700, False)])
def test_a_slow_start_names_the_line_and_what_it_was_for(sampled, ms, is_slow):
    class Verbose(CSVLogger):
        def log_hyperparams(self, params):
            host_work(ms)  # writing

    model = Model(forward=10)
    model._log_hyperparams = True
    model.hparams["vocabulary"] = ["a"]
    model._hparams_initial = model.hparams
    run = Fit(model, loader(60), logger=Verbose("logs"))
    assert ("slow_start" in run.codes) == is_slow
    if is_slow:
        finding = run.finding("slow_start")
        assert_names(finding.where, Verbose, "writing")
        assert "save_hyperparameters(ignore=" in finding.advice


@pytest.mark.slow
def test_a_line_on_autograds_thread_is_named(live_gpu):
    def slow_hook(gradient):
        time.sleep(0.03)  # in backward

    class Hooked(Model):
        def loss(self, batch):
            loss = super().loss(batch)
            loss.register_hook(slow_hook)
            return loss

    hotspots = Fit(Hooked(), loader(60)).summary.rank_zero.hotspots
    longest = max((spot for spot in hotspots if spot.label == "backward"), key=lambda spot: spot.seconds)
    assert (longest.function, longest.line) == ("slow_hook", line_of(slow_hook, "in backward"))


def test_a_stalls_line_is_not_blamed_again_for_the_steady_wait(sampled):
    def load(batch):
        if batch in (30, 60):
            host_work(2000)  # stalls
        host_work(10)  # always

    run = Fit(Model(forward=20), loader(90, load))
    assert_names(run.finding("stalls").where, load, "stalls")
    assert assert_names(run.finding("input_bound").where, load, "always").share > 0.99


def test_nor_does_a_stall_swell_the_steady_work_outside_torch(sampled):
    class Stalling(Model):
        def loss(self, batch):
            host_work(3000 if self.global_step == 50 else 0)
            host_work(10)  # always
            return super().loss(batch)

    finding = Fit(Stalling(forward=20), loader(103)).finding("host_work")
    assert finding.lost_s == pytest.approx(1.0, rel=0.15)
    assert assert_names(finding.where, Stalling, "always").share > 0.99


def test_autograds_thread_may_have_the_id_of_a_native_thread_that_an_earlier_run_met():
    """The system decides when an id is used again, so one thread plays both."""
    is_over = threading.Event()

    def hook():
        is_over.wait()

    thread = threading.Thread(target=hook, name="Dummy-1")
    thread.start()
    try:
        wait_until(lambda: any(frame.function == "hook" for frame in stack_copy.of_thread(thread.ident)))
        stack_copy.note_foreign_threads()
        thread.name = "not native for now"
        stack_copy.note_foreign_threads()
        thread.name = "pt_autograd_0"
        assert "hook" in [frame.function for frame in stack_copy._of_backward()]
    finally:
        is_over.set()
        thread.join()
