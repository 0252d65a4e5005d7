"""Slow loading, copying and validation in a real Trainer, each beside a near miss."""

import re

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from tests.helpers import Fit, Model, Rows, host_work, loader
from tests.planted import Images, assert_names
from tests.topics.steady import HEALTHY, assert_only, fit


@pytest.mark.parametrize(("load_ms", "planted"), [(200, True), (115, False)])
def test_input_bound(gpu, load_ms, planted):
    if finding := assert_only(fit(load_ms=load_ms), "input_bound", planted):
        assert finding.lost_s == pytest.approx(10)
        assert "100 ms of each 200 ms step" in finding.evidence
        assert re.fullmatch(r"Set num_workers=\d+ \(now 0\). That should save about 10.0 s.", finding.advice)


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
        assert "Set pin_memory=True" in finding.advice


@pytest.mark.parametrize(("ms", "planted"), [(400, True), (15, False)])
def test_validation_heavy(gpu, ms, planted):
    run = fit(model={"validation": ms}, val=loader(10), val_check_interval=10)
    if finding := assert_only(run, "validation_heavy", planted):
        assert finding.lost_s == pytest.approx(40)
        assert "80%" in finding.evidence
        assert "val_check_interval=10" in finding.advice


def test_a_slow_only_batch_is_not_blamed_on_restarts(clock):
    assert "Set num_workers=" in fit(data=loader(1, 500), max_epochs=60).finding("input_bound").advice


def test_the_slow_one_of_several_loaders_is_named_with_its_own_settings(sampled):
    class OfTwo(Model):
        def loss(self, batch):
            return super().loss(batch["fast"])

    loaders = {"fast": loader(56, num_workers=2), "slow": DataLoader(Images(56, 60))}
    finding = Fit(OfTwo(), CombinedLoader(loaders)).finding("input_bound")
    assert finding.advice.endswith("(now 0) for the training loader (Images, 2 of 2).")
    assert_names(finding.where, Images, "decode")


def test_work_in_the_training_process_is_not_cured_by_workers(sampled):
    class Augmenting(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            host_work(15)  # augmenting
            return batch

    finding = Fit(Augmenting(), loader(60)).finding("input_bound")
    assert_names(finding.where, Augmenting, "augmenting")
    assert "Set num_workers=" not in finding.advice


class Stream(IterableDataset):
    def __iter__(self):
        return (host_work(10) or torch.rand(4, 2) for _ in range(60))


def test_a_stream_is_not_told_to_set_workers(clock):
    stream, rows = (
        Fit(Model(), data).finding("input_bound") for data in (DataLoader(Stream(), None), loader(60, 10))
    )
    assert ("num_workers" in rows.advice, "num_workers" in stream.advice) == (True, False)
    assert "repeat" in stream.evidence


class Bucketing:
    def __len__(self):
        return 15

    def __iter__(self):
        host_work(250)  # sorting
        return iter([range(4)] * 15)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_a_slow_sampler_is_not_cured_by_workers(sampled, options):
    data = DataLoader(Rows(1, 0), batch_sampler=Bucketing(), **options)
    finding = Fit(Model(forward=5), data, max_epochs=5).finding("input_bound")
    assert_names(finding.where, Bucketing, "sorting")
    assert finding.advice.startswith("Make the sampler cheaper")


class QuickBucketing(Bucketing):
    def __iter__(self):
        host_work(10)
        return iter([range(4)] * 15)


@pytest.mark.parametrize("load_ms", [0, 20], ids=["healthy", "slow samples"])
def test_a_quick_sampler_is_not_blamed(sampled, load_ms):
    data = DataLoader(Rows(1, load_ms), batch_sampler=QuickBucketing())
    run = Fit(Model(forward=20), data, max_epochs=4)
    assert run.codes == ["input_bound"] * bool(load_ms)
    if load_ms:
        assert run.finding("input_bound").advice.startswith("Set num_workers=")
