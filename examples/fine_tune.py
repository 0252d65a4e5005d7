"""Fine-tunes distilgpt2 through LightningCLI, and then tests it. It needs transformers.

python examples/fine_tune.py --config examples/fine_tune.yaml
python examples/fine_tune.py --config examples/fine_tune.yaml --data.text_file=book.txt

Without a file of your own, the text is the language reference that comes with Python.
"""

from pathlib import Path
from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import LightningCLI
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding

MODEL = "distilbert/distilgpt2"
HELD_OUT = 16
"""Paragraphs for validation, and as many for the test."""


class Paragraphs(pl.LightningDataModule):
    def __init__(self, text_file: Path | None = None, batch_size: int = 4, num_workers: int = 2) -> None:
        super().__init__()
        text = text_file.read_text(encoding="utf-8-sig") if text_file else "\n\n".join(topics.values())
        self.paragraphs = [" ".join(part.split()) for part in text.split("\n\n") if len(part.split()) > 10]
        if len(self.paragraphs) <= 2 * HELD_OUT:
            raise ValueError(f"The text needs over {2 * HELD_OUT} paragraphs, with blank lines between them.")
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def collate(self, paragraphs: list[str]) -> BatchEncoding:
        return self.tokenizer(paragraphs, padding=True, truncation=True, max_length=48, return_tensors="pt")

    def loader(self, paragraphs: list[str], *, shuffle: bool = False) -> DataLoader:
        return DataLoader(
            paragraphs,
            self.batch_size,
            shuffle=shuffle,
            num_workers=self.num_workers,
            collate_fn=self.collate,
        )

    def train_dataloader(self) -> DataLoader:
        return self.loader(self.paragraphs[2 * HELD_OUT :], shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self.loader(self.paragraphs[:HELD_OUT])

    def test_dataloader(self) -> DataLoader:
        return self.loader(self.paragraphs[HELD_OUT : 2 * HELD_OUT])


class LanguageModel(pl.LightningModule):
    def __init__(self, learning_rate: float = 5e-5) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.net = AutoModelForCausalLM.from_pretrained(MODEL).train()

    def loss(self, batch: BatchEncoding, name: str) -> Tensor:
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        loss = self.net(**batch, labels=labels).loss
        self.log(name, loss, prog_bar=True, batch_size=len(labels))
        return loss

    def training_step(self, batch: BatchEncoding) -> Tensor:
        return self.loss(batch, "loss")

    def validation_step(self, batch: BatchEncoding) -> None:
        self.loss(batch, "val_loss")

    def test_step(self, batch: BatchEncoding) -> None:
        self.loss(batch, "test_loss")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate)


if __name__ == "__main__":
    cli = LightningCLI(LanguageModel, Paragraphs, run=False, save_config_kwargs={"overwrite": True})
    cli.trainer.fit(cli.model, cli.datamodule)
    cli.trainer.test(cli.model, cli.datamodule)
