"""Two ranks on the modelled GPU, where a collective returns at once and a card that waits reads as busy."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Callback

from tests.helpers import Fit, Model, device_work, host_work, loader

pytestmark = pytest.mark.slow

FORK = {"strategy": "ddp_fork", "devices": 2}


class Gathering(Model):
    """It meets the other rank in forward, as SyncBatchNorm and a gathered loss do."""

    late_by = staticmethod(host_work)
    late_ms = 0

    def loss(self, batch):
        self.late_by(self.late_ms * self.global_rank)
        dist.all_reduce(torch.ones(1, device=self.device))
        return super().loss(batch)


def gathering(late_ms, late_by=host_work):
    model = Gathering(forward=10)
    model.late_ms, model.late_by = late_ms, late_by
    return Fit(model, loader(130), **FORK).summary


def test_a_rank_whose_card_idles_while_the_other_waits_is_the_straggler(gpu, driver):
    for card in (0, 1):
        driver.set_card(card, busy_util=100)
    assert [(finding.code, finding.rank) for finding in gathering(90).findings] == [("straggler", 1)]


@pytest.mark.parametrize("late_ms", [0, 90])
def test_where_both_cards_read_busy_in_a_collective_nothing_can_be_told(gpu, late_ms):
    summary = gathering(late_ms, device_work)
    assert summary.verdict.startswith("not enough to tell: the ranks run collectives inside forward")
    assert summary.rank_zero.collectives == {"forward": pytest.approx(1, abs=0.05)}


def test_the_buffers_that_ddp_sends_are_no_such_collective(gpu):
    model = Model(forward=100)
    model.register_buffer("mean", torch.zeros(2))
    summary = Fit(model, loader(130), **FORK).summary
    assert summary.seen.startswith("The GPU was the limit")


def test_a_rank_that_waits_for_a_collective_is_not_blamed(gpu):
    class SlowOnRankOne(Callback):
        def on_train_batch_end(self, trainer, *args):
            gpu.wait()
            host_work(100 * trainer.global_rank)

    class Averaging(Callback):
        def on_train_batch_end(self, trainer, module, *args):
            total = torch.ones(1, device=module.device)
            dist.all_reduce(total)
            total.item()

    run = Fit(Model(forward=50), loader(130), SlowOnRankOne(), Averaging(), **FORK)
    assert [(finding.code, finding.rank) for finding in run.summary.findings] == [("straggler", 1)]


class LoggingForAll(Model):
    late_ms = 0

    def training_step(self, batch, batch_idx):
        device_work(self.late_ms * self.global_rank)
        loss = self.loss(batch)
        self.log("loss", loss, sync_dist=True, batch_size=4)
        return loss


@pytest.mark.parametrize(("late_ms", "found"), [(0, []), (60, [("straggler", 1)])])
def test_a_wait_in_sync_dist_is_not_taken_for_the_waiting_ranks_work(gpu, late_ms, found):
    model = LoggingForAll(forward=50, backward=50)
    model.late_ms = late_ms
    summary = Fit(model, loader(130), **FORK).summary
    assert [(finding.code, finding.rank) for finding in summary.findings] == found
    assert summary.rank_zero.phases_ms["forward"] == pytest.approx(50, abs=3)
