"""A model and data with planted times, and readers for what real loggers wrote."""

import csv
import json
import logging
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.utils.data import DataLoader, Dataset

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._topics.gpu.driver.poller import GpuPoller
from tests.sim.cuda import RealClock

ROOT = Path(__file__).parent.parent
BATCH_SIZE = 4
QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


class Rig:
    """Where planted time goes. The `clock` and `cuda` fixtures fill it in."""

    clock = RealClock
    gpu = None
    driver = None


def host_work(ms):
    if ms:
        Rig.clock.sleep(ms / 1000)  # asleep


def torch_work(ms):
    """The host's time inside torch, as in launching kernels."""
    host_work(ms)


def device_work(ms):
    """Queued on the GPU where there is one."""
    if Rig.gpu:
        Rig.gpu.launch(ms / 1000)
    else:
        torch_work(ms)


def wait_for_device():
    if Rig.gpu:
        Rig.gpu.wait()


def free_to_read(tensor):
    """A copy that counts as on the host. Lightning reads what is logged, and would wait for the GPU."""
    if not Rig.gpu:
        return tensor
    with torch._C.DisableTorchFunction():
        return tensor.detach().clone()


class Rows(Dataset):
    """`ms` is the time to load a batch, or a function of the batch's index that gives it."""

    def __init__(self, batches, ms):
        self.batches, self.ms = batches, ms

    def __len__(self):
        return int(self.batches * BATCH_SIZE)

    def __getitem__(self, row):
        if row % BATCH_SIZE == 0:
            host_work(self.ms(row // BATCH_SIZE) if callable(self.ms) else self.ms)
        return torch.full((2,), row % 7 / 7)


def loader(batches=20, ms=0, **options):
    return DataLoader(Rows(batches, ms), BATCH_SIZE, **options)


class SlowSGD(torch.optim.SGD):
    ms = 0

    def step(self, closure=None):
        loss = super().step(closure)
        device_work(self.ms)
        return loss


class Planted:
    """Times are in ms. `at` maps a global step to something to do as it begins.

    Its steps wait for the GPU only at the batch's copy, and with `pinned` not even there.
    """

    def __init__(self, forward=0, backward=0, optimizer=0, transfer=0, validation=0, pinned=False, at=None):
        super().__init__()
        self.ms = {"forward": forward, "backward": backward, "optimizer": optimizer, "transfer": transfer}
        self.validation_ms, self.pinned, self.at = validation, pinned, dict(at or {})
        self.layer = torch.nn.Linear(2, 1)
        torch.nn.init.ones_(self.layer.weight)
        torch.nn.init.zeros_(self.layer.bias)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        device_work(self.ms["transfer"])
        if not self.pinned:
            wait_for_device()
        return batch

    def loss(self, batch):
        self.at.pop(self.global_step, lambda: None)()
        device_work(self.ms["forward"])
        loss = self.layer(batch).square().mean()
        if loss.requires_grad:
            loss.register_hook(lambda _: device_work(self.ms["backward"]))
        return loss

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", free_to_read(loss), prog_bar=True, batch_size=BATCH_SIZE)
        return loss

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        device_work(self.validation_ms)

    predict_step = validation_step = test_step

    def configure_optimizers(self):
        optimizer = SlowSGD(self.parameters(), lr=0.01)
        optimizer.ms = self.ms["optimizer"]
        return optimizer


class SlowBackward(torch.autograd.Function):
    """Passes a loss on. Its backward is the model's own work, which that of a hook need not be."""

    @staticmethod
    def forward(context, loss, ms):
        context.ms = ms
        return loss.clone()

    @staticmethod
    def backward(context, gradient):
        device_work(context.ms)
        return gradient, None


class Model(Planted, pl.LightningModule):
    pass


class TwoOptimizers(Model):
    def __init__(self, **times):
        super().__init__(**times)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            loss = self.loss(batch)
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        self.log("loss", free_to_read(loss), batch_size=BATCH_SIZE)

    def configure_optimizers(self):
        return [super().configure_optimizers(), super().configure_optimizers()]


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        wait_for_device()
        host_work(400)
        super().save_checkpoint(*args, **kwargs)

    def remove_checkpoint(self, path):
        host_work(100)
        super().remove_checkpoint(path)


def trainer_with(*callbacks, namespace=pl, **options):
    defaults = {
        "accelerator": "cuda" if Rig.gpu else "cpu",
        "devices": 1,
        "max_epochs": 1,
        "log_every_n_steps": 5,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": any(isinstance(c, namespace.callbacks.Checkpoint) for c in callbacks),
        **QUIET,
    }
    if "logger" not in options and not options.get("barebones"):
        options["logger"] = namespace.loggers.CSVLogger("logs")
        assert options["logger"].version >= 0  # Settled now, so that forked ranks and their parent agree.
    return namespace.Trainer(callbacks=list(callbacks), **{**defaults, **options})


class Fit:
    """One fit of a real Trainer, and what it left behind."""

    def __init__(
        self, model=None, data=None, *callbacks, val=None, ckpt=None, monitor=None, raises=None, **options
    ):
        self.monitor = monitor if isinstance(monitor, GPUStatsMonitor) else GPUStatsMonitor(**(monitor or {}))
        self.model = Model(forward=100) if model is None else model
        self.trainer = trainer_with(self.monitor, *callbacks, **options)
        arguments = (self.model, loader() if data is None else data, val)
        if raises:
            with pytest.raises(raises) as caught:
                self.trainer.fit(*arguments, ckpt_path=ckpt)
            self.error = caught.value
        else:
            self.trainer.fit(*arguments, ckpt_path=ckpt)
        self.summary = self.monitor.summary

    @property
    def series(self):
        return read_csv(self.trainer.logger.log_dir)

    def values(self, key):
        return set(self.series.get(key, {}).values())

    @property
    def codes(self):
        return [finding.code for finding in self.summary.findings]

    def finding(self, code):
        assert code in self.codes, self.summary.verdict
        return self.summary.findings[self.codes.index(code)]

    @property
    def saved(self):
        return json.loads(Path(self.trainer.logger.log_dir, "gpustats.json").read_text())


def _by_key_and_x(points):
    series = defaultdict(dict)
    for key, x, value in points:
        assert x > max(series[key], default=-1), f"{key} goes back or has two points at {x}"
        series[key][x] = value
    return dict(series)


def read_csv(folder):
    path = Path(folder, "metrics.csv")
    if not path.exists():
        return {}
    with open(path, newline="") as file:
        rows = [(int(row.pop("step")), row) for row in csv.DictReader(file)]
    return _by_key_and_x((k, x, float(v)) for x, row in rows for k, v in row.items() if v and k != "epoch")


def event_values(folder):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    # Not by name: within one second, a process's tenth file would come before its ninth.
    paths = sorted(
        Path(folder).glob("events*"), key=lambda p: (p.name.split(".")[3], p.stem, int(p.suffix[1:]))
    )
    events = [event for path in paths for event in LegacyEventFileLoader(str(path)).Load()]
    return [(event.step, value) for event in events for value in event.summary.value]


def read_tensorboard(folder):
    scalars = [(x, v) for x, v in event_values(folder) if v.HasField("simple_value")]
    return _by_key_and_x(
        (v.tag, x, v.simple_value) for x, v in scalars if v.tag not in ("epoch", "hp_metric")
    )


def about(ms):
    """The bound on a planted time."""
    return pytest.approx(ms, rel=0.15, abs=2.5)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)


class PollerSpy:
    """Lets a test wait until the driver's thread has dealt with the query that is out."""

    def __init__(self, monkeypatch):
        self.pollers, start = [], GpuPoller.__init__
        monkeypatch.setattr(GpuPoller, "__init__", lambda new, *a: self.pollers.append(new) or start(new, *a))

    def await_answer(self):
        wait_until(lambda: self.pollers[-1].running is None)


def python(*arguments, env=None, check=True):
    """A fresh interpreter that can import the tests' stand-ins."""
    env = dict(env or {**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), env.get("PYTHONPATH"))))
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", timeout=280)
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


@contextmanager
def hearing_warnings():
    """Gives a list that fills with the monitor's warnings."""
    lines = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("lightning_gpustats").addHandler(handler)
    yield lines
    logging.getLogger("lightning_gpustats").removeHandler(handler)
