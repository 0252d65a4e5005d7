"""A loss that stays NaN, and its nearest healthy runs."""

import itertools
import math

import pytest
import torch

from lightning_gpustats import watch
from tests.cli.jobs import command
from tests.helpers import Fit, Model, TwoOptimizers, loader


def diverging(kind, is_bad, value=math.nan):
    class Diverging(kind):
        def loss(self, batch):
            # A constant leaves the gradients alone, so a later step can be finite again.
            return super().loss(batch) + (value if is_bad(self.trainer.fit_loop.total_batch_idx) else 0.0)

    return Diverging(forward=10)


@pytest.mark.parametrize("kind", [Model, TwoOptimizers])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_loss_that_stays_so_is_the_verdict(clock, kind, value):
    run = Fit(diverging(kind, lambda step: step >= 100, value), loader(200))
    loss = run.summary.rank_zero.non_finite_loss
    assert run.summary.verdict == "nan_loss"
    assert loss.last_finite_step < 100 <= loss.since_step == run.finding("nan_loss").step <= 126
    assert run.finding("nan_loss").lost_s == pytest.approx(
        run.summary.wall_s * (200 - loss.since_step) / 200, 0.05
    )


@pytest.mark.parametrize(
    "is_bad",
    [lambda step: step == 5, lambda step: step % 3, lambda step: 4 <= step < 20],
    ids=["one", "most", "a few in a row"],
)
def test_overflows_and_batches_without_labels_are_none(clock, is_bad):
    summary = Fit(diverging(Model, is_bad), loader(200)).summary
    assert (summary.findings, summary.warnings) == ((), ())


def test_a_real_divergence_in_a_plain_loop_is_warned_of_while_it_runs(said):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e4)
    with watch() as monitor:
        for batch in monitor.batches(loader(1_000_000)):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            if any("nan_loss" in line for line in said):
                break
    assert monitor.summary.verdict == "nan_loss"
    assert monitor.summary.findings[0].step < 20


def test_a_loss_that_came_back_is_still_in_the_report(clock, capsys):
    model = diverging(Model, lambda step: step < 60)
    model.at[50] = lambda: model.trainer.callbacks[0].summary
    run = Fit(model, loader(200))
    assert (run.codes, [warning.code for warning in run.summary.warnings]) == ([], ["nan_loss"])
    assert "Earlier    nan_loss" in capsys.readouterr().out


@pytest.mark.slow
def test_a_healthy_loss_is_read_in_few_steps(clock, monkeypatch):
    reads = []
    monkeypatch.setattr(
        "lightning_gpustats._topics.resources.loss.LossCollector._note", lambda *_: reads.append(1)
    )
    Fit(Model(), loader(1000), logger=False)
    assert 10 < len(reads) < 70


def test_the_gate_fails_a_run_too_short_for_the_finding(clock, capsys):
    assert Fit(diverging(Model, lambda step: True), loader(15)).codes == []
    code, out, err = command(capsys, "compare", "logs", "logs", "--fail-above", "10")
    assert (code, "NaN" in out + err) == (1, True)


def test_the_second_loss_of_a_step_counts_too_and_so_does_a_subclass(clock):
    class Tagged(torch.Tensor):
        pass

    calls = itertools.count()

    class Adversarial(TwoOptimizers):
        def loss(self, batch):
            return (super().loss(batch) + (math.nan if next(calls) % 2 else 0.0)).as_subclass(Tagged)

    assert Fit(Adversarial(), loader(40)).codes == ["nan_loss"]
