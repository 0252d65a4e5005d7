"""A part that is slow for a reason that was observed, beside parts that only have most of the work."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.helpers import Fit, device_work, loader
from tests.topics.modules.models import Holder, Part


def mlp(width):
    return nn.Sequential(nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, 16))


def tokens(vocabulary):
    return DataLoader([torch.randint(vocabulary, (4, 32))] * 70, batch_size=None)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_large_embedding_with_a_dense_gradient(free_cores, is_sparse):
    parts = {"tokens": nn.Embedding(100_000, 64, sparse=is_sparse), "body": mlp(64)}
    run = Fit(Holder(lambda model, batch: model.body(model.tokens(batch)), **parts), tokens(100_000))
    assert ("slow_module" in run.codes) != is_sparse
    if not is_sparse:
        finding = run.finding("slow_module")
        assert finding.evidence.startswith("tokens (Embedding) takes")
        assert "under 1% of its 100,000 rows" in finding.evidence
        assert "sparse=True" in finding.advice


def test_a_table_that_is_indexed_outside_every_module(free_cores):
    model = Holder(lambda model, batch: model.body(sum(model.table[ids] for ids in batch)), body=mlp(64))
    model.table = nn.Parameter(torch.zeros(150_000, 64))
    assert "IndexBackward0, takes" in Fit(model, tokens(150_000)).finding("slow_module").evidence


class Looping(Part):
    def forward(self, values):
        rows = [row * 2 + 1 for row in values.repeat(64, 1) @ self.weight]
        return super().forward(torch.stack(rows)[:4])


def test_a_python_loop_inside_a_part(sampled):
    parts = {"mixer": Looping(20), "head": Part(0.5)}
    finding = Fit(Holder(lambda model, batch: model.head(model.mixer(batch)), **parts), loader(70)).finding(
        "slow_module"
    )
    assert finding.advice.startswith("Replace the Python loop")
    assert finding.where[0].function == "forward"


def slowed(layer, ms):
    layer.register_forward_pre_hook(lambda *call: device_work(ms))
    return layer


@pytest.mark.parametrize(("width", "codes"), [(4096, []), (2, ["slow_module"])])
def test_a_layer_of_torchs_is_judged_by_its_arithmetic(clock, width, codes):
    parts = {"stem": slowed(nn.Linear(2, width), 30), "body": slowed(nn.Linear(2, 256), 2)}
    run = Fit(Holder(lambda model, batch: model.stem(batch).sum() + model.body(batch), **parts), loader(70))
    assert (run.codes, run.summary.modules[0].name) == (codes, "stem")
    assert codes or "Model      stem 94%" in str(run.summary)


def test_a_part_whose_work_is_not_known_is_not_judged(clock):
    parts = {"codebook": Part(30), "body": slowed(nn.Linear(2, 256), 2)}
    assert (
        Fit(Holder(lambda model, batch: model.body(model.codebook(batch)), **parts), loader(70)).codes == []
    )


def test_an_embedding_that_is_tied_to_the_head_is_not_told_to_be_sparse(clock):
    parts = {"tokens": nn.Embedding(5000, 2), "head": nn.Linear(2, 5000)}
    parts["head"].weight = parts["tokens"].weight
    run = Fit(Holder(lambda model, batch: model.head(model.tokens(batch[:1, :2])), **parts), tokens(5000))
    assert [part.table_rows for part in run.summary.modules if part.name == "tokens"] == [0]


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.randn(16, 8192))

    def forward(self, queries):
        # A large result would make the step's own indexing of it as costly.
        return (queries @ self.keys).logsumexp(-1)


@pytest.mark.parametrize("last", [Queue, lambda: nn.GRU(16, 16)], ids=["a buffer", "torch's own loop"])
def test_work_that_a_parts_own_shapes_do_not_show_is_healthy(free_cores, last):
    parts = {"tokens": nn.Embedding(100, 64), "body": mlp(64), "last": last()}
    model = Holder(lambda model, batch: model.last(model.body(model.tokens(batch.T)))[0], **parts)
    run = Fit(model, tokens(100))
    assert ("slow_module" in run.codes, run.summary.modules[0].name) == (False, "last")
