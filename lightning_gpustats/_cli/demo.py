"""Trains a small character-level transformer on Python's own help topics."""

import importlib.util
import os
import shlex
import subprocess
import time
import warnings
from pydoc_data.topics import topics

import fsspec
import lightning.pytorch as pl
import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_gpustats._callback import GPUStatsMonitor

CONTEXT = 64
SYMBOLS = 128
SLOW_BATCH_S = 0.06


class HelpText(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, delay_s: float = 0.0) -> None:
        self._text = torch.tensor(list("\n".join(topics.values()).encode("ascii", errors="ignore")))
        self._delay_s = delay_s

    def __len__(self) -> int:
        return len(self._text) - CONTEXT

    def __getitem__(self, start: int) -> tuple[Tensor, Tensor]:
        if self._delay_s:
            time.sleep(self._delay_s)
        return self._text[start : start + CONTEXT], self._text[start + 1 : start + CONTEXT + 1]


class NextCharacter(pl.LightningModule):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, width)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, width))
        layer = nn.TransformerEncoderLayer(
            width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, depth, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, SYMBOLS)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        text, following = batch
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=self.device)
        scores = self.head(self.layers(self.symbols(text) + self.positions, mask, is_causal=True))
        loss = nn.functional.cross_entropy(scores.transpose(1, 2), following)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


class BadLogDir(Exception):
    """The message is one line for the user."""


def _logger(log_dir: str, name: str) -> TensorBoardLogger | CSVLogger:
    try:
        has_tensorboard = importlib.util.find_spec("tensorboard") is not None
        logger = (
            TensorBoardLogger(log_dir, name, default_hp_metric=False)
            if has_tensorboard
            else CSVLogger(log_dir, name)
        )
        fs, folder = fsspec.core.url_to_fs(logger.log_dir)
        fs.makedirs(folder, exist_ok=True)
    # The last two come from a protocol that fsspec does not know, or has no package for.
    except (OSError, ValueError, ImportError) as error:
        raise BadLogDir(f"cannot write to {log_dir}: {error}") from None
    return logger


def run(steps: int, log_dir: str, *, slow_loader: bool) -> None:
    logger = _logger(log_dir, "slow_loader" if slow_loader else "healthy")
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        print("No CUDA GPU is available, so this run shows timings and host figures only.")
    # A GPU needs a larger model to be busy at all.
    width, depth, batch_size = (512, 6, 128) if on_gpu else (96, 2, 24)
    data = HelpText(SLOW_BATCH_S / batch_size if slow_loader else 0.0)
    torch.manual_seed(0)
    trainer = pl.Trainer(
        accelerator="cuda" if on_gpu else "cpu",
        devices=1,
        plugins=[LightningEnvironment()],  # One process, whatever a SLURM job around it asked for.
        max_steps=steps,
        limit_train_batches=steps,
        log_every_n_steps=min(10, steps),
        logger=logger,
        callbacks=[GPUStatsMonitor(temperature=True)],
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings():  # Lightning advises workers whether or not the loader is slow.
        warnings.filterwarnings("ignore", ".*does not have many workers")
        warnings.filterwarnings("ignore", ".*LeafSpec")
        trainer.fit(
            NextCharacter(width, depth), DataLoader(data, batch_size, shuffle=True, pin_memory=on_gpu)
        )
    if isinstance(logger, CSVLogger):
        print("\nThe figures went to a CSV file. For charts, pip install tensorboard and run the demo again.")
    quoted = subprocess.list2cmdline([log_dir]) if os.name == "nt" else shlex.quote(log_dir)
    print(f"\nSee the charts:  tensorboard --logdir {quoted}")
