"""The main planted causes, and the healthy runs beside them."""

import gc
import time

import pytest
import torch
from lightning.pytorch.callbacks import Callback
from torch import nn
from torch.utils.data import DataLoader

from tests.planted import assert_names
from tests.real_gpu.programs import Layer, Planted, fit, large_batches, matrices, rows
from tests.topics.modules.test_ignored_targets import needs_telling

STEPS = 80


def test_a_run_that_keeps_its_gpu_busy_is_healthy():
    run = fit(Planted(matrices()), large_batches(STEPS))
    assert (run.codes, run.summary.seen.startswith("The GPU was the limit")) == ([], True)


def test_a_slow_loader():
    finding = fit(Planted(Layer(5, 5)), slow_rows()).finding("input_bound")
    assert_names(finding.where, slow_rows, "loading")


def slow_rows():
    for batch in rows(STEPS):
        time.sleep(0.03)  # loading
        yield batch


class Reporter(Callback):
    def on_train_batch_end(self, *args):
        torch.cuda.synchronize()
        time.sleep(0.02)  # reporting


def test_a_slow_callback_after_a_sync():
    finding = fit(Planted(Layer(10, 10)), rows(STEPS), Reporter()).finding("callback_heavy")
    assert_names(finding.where, Reporter, "reporting")
    assert "cannot run while the GPU computes" in finding.evidence


class Collector(Callback):
    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step % 8 == 0:
            torch.cuda.synchronize()
            gc.collect()  # collecting


def test_garbage_collection():
    gc.unfreeze()
    finding = fit(Planted(Layer(5, 5)), rows(STEPS), Collector()).finding("garbage_collection")
    assert_names(finding.where, Collector, "collecting")


def match(model):
    model.loss.item()
    time.sleep(0.03)  # matching


def test_host_work_after_a_sync_idles_the_gpu():
    finding = fit(Planted(Layer(10, 10), after=match), rows(STEPS)).finding("gpu_underused")
    assert_names(finding.where, match, "matching")


class Text(Planted):
    def __init__(self, words=1000):
        super().__init__(nn.Sequential(nn.Embedding(words, 64), nn.Linear(64, 2048), matrices(6, 2048)))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch["input_ids"], batch_idx)


def texts(size=16, width=512, real_tokens=512):
    row = {"input_ids": torch.arange(width), "attention_mask": torch.arange(width) < real_tokens}
    return DataLoader([row] * (110 * size), size, pin_memory=True)


@pytest.mark.parametrize(("real_tokens", "codes"), [(512, []), (64, ["padding_heavy"])])
def test_padding(real_tokens, codes):
    assert fit(Text(), texts(real_tokens=real_tokens)).codes == codes


def test_a_large_embedding_with_dense_gradients():
    with torch.device("cuda"):
        model = Text(words=16_000_000)
    model.cpu = lambda: model  # Lightning would copy it to the host as the fit ends.
    assert fit(model, texts(size=1, width=32, real_tokens=32)).codes[:1] == ["slow_module"]


class Masked(Planted):
    """Its loss ignores three of four positions."""

    def on_train_start(self):
        self.hidden = torch.ones(4096, 512, device="cuda")
        self.targets = torch.tensor([1, -100, -100, -100] * 1024, device="cuda")

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(self.hidden), self.targets)


def head_of_a_masked_model():
    run = fit(Masked(nn.Linear(512, 8192)), rows(STEPS))
    return next(part for part in run.summary.modules if part.name == "net")


@needs_telling
def test_the_count_of_targets_arrives():
    assert head_of_a_masked_model().head_name == "net"


@needs_telling
@pytest.mark.computed_values
def test_the_share_that_a_loss_ignores():
    assert head_of_a_masked_model().ignored_share == 0.75
