"""A pretrained model, fine-tuned with the Trainer's own progress bar, logger and checkpoints."""

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._outputs import files
from tests.extras import pretrained
from tests.helpers import read_tensorboard

REVIEWS = [("a fine film, and well acted", 1), ("dull", 0), ("I loved it", 1), ("far too long", 0)] * 20


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(pretrained.folder()).train()

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def fine_tune(*callbacks, epochs=2, checkpoint=None):
    tokenizer = AutoTokenizer.from_pretrained(pretrained.folder())

    def collate(rows):
        batch = tokenizer([text for text, _ in rows], padding=True, return_tensors="pt")
        batch["labels"] = torch.tensor([label for _, label in rows])
        return batch

    torch.manual_seed(0)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, log_every_n_steps=5, callbacks=list(callbacks))
    loaders = [DataLoader(rows, 8, collate_fn=collate) for rows in (REVIEWS, REVIEWS[:8])]
    trainer.fit(Classifier(), *loaders, ckpt_path=checkpoint)
    return trainer


def test_fine_tuning_is_charted_reported_resumed_and_unchanged(capsys):
    monitor = GPUStatsMonitor()
    trainer = fine_tune(monitor)
    summary, series = monitor.summary, read_tensorboard(trainer.log_dir)
    assert (summary.status, summary.steps, summary.rank_zero.checkpoints) == ("finished", 20, 2)
    assert files.read(trainer.log_dir) == summary
    assert "gpustats.json" in capsys.readouterr().out
    assert list(series["time/step_ms"]) == list(series["loss"]) == [4, 9, 14, 19]
    assert series["time/samples_per_s"][19] * series["time/step_ms"][19] / 1000 == pytest.approx(8)
    assert series["loss"][19] < series["loss"][4]
    assert read_tensorboard(fine_tune().log_dir)["loss"] == series["loss"]

    fine_tune(monitor, epochs=3, checkpoint=trainer.checkpoint_callback.best_model_path)
    assert (monitor.summary.lineage.steps, monitor.summary.lineage.runs) == (30, 2)
