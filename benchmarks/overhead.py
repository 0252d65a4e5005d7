"""Time added to each step of an empty model, beside other monitors."""

import statistics
import subprocess
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor

from benchmarks import rig, traceml_peer
from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._run import steps
from tests.sim.driver import Driver

BLOCKS = 5


class BlockingSmi(pl.Callback):
    """The plain way: run nvidia-smi on the training thread at each log point."""

    FIELDS = ("utilization.gpu", "memory.used", "memory.free", "utilization.memory")

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.uuid = f"GPU-{torch.cuda.get_device_properties(module.device).uuid}"

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        if trainer.logger and trainer.global_step % trainer.log_every_n_steps == 0:
            command = [
                "nvidia-smi",
                f"--query-gpu={','.join(self.FIELDS)}",
                "--format=csv,noheader,nounits",
                f"--id={self.uuid}",
            ]
            row = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[0]
            values = dict(zip(self.FIELDS, map(float, row.split(",")), strict=True))
            trainer.logger.log_metrics(values, trainer.global_step)


class MarkingInFull(GPUStatsMonitor):
    """As for steps of 5 ms or more. Each variant has its own process, so the change stays here."""

    def setup(self, *args: Any, **kwargs: Any) -> None:
        steps.LEAST_SHARE_MARKED = 1.0
        super().setup(*args, **kwargs)


class Added:
    """Microseconds over the bare Trainer, by the fastest tenth of all turns, and of each block."""

    def __init__(self, times: list[float], bare: list[float]) -> None:
        size = len(times) // BLOCKS
        spans = [slice(start, start + size) for start in range(0, BLOCKS * size, size)]
        self.blocks = [rig.fastest_tenth(times[span]) - rig.fastest_tenth(bare[span]) for span in spans]
        self.us = rig.fastest_tenth(times) - rig.fastest_tenth(bare)
        self.mean_us = statistics.mean(times) - statistics.mean(bare)

    def __str__(self) -> str:
        spread = f"{min(self.blocks):.0f} to {max(self.blocks):.0f}"
        return f"{self.us:6.0f} us  ({spread}; mean of all turns {self.mean_us:.0f})"

    def share_of(self, other: "Added") -> str:
        shares = [ours / theirs for ours, theirs in zip(self.blocks, other.blocks, strict=True)]
        return f"{self.us / other.us:6.3f}     ({min(shares):.3f} to {max(shares):.3f})"


def measure(title: str, variants: dict[str, dict[str, Any]], turns: int, every: int = 50) -> dict[str, Added]:
    options = [{"log_every_n_steps": every, **variant} for variant in ({}, *variants.values())]
    bare, *others = rig.take_turns(options, turns, steps=max(every, 10))
    print(f"\n{title}. A bare step takes {rig.fastest_tenth(bare):.0f} us; added to it:")
    added = {name: Added(times, bare) for name, times in zip(variants, others, strict=True)}
    for name, figure in added.items():
        print(f"  {name:<28}{figure}", flush=True)
    return added


def _each_alone(*callbacks: pl.Callback) -> dict[str, dict[str, Any]]:
    return {type(callback).__name__: {"callbacks": [callback]} for callback in callbacks}


def against_peers(turns: int, *, with_traceml: bool) -> None:
    peers = _each_alone(pl.Callback(), GPUStatsMonitor(), DeviceStatsMonitor(), BlockingSmi())
    peers["ours, every step in full"] = {"callbacks": [MarkingInFull()]}
    usual = measure("log_every_n_steps=50", peers, turns)
    ours = usual["GPUStatsMonitor"]
    print(
        f"  ours / DeviceStatsMonitor   {ours.share_of(usual['DeviceStatsMonitor'])}  target: at most 0.167"
    )
    if with_traceml:
        theirs = Added(*traceml_peer.measure(BLOCKS, turns // BLOCKS))
        print(f"  {'TraceML (CPU Trainer)':<28}{theirs}")
        print(f"  ours / TraceML              {ours.share_of(theirs)}  target: at most 0.5")
    dense = measure(
        "log_every_n_steps=1", _each_alone(GPUStatsMonitor(), DeviceStatsMonitor()), turns // 2, 1
    )
    share = dense["GPUStatsMonitor"].share_of(dense["DeviceStatsMonitor"])
    print(f"  ours / DeviceStatsMonitor   {share}  target: at most 0.1")


def against_a_slow_driver(driver: Driver, turns: int) -> None:
    driver.delay(1, power=0.5)
    driver.set(smi_latency=0)
    variants = {
        f"{backend}, {ms} ms a query": {"callbacks": [GPUStatsMonitor(backend=backend)], "devices": [card]}
        for backend in ("nvml", "nvidia-smi")
        for card, ms in ((2, 0), (1, 500))
    }
    measure("By the driver's delay", variants, turns)
    driver.set(smi_latency=rig.SMI_LATENCY_S)
