"""Advice leaves the results alone, and has an effect where it is given."""

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._adapters.lightning.framework import TRAINER
from lightning_gpustats._adapters.transformers.framework import TRANSFORMERS
from lightning_gpustats._records.cures import Change, Cure, Remedy
from lightning_gpustats._util import host
from tests.helpers import Fit, Model, Rows, device_work, host_work, loader, trainer_with


@pytest.mark.parametrize("calls_the_model", [True, False])
def test_a_fetch_that_calls_the_model_is_not_sent_to_workers(clock, calls_the_model):
    model = Model(forward=10)

    class Rollouts(Rows):
        def __getitem__(self, row):
            if calls_the_model:
                model.layer(torch.ones(2))
            return super().__getitem__(row)

    finding = Fit(model, DataLoader(Rollouts(60, 30), 4)).finding("input_bound")
    assert ("num_workers" in finding.advice, "frozen" in finding.evidence) == (
        not calls_the_model,
        calls_the_model,
    )


def test_batches_that_cost_less_than_a_handover_are_not_either(clock):
    (loss,) = Fit(Model(forward=5), loader(60, 0.6)).summary.account.notable_losses
    assert (loss.code, "num_workers" in loss.advice) == ("input_bound", False)


def test_a_test_is_not_told_to_raise_log_every_n_steps(clock):
    class Remote(CSVLogger):
        def log_metrics(self, metrics, step=None):
            host_work(40)

    class Logging(Model):
        def test_step(self, batch, batch_idx):
            device_work(10)
            self.log("score", 1.0, on_step=True)

    monitor = GPUStatsMonitor()
    trainer_with(monitor, logger=Remote("logs")).test(Logging(), loader(60), verbose=False)
    assert monitor.summary.findings[0].advice.startswith("Log with on_step=False")


def test_a_curriculum_whose_tokens_grow_is_no_slowdown(clock):
    class Packing(Model):
        def loss(self, batch):
            device_work(int(batch["attention_mask"].sum()) / 10)
            return super().loss(torch.ones(4, 2))

    masks = [(torch.arange(140) < 16 + step).expand(4, 140) for step in range(120)]
    batches = [{"input_ids": torch.zeros(4, 140).long(), "attention_mask": mask} for mask in masks]
    assert "slowdown" not in Fit(Packing(), DataLoader(batches, batch_size=None)).codes


def test_a_machine_that_gets_busier_is_no_finding(clock, monkeypatch):
    starved = []

    def wait_for_a_core():
        starved.append(0.03)
        host_work(30)

    monkeypatch.setattr(host, "starved_s", lambda *thread: sum(starved))
    monkeypatch.setattr(host, "starved_of_all_threads_s", lambda: 0.0)
    model = Model(forward=30, at=dict.fromkeys(range(100, 200), wait_for_a_core))
    run = Fit(model, loader(200), log_every_n_steps=5)
    assert (run.codes, run.summary.verdict.split(" at step")[0]) == (
        [],
        "not enough to tell: the machine got busier",
    )


def test_each_framework_words_a_cure_in_its_own_names():
    cure = Cure("Set ", Change("num_workers", 4, now=0), ", and not my_num_workers.")
    assert TRAINER.word(cure, {}) == "Set num_workers=4 (now 0), and not my_num_workers."
    assert TRANSFORMERS.word(cure, {}) == "Set dataloader_num_workers=4 (now 0), and not my_num_workers."


@pytest.mark.parametrize(
    ("remedy", "settings", "words"),
    [
        (
            "less padding",
            {"packing": False, "train_sampling_strategy": "random"},
            "packing=True, or train_sampling",
        ),
        ("less padding", {"group_by_length": False}, "Set group_by_length=True."),
        ("less padding", {"packing": True, "train_sampling_strategy": "group_by_length"}, "packed already"),
        ("a quicker resume", {"resumed_at_step": 900, "ignore_data_skip": False}, "ignore_data_skip=True"),
        ("a quicker resume", {"resumed_at_step": None, "ignore_data_skip": False}, "as for anyone"),
        ("using spare memory", {"gradient_checkpointing": True}, "gradient_checkpointing=False"),
        ("using spare memory", {"gradient_checkpointing": False}, "as for anyone"),
    ],
)
def test_transformers_gets_its_own_remedy_where_that_is_not_yet_in_use(remedy, settings, words):
    assert words in TRANSFORMERS.word(Cure(Remedy(remedy, "as for anyone")), settings)
