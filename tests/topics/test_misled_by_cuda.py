"""Runs in which CUDA misleads the monitor. Each states the right answer, which it does not yet give."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Callback
from torchmetrics.classification import BinaryAccuracy

from lightning_gpustats import watch
from tests.helpers import BATCH_SIZE, Fit, Model, about, host_work, loader

FORK = {"strategy": "ddp_fork", "devices": 2}


def wrong_for_now(reason):
    return pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason)


@wrong_for_now("a card that waits in a collective reads as busy, and is taken for the limit")
def test_a_card_that_waits_for_another_rank_is_not_called_the_limit(gpu):
    class Gathering(Model):
        def loss(self, batch):
            host_work(90 * self.global_rank)
            dist.all_reduce(torch.ones(1, device=self.device))
            return super().loss(batch)

    summary = Fit(Gathering(forward=10), loader(130), **FORK).summary
    assert "the limit" not in summary.seen


@wrong_for_now("a rank's wait for a collective comes at its next read, and counts as its own work")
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


@wrong_for_now("torchmetrics waits in `unique`, and is charged with idle time that the loader caused")
def test_a_metrics_wait_for_the_gpu_is_not_its_cost(live_gpu, driver):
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
    assert "metrics_heavy" not in Fit(Scored(), loader(56, 20)).codes


def loop_on_cuda_1(gpu):
    """As many scripts do, it names the device and never calls `set_device`."""
    model = torch.nn.Linear(2, 1).to("cuda:1")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch(report=False) as monitor:
        for batch in monitor.batches(loader(20)):
            loss = model(batch.to("cuda:1")).sum()
            gpu.launch(0.02, device=1)
            loss.register_hook(lambda gradient: gpu.launch(0.04, device=1))
            loss.backward()
            optimizer.step()
    return monitor.summary


@wrong_for_now("`watch` places its marks on the current device, which is the idle cuda:0")
def test_a_loop_on_cuda_1_is_timed_there(gpu):
    phases_ms = loop_on_cuda_1(gpu).rank_zero.phases_ms
    assert (phases_ms["forward"], phases_ms["backward"]) == (about(20), about(40))


@wrong_for_now("`watch` records events on cuda:0, which makes a context there")
def test_a_loop_on_cuda_1_takes_no_memory_on_cuda_0(gpu):
    loop_on_cuda_1(gpu)
    assert gpu.contexts == {1}
