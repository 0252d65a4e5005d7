"""The machine and the empty model that every benchmark shares."""

import contextlib
import ctypes
import io
import logging
import multiprocessing
import os
import platform
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import pynvml
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_gpustats import _time
from tests.sim import driver as sim
from tests.sim.cuda import FakeCuda

ROOT = Path(__file__).parent.parent
# In seconds, as reported for a recent driver on a GeForce card. The other calls take microseconds.
LATENCIES = {"fan": 4e-4, "processes": 2e-4, "mem_temp": 1.2e-3, "energy": 2.5e-3}
SMI_LATENCY_S = 0.01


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
    driver.set(smi_latency=SMI_LATENCY_S)
    FakeCuda().install()
    return driver


def describe(driver: sim.Driver | None) -> str:
    gpu = "SIMULATED driver and CUDA"
    if driver is None:
        command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        gpu = f"real {subprocess.check_output(command, text=True).splitlines()[0]}"
    cpuinfo = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
    cpu = cpuinfo.partition("model name\t: ")[2].partition("\n")[0] or platform.processor()
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {pl.__version__}"
    return f"{gpu}; {os.cpu_count()} cores of {cpu}; {versions}"


def be_quiet() -> None:
    warnings.simplefilter("ignore")
    for name in (
        "lightning",
        "lightning.pytorch",
        "lightning.fabric",
        "pytorch_lightning",
        "lightning_gpustats",
    ):
        logging.getLogger(name).setLevel(logging.ERROR)


class Empty(pl.LightningModule):
    """One weight. It calls `tick` every `every` steps, which needs no callback."""

    offset = 0

    def __init__(self, every: int, tick: Callable[[], object]) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.every, self.tick = every, tick

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        if batch_idx % self.every == self.offset:
            self.tick()
        loss = (self.weight * batch).sum()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.0)


class Pausing(Empty):
    """Pauses in the place of the validation loop, since a pause in a step would look like a stall."""

    def __init__(self, every: int, pause: Callable[[], object]) -> None:
        super().__init__(every, lambda: self.trainer.fit_loop.epoch_loop.val_loop.run())
        self.pause, self.offset = pause, every // 2

    def on_fit_start(self) -> None:
        self.trainer.fit_loop.epoch_loop.val_loop.run = self.pause


def fit(model: Empty, steps: int, **options: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            **{"accelerator": "cuda", "devices": 1, **options},
            max_steps=steps,
            logger=TensorBoardLogger(folder),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        batch = torch.ones(1)
        trainer.fit(model, (batch for _ in range(steps)))


def take_turns(variants: Sequence[dict[str, Any]], turns: int, steps: int = 50) -> list[list[float]]:
    """For each Trainer, given by its options, the mean step of each turn in microseconds.

    Each Trainer has a process of its own, and one runs at a time, so that a change in the machine's speed
    meets them all alike. A turn ends midway between log points, when no background work is left over.
    """
    context = multiprocessing.get_context("fork")
    batons = [context.Semaphore(0) for _ in variants]
    results = context.SimpleQueue()

    def train(number: int) -> None:
        times: list[float] = []
        began = paused_s = 0.0
        # Our clock stands still between turns, so that what we do once a second comes as often as in a run.
        _time.now = lambda: time.perf_counter() - paused_s

        def end_turn() -> None:
            nonlocal began, paused_s
            ended = time.perf_counter()
            times.append(1e6 * (ended - began) / steps)
            batons[(number + 1) % len(batons)].release()
            batons[number].acquire()
            began = time.perf_counter()
            paused_s += began - ended

        batons[number].acquire()
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                fit(Pausing(steps, end_turn), (turns + 2) * steps, **variants[number])
        finally:
            for _ in range(turns + 3):  # After an error, the others must not wait for us.
                batons[(number + 1) % len(batons)].release()
            results.put((number, times[2:]))

    processes = [context.Process(target=train, args=(number,)) for number in range(len(variants))]
    for process in processes:
        process.start()
    batons[0].release()
    by_number = dict(results.get() for _ in processes)
    for process in processes:
        process.join()
        if process.exitcode:
            raise RuntimeError("a Trainer failed")
    return [by_number[number] for number in range(len(variants))]


def fastest_tenth(times: Sequence[float]) -> float:
    """A figure that holds steady on a noisy machine."""
    return statistics.mean(sorted(times)[: max(1, len(times) // 10)])
