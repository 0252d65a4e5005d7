"""Slow metrics, and reductions in every step."""

import re

import pytest
import torch
from torchmetrics import MeanMetric
from torchmetrics.classification import BinaryAccuracy, BinaryAveragePrecision

from tests.helpers import BATCH_SIZE, Fit, Model, host_work, loader
from tests.planted import assert_names


class Costly(MeanMetric):
    seconds = 0.0

    def compute(self):
        host_work(1000 * self.seconds)  # computing
        return super().compute()


class Scored(Model):
    def __init__(self, seconds):
        super().__init__(forward=10)
        self.score = Costly()
        self.score.seconds = seconds

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.score.update(loss.detach())
        self.log("score", self.score, on_step=False, on_epoch=True)
        return loss


@pytest.mark.parametrize(("seconds", "bar"), [(0.4, True), (0.4, False), (0.0, True)])
def test_a_slow_metric_is_named_and_not_whoever_asked_for_it(sampled, seconds, bar):
    run = Fit(Scored(seconds), loader(20), max_epochs=4, enable_progress_bar=bar, enable_checkpointing=True)
    assert ("metrics_heavy" in run.codes) == bool(seconds)
    if seconds:
        assert run.codes == ["metrics_heavy"]
        assert "score.compute()" in run.finding("metrics_heavy").evidence
        assert_names(run.finding("metrics_heavy").where, Costly, "computing")
        assert "thresholds" not in run.finding("metrics_heavy").advice  # It has no such argument.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slow", "options", "advised"),
    [
        ("compute", {}, "thresholds"),
        ("compute", {"thresholds": 10}, None),
        ("update", {}, "validate_args"),
        ("update", {"validate_args": False}, None),
    ],
)
def test_a_metrics_cheaper_argument_is_advised_only_where_it_is_not_set(sampled, slow, options, advised):
    class Area(BinaryAveragePrecision):
        def update(self, *arguments):
            host_work(10 * (slow == "update"))
            super().update(*arguments)

        def compute(self):
            host_work(10 * (slow == "compute"))
            return super().compute()

    class Scoring(Model):
        def training_step(self, batch, batch_idx):
            self.area.update(torch.rand(2), torch.tensor([0, 1]))
            self.area.compute()
            return super().training_step(batch, batch_idx)

    model = Scoring()
    model.area = Area(**options)
    finding = Fit(model, loader(80)).finding("metrics_heavy")
    assert f"area.{slow}()" in finding.evidence
    assert re.findall(r"(\w+)=", finding.advice) == ([advised] if advised else [])


class Syncing(Model):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        for name in "abc":
            self.log(name, loss, on_step=self.on_step, on_epoch=not self.on_step, sync_dist=True)  # reducing
        return loss


@pytest.mark.slow
@pytest.mark.parametrize("on_step", [True, False])
def test_a_reduction_in_every_step(sampled, monkeypatch, on_step):
    reduce = torch.distributed.all_reduce
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *a, **kw: host_work(4) or reduce(*a, **kw))
    model = Syncing(forward=10)
    model.on_step = on_step
    run = Fit(model, loader(120), strategy="ddp_fork", devices=2)
    assert ("metrics_heavy" in run.codes) == on_step
    if on_step:
        assert "sync_dist=True" in run.finding("metrics_heavy").evidence
        assert_names(run.finding("metrics_heavy").where, Syncing, "reducing")


@pytest.mark.slow
def test_a_metrics_wait_for_the_gpu_is_not_its_cost(sampled, gpu, driver):
    class Scored(Model):
        def __init__(self):
            super().__init__(forward=25)
            self.accuracy = BinaryAccuracy()

        def loss(self, batch):
            loss = super().loss(batch)
            labels = torch.ones(BATCH_SIZE, dtype=torch.long, device=self.device)
            self.accuracy.update(labels, labels)
            return loss

    driver.set_card(0, busy_util=100)
    run = Fit(Scored(), loader(120, 20))
    assert run.codes == ["input_bound"]
    assert [spot for spot in run.summary.rank_zero.hotspots if spot.activity.startswith("metric")]
