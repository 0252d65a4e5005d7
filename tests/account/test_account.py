"""Planted losses of any size come back from the account, and the verdict follows from it."""

import random

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from tests.helpers import Fit, Model, host_work, loader, wait_for_device
from tests.planted import assert_names
from tests.topics.steady import HEALTHY, Slow

STEP_MS = 100
STEPS = 70
CODES = (
    "input_bound",
    "transfer_bound",
    "callback_heavy",
    "validation_heavy",
    "checkpoint_heavy",
    "in the step",
)


class WithHostWork(Model):
    host_ms = 0

    def loss(self, batch):
        loss = super().loss(batch)
        wait_for_device()
        host_work(self.host_ms)  # drawing
        return loss


class Disk(TorchCheckpointIO):
    def __init__(self, ms):
        super().__init__()
        self.ms = ms

    def save_checkpoint(self, *args, **kwargs):
        wait_for_device()
        host_work(self.ms)


def fit_with(shares):
    """The GPU hides none of these losses, since the host waits for it before each."""
    ms = {code: STEP_MS * shares.get(code, 0.0) for code in CODES}
    own_ms = STEP_MS - sum(ms.values())
    steady_steps = STEPS - 6
    model = WithHostWork(
        forward=own_ms / 3, backward=2 * own_ms / 3, validation=ms["validation_heavy"] * steady_steps
    )
    model.host_ms = ms["in the step"]
    model.transfer_batch_to_device = lambda batch, *rest: (
        (model.training and host_work(ms["transfer_bound"])) or batch
    )
    return Fit(
        model,
        loader(STEPS, ms["input_bound"]),
        Slow(ms["callback_heavy"]),
        ModelCheckpoint("saved"),
        val=loader(1),
        plugins=[Disk(ms["checkpoint_heavy"] * steady_steps)],
        log_every_n_steps=10,
    )


def random_shares(seed):
    choose = random.Random(seed)
    while True:
        shares = {
            code: choose.uniform(0.03, 0.6) ** choose.choice([1, 2])
            for code in choose.sample(CODES, 1 + seed % 4)
        }
        if min(shares.values()) >= 0.03 and sum(shares.values()) < 0.9:
            return shares


def check(seed, code_in_the_step):
    planted = random_shares(seed)
    run = fit_with(planted)
    planted = {code_in_the_step if code == "in the step" else code: share for code, share in planted.items()}
    account = run.summary.account
    found = {loss.code: account.share(loss.lost_s) for loss in account.losses}
    for code in planted.keys() | found.keys():
        assert found.get(code, 0.0) == pytest.approx(planted.get(code, 0.0), abs=0.03), (code, planted, found)
    lost_s = [loss.lost_s for loss in account.losses]
    assert lost_s == sorted(lost_s, reverse=True)
    assert account.useful_s + account.unexplained_s + sum(lost_s) == pytest.approx(account.total_s)
    assert account.total_s == pytest.approx(run.summary.wall_s - run.summary.budget_s["warmup"], rel=1e-4)
    is_healthy = account.share(account.useful_s) >= 0.8
    assert run.summary.verdict == (HEALTHY if is_healthy else account.losses[0].code)
    text = " ".join(str(run.summary).split())
    assert all(loss.advice in text for loss in account.notable_losses)


@pytest.fixture
def card(sampled, true_gpu):
    return true_gpu


SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))]


@pytest.mark.parametrize("seed", SEEDS)
def test_planted_losses_on_the_cpu(sampled, seed):
    check(seed, "host_work")


@pytest.mark.parametrize("seed", SEEDS)
def test_planted_losses_on_a_gpu(card, seed):
    check(seed + 100, "gpu_underused")


def test_three_losses_that_are_each_below_a_fifth_are_no_healthy_run(card, capsys):
    run = fit_with({"input_bound": 0.17, "callback_heavy": 0.15, "transfer_bound": 0.13})
    assert run.codes == ["input_bound", "callback_heavy", "transfer_bound"]
    printed = " ".join(capsys.readouterr().out.split())
    assert "at most 1.8 times as fast" in printed
    assert "Lost 15% callback_heavy, at " in printed
    assert [loss["code"] for loss in run.saved["account"]["losses"]][:3] == run.codes


def test_a_healthy_report_has_its_rows_and_no_where(sampled):
    summary = fit_with({"in the step": 0.1}).summary
    assert (summary.verdict, summary.findings) == (HEALTHY, ())
    assert_names(summary.account.losses[0].where, WithHostWork, "drawing")
    assert ("% host_work, at " in str(summary), "Where" in str(summary)) == (True, False)


def test_more_unexplained_time_than_loss_is_not_enough_to_tell_and_a_large_loss_still_stands(clock):
    class Hidden(Model):
        def lr_scheduler_step(self, scheduler, metric):
            host_work(50)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    run = Fit(Hidden(forward=20), loader(70, 30))
    assert run.summary.verdict.startswith("not enough to tell: 50% of the time")
    assert run.codes == ["input_bound"]
    assert "Also       input_bound" in str(run.summary)
