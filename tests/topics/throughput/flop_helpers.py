"""Any network as a LightningModule, and its FLOPs as the monitor reports them."""

import lightning.pytorch as pl
import pytest
import torch

from lightning_gpustats._private_api.operator_tap import can_tap
from tests.helpers import Fit, host_work

needs_counting = pytest.mark.skipif(not can_tap(), reason="this torch cannot count FLOPs")


class Trained(pl.LightningModule):
    """Each batch takes a second of the `clock` fixture, so FLOP/s are the FLOPs of a batch."""

    def __init__(self, net, loss=None, optimizer=torch.optim.SGD):
        super().__init__()
        self.net, self.optimizer = net, optimizer
        self.loss = loss or (lambda net, batch: net(batch).square().mean())

    def training_step(self, batch, batch_idx):
        host_work(1000)
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=1e-3)


def counted(model, batches, *callbacks, **options):
    model = model if isinstance(model, pl.LightningModule) else Trained(model)
    return Fit(model, iter(batches), *callbacks, monitor={"flops": "count"}, **options)


def flops(run):
    tflops = run.summary.rank_zero.throughput.tflops
    return tflops and round(tflops * 1e12)
