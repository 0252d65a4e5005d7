"""Slow callbacks, checkpoints and starts, and unsaved work, each beside a near miss."""

from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch.utils.data import DataLoader, IterableDataset

from tests.helpers import Fit, Model, SlowDisk, host_work, loader, wait_for_device
from tests.judging import judge
from tests.topics.steady import Slow, assert_only, fit


@pytest.mark.parametrize(("every", "planted"), [(5, True), (50, False)])
def test_checkpoint_heavy(gpu, every, planted):
    run = fit(ModelCheckpoint("saved", every_n_train_steps=every), plugins=[SlowDisk()])
    if finding := assert_only(run, "checkpoint_heavy", planted):
        assert finding.lost_s == pytest.approx(21 * 0.4 + 20 * 0.1)
        assert "every_n_train_steps=5" in finding.advice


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
    assert finding.advice == "Raise log_every_n_steps (now 5), or send less to Remote."


@pytest.mark.parametrize(("ms", "planted"), [(20000, True), (3000, False)])
def test_slow_start(gpu, ms, planted):
    if finding := assert_only(fit(model={"at": {0: lambda: host_work(ms)}}), "slow_start", planted):
        assert finding.lost_s == pytest.approx(20)
        assert "paid once" in finding.advice


@pytest.mark.parametrize(("share", "planted"), [(0.22, True), (0.18, False)])
def test_a_start_is_slow_at_the_share_that_rules_out_health(gpu, share, planted):
    steps_ms = 106 * 300
    start_ms = steps_ms * share / (1 - share)
    run = fit(model={"backward": 260, "at": {0: lambda: host_work(start_ms)}})
    assert_only(run, "slow_start", planted)


def test_a_long_suspension_does_not_hide_a_slow_start(gpu):
    summary = fit(model={"at": {0: lambda: host_work(20_000)}}).summary
    ranks = (replace(summary.rank_zero, suspended_s=1000.0),)
    suspended = judge(replace(summary, wall_s=summary.wall_s + 1000, ranks=ranks))
    assert [each.evidence for each in suspended.findings] == [summary.findings[0].evidence]


@pytest.mark.slow
def test_a_slow_start_in_a_loader_without_workers_is_not_told_to_use_fewer(sampled):
    class Replaying(IterableDataset):
        def __iter__(self):
            host_work(20_000)
            yield from torch.ones(106, 2)

    finding = fit(data=DataLoader(Replaying())).finding("slow_start")
    assert "starting a loader" in finding.evidence
    assert finding.advice.startswith("Load less before the first step")


def test_a_start_of_a_few_seconds_is_slow_only_in_a_loader_without_workers(sampled):
    class Starting(IterableDataset):
        def __iter__(self):
            host_work(4600)
            yield from torch.ones(106, 2)

    summary = fit(data=DataLoader(Starting())).summary
    own = summary.rank_zero
    loaders = tuple(replace(each, settings={**each.settings, "num_workers": 1}) for each in own.loaders)
    with_workers = judge(replace(summary, ranks=(replace(own, loaders=loaders),)))
    assert (summary.verdict, with_workers.findings) == ("slow_start", ())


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
        "last_saved_step": None if never else 89 - steps,
    }
    assert run.codes == ["crash"] * (error is ValueError) + ["unsaved_progress"] * (steps > 5)
    assert steps <= 5 or f"{steps} steps" in run.finding("unsaved_progress").evidence


class Remote(CSVLogger):
    def save(self):
        wait_for_device()
        host_work(500)


class LoggingEpochs(Model):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss


def test_a_logger_that_is_slow_at_each_short_epochs_end(clock):
    def fit(batches):
        options = {"max_epochs": 120 // batches, "logger": Remote("logs"), "log_every_n_steps": 50}
        return Fit(LoggingEpochs(forward=100), loader(batches), **options)

    advice = fit(6).finding("callback_heavy").advice
    assert advice.startswith("Make epochs longer")
    assert "log_every_n_steps" not in advice
    assert fit(60).codes == []


def test_only_saving_counts_as_a_checkpoint(clock):
    class Deliberating(ModelCheckpoint):
        def on_train_epoch_end(self, *args):
            host_work(2000)
            super().on_train_epoch_end(*args)

    run = Fit(Model(forward=100), loader(20), Deliberating("saved"), max_epochs=4)
    assert run.codes == ["callback_heavy"]
    assert run.summary.budget_s["checkpoint"] == 0


def test_advice_does_not_propose_what_is_set(clock):
    class StillSlow(AsyncCheckpointIO):
        save_checkpoint = remove_checkpoint = staticmethod(lambda *args, **kwargs: host_work(400))

    def advice(plugin):
        saver = ModelCheckpoint("saved", every_n_train_steps=5)
        return Fit(Model(forward=100), loader(60), saver, plugins=[plugin]).finding("checkpoint_heavy").advice

    assert "AsyncCheckpointIO" in advice(SlowDisk())
    assert "AsyncCheckpointIO" not in advice(StillSlow())


def test_a_save_that_cannot_be_seen_is_not_denied(gpu):
    finding = fit(model={"at": {90: raising(ValueError)}}, raises=ValueError).finding("unsaved_progress")
    assert finding.evidence.startswith("The monitor saw no checkpoint")
    assert "Unless you saved in another way" in finding.evidence


def test_the_verdict_is_the_same_without_a_logger(clock):
    class Plotting(Callback):
        def on_validation_epoch_end(self, *args):
            host_work(3000)

    def codes(**options):
        return Fit(Model(forward=100), loader(30), Plotting(), val=loader(2), max_epochs=4, **options).codes

    assert codes() == codes(logger=False) == ["validation_heavy"]
