"""Trains a model that we did not write, without the monitor and with every batch's modules timed."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from lightning_gpustats import watch
from lightning_gpustats._topics.modules.collect import ModuleCollector

STEPS = 5


def time_every_batch(monkeypatch):
    def begin(collector, probe):
        collector._tries = 2  # So that each counts as a steady one.
        if not collector._running:
            collector._begin()

    monkeypatch.setattr(ModuleCollector, "probe", begin)


def loss_of(output):
    floats = [each for each in tree_leaves(output) if torch.is_tensor(each) and each.is_floating_point()]
    return sum(each.square().mean().float() for each in floats if each.requires_grad)


def train(model, batches):
    """Each batch is a pair of arguments and keywords. Returns all that must be the same."""
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    losses = []
    for arguments, keywords in batches:
        loss = loss_of(model(*arguments, **keywords))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return {"losses": losses, "state": model.state_dict(), "random": torch.get_rng_state()}


def assert_unchanged(make_model, arguments=(), keywords=None):
    """Returns the monitor's report."""
    batches = [(arguments, keywords or {})] * STEPS
    torch.manual_seed(0)
    without = train(make_model(), copy.deepcopy(batches))
    torch.manual_seed(0)
    model = make_model()
    with watch(log_dir="report") as monitor:
        watched = train(model, monitor.batches(copy.deepcopy(batches)))
    torch.testing.assert_close(watched, without, rtol=0, atol=0, equal_nan=True)
    assert monitor.summary.steps == STEPS
    return monitor.summary
