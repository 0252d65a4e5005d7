"""FSDP 1 and 2 on two cards."""

import os
import sys

import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed import fsdp

from lightning_gpustats import watch
from lightning_gpustats._outputs import files
from tests.helpers import python
from tests.real_gpu.card import Card, backend
from tests.real_gpu.programs import Layer, Planted, fit, gpu_work, rows

pytestmark = pytest.mark.two_cards
WEIGHTS = 4 * 4
VERSIONS = [
    1,
    pytest.param(2, marks=pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="an older torch")),
]


def layers(extra_ms=0):
    return nn.Sequential(*(Layer(3 + extra_ms, 6) for _ in range(4)))


def sharded(version, net):
    if version == 1:
        policy = fsdp.wrap.ModuleWrapPolicy({Layer})
        return fsdp.FullyShardedDataParallel(net, auto_wrap_policy=policy, use_orig_params=True)
    for layer in net:
        fsdp.fully_shard(layer)
    fsdp.fully_shard(net)
    return net


def summary_of_a_loop(version, extra_work):
    """`extra_work` says where rank 1 has 24 ms more."""

    def on_rank(rank):
        extra_ms = 24 * rank
        model = sharded(version, layers(extra_ms / 4 * (extra_work == "in the layers")).cuda())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        gpu_work(0.001)
        with watch(log_dir="logs", log_every_n_steps=10) as monitor:
            for batch in monitor.batches(rows(70)):
                gpu_work(extra_ms * (extra_work == "before the layers"))
                model(batch.cuda()).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            torch.cuda.synchronize()

    Card().on_two_ranks(on_rank)
    return files.read("logs")


def assert_right_or_absent(summary, version):
    assert summary.settings.get("parameters") in (None, WEIGHTS)
    assert summary.settings.get("trainable_parameters") == (None if version == 1 else WEIGHTS)
    assert (summary.modules, summary.rank_zero.memory_by_use_mib.known()) == ((), {})
    assert "memory by use (the model is sharded)" in summary.not_measured


@pytest.mark.parametrize("version", VERSIONS)
def test_equal_ranks_get_no_blame_and_no_figure_of_one_shard(version):
    summary = summary_of_a_loop(version, None)
    # On a slow host, FSDP's own Python really leaves the card idle.
    assert {finding.code for finding in summary.findings} <= {"gpu_underused"}
    assert_right_or_absent(summary, version)


@pytest.mark.parametrize("extra_work", ["in the layers", "before the layers"])
@pytest.mark.parametrize("version", VERSIONS)
def test_a_slow_rank_is_named(version, extra_work):
    summary = summary_of_a_loop(version, extra_work)
    assert [(finding.code, finding.rank) for finding in summary.findings] == [("straggler", 1)]


@pytest.mark.parametrize("wraps", ["the whole model", "each layer"])
def test_lightnings_strategy(wraps):
    python("-m", __name__, wraps, backend(), env=os.environ)
    summary = files.read("logs")
    assert [(finding.code, finding.rank) for finding in summary.findings] == [("straggler", 1)]
    assert_right_or_absent(summary, 1)


def a_fit(wraps, backend_name):
    """Lightning starts this module again for the second rank."""
    policy = {Layer} if wraps == "each layer" else None
    strategy = FSDPStrategy(auto_wrap_policy=policy, process_group_backend=backend_name)
    model = Planted(layers(), before=lambda model: gpu_work(24 * model.global_rank))
    fit(model, rows(140), strategy=strategy, devices=2)


if __name__ == "__main__":
    a_fit(*sys.argv[1:])
