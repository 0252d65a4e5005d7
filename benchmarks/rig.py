"""The machine and the empty model that every benchmark shares."""

import contextlib
import ctypes
import logging
import operator
import os
import platform
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import pynvml
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from tests.real_gpu.card import Card
from tests.sim import driver as sim
from tests.sim.cuda import FakeCuda

ROOT = Path(__file__).parent.parent
# In seconds, as reported for a recent driver on a GeForce card. The other calls take microseconds.
LATENCIES = {"fan": 4e-4, "processes": 2e-4, "mem_temp": 1.2e-3, "energy": 2.5e-3}
SMI_LATENCY_S = 0.01
BARE = {"enable_checkpointing": False, "enable_progress_bar": False}


class StoppableClock:
    sleep = staticmethod(time.sleep)

    def __init__(self) -> None:
        self._stopped_s = [0.0]
        # Made of built-ins, since a Python call at each reading would count against the monitor.
        self.now = map(
            operator.sub, iter(time.perf_counter, None), map(sum, repeat(self._stopped_s))
        ).__next__

    @property
    def stopped_s(self) -> float:
        return self._stopped_s[0]

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._stopped_s[0] += time.perf_counter() - began


CLOCK = StoppableClock()
"""The simulated GPU's."""
_card = Card()


def launch(seconds: float) -> None:
    """Queues a kernel that takes this long."""
    _card.work(seconds)


def use_gpu(folder: Path) -> sim.Driver | None:
    """The real GPU where there is one. Otherwise installs the simulated driver, and returns it."""
    if torch.cuda.device_count():  # Unlike is_available, this leaves the process fit to fork.
        return None
    sim.build(folder)
    os.environ.update(SIM_NVML_STATE=str(folder / "state"), PATH=f"{folder / 'bin'}:{os.environ['PATH']}")
    pynvml.nvmlLib = ctypes.CDLL(str(folder / "lib" / "libnvidia-ml.so.1"))
    driver = sim.Driver(folder / "state")
    driver.reset()
    driver.delay(0, **LATENCIES)
    driver.set_card(0, util=80)  # The empty model launches nothing, and an idle card is sampled more often.
    driver.set(smi_latency=SMI_LATENCY_S)
    _card.stand_in = FakeCuda(clock=CLOCK).install()
    return driver


def describe(driver: sim.Driver | None) -> str:
    gpu = "SIMULATED driver and CUDA"
    if driver is None:
        command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        gpu = f"{subprocess.check_output(command, text=True).splitlines()[0]}, as nvidia-smi names it"
    cpuinfo = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
    cpu = cpuinfo.partition("model name\t: ")[2].partition("\n")[0] or platform.processor()
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {pl.__version__}"
    return f"{gpu}; {os.cpu_count()} cores of {cpu}; {versions}"


def be_quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


class Empty(pl.LightningModule):
    """One weight. It calls `tick` every `every` steps, which needs no callback."""

    offset = 0
    kernel_s = 0.0

    def __init__(self, every: int, tick: Callable[[], object]) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.every, self.tick = every, tick

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        if self.kernel_s:  # Or the GPU would work on while another Trainer has its turn.
            batch.item()
        if batch_idx % self.every == self.offset:
            self.tick()
        if self.kernel_s:
            launch(self.kernel_s)
        loss = (self.weight * batch).sum()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.0)


def fit(model: Empty, steps: int, **options: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            **{"accelerator": "cuda", "devices": 1, **BARE, **options},
            max_steps=steps,
            logger=TensorBoardLogger(folder),
            enable_model_summary=False,
        )
        batch = torch.ones(1)
        trainer.fit(model, (batch for _ in range(steps)))
