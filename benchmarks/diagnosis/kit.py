"""The model, data and Trainer that cases start from. Sleeps stand for kernels, a disk or a network."""

import io
import os
import tempfile
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks import rig
from lightning_gpustats import GPUStatsMonitor, watch
from tests.sim.cuda import FakeCuda

BATCH, WIDTH, CLASSES = 4, 64, 10
MIB = 2**20


def folder():
    """Each run's child has a temporary folder of its own."""
    return Path(tempfile.gettempdir())


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, seconds):
        time.sleep(seconds)


def compute(seconds):
    """The model's own work, as a custom operation. A bare sleep in a step would be work outside torch."""
    Kernel.apply(seconds)


def sample():
    return torch.randn(WIDTH), int(torch.randint(CLASSES, ()))


def jpeg(side):
    file = io.BytesIO()
    Image.fromarray(np.random.randint(0, 255, (side, side, 3), np.uint8)).save(file, "JPEG")
    return file.getvalue()


class Samples(Dataset):
    def __init__(self, batches, load):
        self.length, self.load = batches * BATCH, load

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.load:
            self.load(index)
        return sample()


def loader(batches=100, load=None, batch_size=BATCH, **options):
    """`load(index)` is the work that one sample takes."""
    return DataLoader(Samples(batches, load), batch_size, **options)


class Net(pl.LightningModule):
    """A small classifier. `extra(module, batch_idx, logits, labels)` runs in each training step."""

    def __init__(self, extra=None, gpu_s=0.014):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, CLASSES))
        self.extra, self.gpu_s = extra, gpu_s

    def forward(self, inputs):
        compute(self.gpu_s)
        return self.layers(inputs)

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        if self.extra:
            self.extra(self, batch_idx, logits, batch[1])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(model, train=None, val=None, callbacks=(), ranks=1, hang_after_s=None, **options):
    """`train=False` leaves the loader to the module."""
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": CSVLogger(folder()),
        "strategy": DDPStrategy(start_method="fork") if ranks > 1 else "auto",
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
    }
    callbacks = [*callbacks, GPUStatsMonitor(hang_after_s=hang_after_s)]
    trainer = pl.Trainer(devices=ranks, callbacks=callbacks, default_root_dir=folder(), **defaults | options)
    trainer.fit(model, loader() if train is None else None if train is False else train, val)


def loop(batches, after_step=None, gpu_s=0.014, **options):
    """A plain loop under `watch`. `after_step(monitor, step, model)` follows the optimizer."""
    model = Net(gpu_s=gpu_s)
    optimizer = model.configure_optimizers()
    with watch(log_dir=folder(), **options) as monitor:
        for step, (inputs, labels) in enumerate(monitor.batches(batches)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            if after_step:
                after_step(monitor, step, model)


def simulated_gpu(utilization=None):
    """Without a figure, the utilization follows the work that is launched."""
    torch.cuda.device_count = lambda: 0  # These cases script the card, so a real one will not do.
    readings = {"busy_util": 100, "is_util_scripted": 0} if utilization is None else {"util": utilization}
    rig.use_gpu(folder() / "driver").set_card(0, **readings)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return FakeCuda().install()


class OnGpu(Net):
    """Queues its work on the simulated GPU, and waits for it at the next copy, as pageable memory does."""

    device = torch.device("cpu")

    def __init__(self, gpu, extra=None, kernels_s=0.02):
        super().__init__(extra)
        self.gpu, self.kernels_s = gpu, kernels_s

    def forward(self, inputs):
        self.gpu.launch(self.kernels_s / 3)
        logits = self.layers(inputs)
        logits.register_hook(lambda gradient: self.gpu.launch(self.kernels_s * 2 / 3))
        return logits

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        self.gpu.wait()
        return batch
