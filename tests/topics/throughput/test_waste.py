"""Padding, FLOPs under dynamic padding, and hints about the job's setup."""

import os
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_gpustats._records.report import Rank
from lightning_gpustats._topics.throughput.flop_fit import FlopFit
from tests.helpers import Fit, Model, Rows, host_work, loader
from tests.judging import judge
from tests.topics.throughput.flop_helpers import needs_counting


class ByWidth(Model):
    def loss(self, batch):
        host_work(batch["input_ids"].shape[1])
        return super().loss(torch.ones(2))


def texts(lengths_at, width=None, batches=60):
    def collate(steps):
        lengths = torch.tensor(lengths_at(steps[0]))
        mask = torch.arange(width or lengths.max()) < lengths[:, None]
        return {"input_ids": mask.long(), "attention_mask": mask}

    return DataLoader(range(batches), collate_fn=collate)


def test_a_fixed_width_that_no_sample_comes_near(clock):
    def fit(width):
        return Fit(ByWidth(), texts(lambda step: [20, 25, 30 + step % 3], width))

    padded, cured = fit(256), fit(None)
    finding = padded.finding("padding_heavy")
    assert "Every batch is 256 wide, and the longest sample seen has 32 tokens" in finding.evidence
    assert finding.advice.startswith("Pad to the longest sample")
    assert (cured.codes, finding.lost_s) == (
        [],
        pytest.approx(padded.summary.wall_s - cured.summary.wall_s, rel=0.1),
    )


def test_one_long_sample_in_each_batch(clock):
    finding = Fit(ByWidth(), texts(lambda step: [10, 12, 8, 200 + step])).finding("padding_heavy")
    assert finding.advice == "Group samples by length, or pack them."


def test_padding_is_not_blamed_beside_images(clock):
    with_images = [
        {**batch, "pixels": torch.ones(3, 3, 64, 64)} for batch in texts(lambda step: [20] * 3, 256)
    ]
    summary = Fit(ByWidth(), DataLoader(with_images, None)).summary
    assert (summary.findings, summary.hints) == ((), ())


def test_padding_is_not_blamed_where_the_model_packs_it_away(clock):
    class Packing(ByWidth):
        def loss(self, batch):
            return nn.utils.rnn.pack_padded_sequence(super().loss(batch).view(1, 1, 1), [1]).data.sum()

    assert Fit(Packing(), texts(lambda step: [20] * 3, 256)).codes == []


def test_a_fit_of_flops_holds_whichever_dimension_is_the_length():
    fit = FlopFit()
    for length in range(100, 400):
        flops = 4 * 8 * length * (5000 + length)
        foretold = fit.foretell(1, [(4, 8, length)])
        if foretold is None:
            fit.learn(1, [(4, 8, length)], flops)
    assert foretold == pytest.approx(flops, rel=0.01)


@pytest.mark.parametrize(("shorter", "verdict"), [(50, "padding_heavy"), (80, "no bottleneck found")])
def test_less_padding_is_a_row_of_the_account_on_any_device(clock, shorter, verdict):
    summary = Fit(ByWidth(), texts(lambda step: [shorter, 100])).summary
    (loss,) = summary.account.notable_losses
    assert (summary.verdict, loss.code) == (verdict, "padding_heavy")
    assert summary.account.share(loss.lost_s) == pytest.approx((100 - shorter) / 200, abs=0.01)


def test_flops_as_a_function_of_the_batch(clock):
    data = texts(lambda step: [100 * (1 + step % 2)], batches=11)
    run = Fit(ByWidth(), data, monitor={"flops": lambda batch: 1e9 * batch["input_ids"].numel()})
    assert run.summary.rank_zero.throughput.tflops == pytest.approx(1)


def test_a_function_that_gives_no_number_costs_only_the_flops(clock, said):
    run = Fit(ByWidth(), texts(lambda step: [100], batches=8), monitor={"flops": lambda batch: "many"})
    assert (run.summary.rank_zero.throughput.tflops, "the function gave no number" in said[-1]) == (
        None,
        True,
    )


@needs_counting
def test_counting_copes_with_a_new_length_in_every_batch(clock):
    class Attending(Model):
        def loss(self, batch):
            hidden = self.embed(batch["input_ids"])
            length = hidden.shape[1]
            host_work((6 * length * 8 * 8 + 6 * length * length * 8) / 1000)  # A million FLOPs a second.
            hidden = self.project(hidden)
            return (hidden @ hidden.transpose(1, 2)).mean()

    model = Attending()
    model.embed, model.project = nn.Embedding(2, 8), nn.Linear(8, 8)
    own = Fit(model, texts(lambda step: [10 + step]), monitor={"flops": "count"}).summary.rank_zero
    assert own.throughput.tflops == pytest.approx(1e-6, rel=0.001)
    assert own.steady_steps >= 45


def hints(summary):
    return [hint.code for hint in summary.hints]


def test_an_unfused_optimizer_on_the_cpu(clock):
    class WithAdam(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            optimizer.register_step_post_hook(lambda *_: host_work(30))
            return optimizer

    assert hints(Fit(WithAdam(forward=70), loader(60)).summary) == ["unfused_optimizer"]


@pytest.mark.parametrize(("size", "expected"), [(1, ["small_validation_batch"]), (4, [])])
def test_a_validation_batch_far_smaller_than_trainings(clock, size, expected):
    run = Fit(Model(forward=100, validation=100), loader(60), val=DataLoader(Rows(2 * size, 0), size))
    assert hints(run.summary) == expected


def test_a_larger_batch_is_the_first_cure_where_such_a_validation_is_the_verdict(clock):
    run = Fit(Model(forward=100, validation=100), loader(60), val=DataLoader(Rows(40, 0), 1))
    assert run.finding("validation_heavy").advice.startswith("Raise the validation batch size to 4 or more")


@pytest.mark.parametrize(("granted", "is_hinted"), [("4", True), ("1", False)])
def test_cards_that_the_job_holds_and_never_uses(gpu, granted, is_hinted):
    os.environ.update(SLURM_JOB_ID="7", SLURM_GPUS_ON_NODE=granted, SLURM_JOB_NAME="bash")
    assert ("unused_gpus" in hints(Fit().summary)) == is_hinted


def test_gloo_between_gpus(gpu):
    summary = Fit(strategy="ddp_fork", devices=2).summary
    assert "gloo_between_gpus" in hints(summary)
    on_one_card = replace(summary, ranks=(summary.rank_zero, Rank(1, gpu=summary.rank_zero.gpu)))
    assert "gloo_between_gpus" not in hints(judge(on_one_card))


def test_data_parallel(clock):
    model = Model()
    model.parallel = nn.DataParallel(nn.Identity())
    model.parallel.device_ids = [0, 1]
    assert hints(Fit(model).summary) == ["data_parallel"]
