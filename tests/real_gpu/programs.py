"""Models whose time on the GPU is planted with torch alone, and models that do real work."""

import time

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.helpers import Fit
from tests.real_gpu.card import Card

CARD = Card()


def gpu_work(ms):
    """Queues one kernel on the current stream."""
    if ms:
        CARD.work(ms / 1000)


class _Timed(torch.autograd.Function):
    @staticmethod
    def forward(context, values, forward_ms, backward_ms):
        context.backward_ms = backward_ms
        gpu_work(forward_ms)
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        gpu_work(context.backward_ms)
        return gradient, None, None


class Layer(nn.Module):
    def __init__(self, forward_ms, backward_ms=0):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.ms = (forward_ms, backward_ms)

    def forward(self, values):
        return _Timed.apply(values * self.weight, *self.ms)


class Planted(pl.LightningModule):
    """`before` and `after` are called with the model, on either side of its layers."""

    def __init__(self, net=None, before=None, after=None):
        super().__init__()
        self.net = Layer(10, 20) if net is None else net
        self.before, self.after = before, after

    def setup(self, stage):
        gpu_work(0.001)  # The first call measures the card's clock.

    def training_step(self, batch, batch_idx):
        if self.before:
            self.before(self)
        self.loss = self.net(batch).mean()
        if self.after:
            self.after(self)
        return self.__dict__.pop("loss")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-6)


def rows(steps, size=8):
    """A DataLoader. Its batches are pinned, so that no copy holds the host back."""
    return DataLoader(torch.ones(steps * size, 4), size, pin_memory=True)


def matrices(count=6, width=4096):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


def large_batches(count, load_ms=0.0, pinned=True):
    batch = torch.randn(4096, 4096, pin_memory=pinned)
    for _ in range(count):
        time.sleep(load_ms / 1000)  # loading
        yield batch


def fit(model, data, *callbacks, **options):
    return Fit(model, data, *callbacks, **{"accelerator": "cuda", "log_every_n_steps": 10, **options})


def codes_of(summary):
    return [finding.code for finding in summary.findings]
