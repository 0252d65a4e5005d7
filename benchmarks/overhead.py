"""Time added to each step of an empty model, beside other monitors."""

import statistics
import subprocess
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor

from benchmarks import rig, traceml_peer
from benchmarks.turns import Player, fastest_tenth, take, train, train_afresh
from lightning_gpustats import GPUStatsMonitor
from tests.sim.driver import Driver

BLOCKS = 5
SHORT_RUN_STEPS = 400
BARE, TRACEML, TRACEML_OFF = "bare", "TraceML (CPU)", "bare, under TraceML's launcher"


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


class Added:
    """Microseconds over the bare Trainer, by the fastest tenth of all turns, and of each block."""

    def __init__(self, times: list[float], bare: list[float]) -> None:
        size = len(times) // BLOCKS
        spans = [slice(start, start + size) for start in range(0, BLOCKS * size, size)]
        self.blocks = [fastest_tenth(times[span]) - fastest_tenth(bare[span]) for span in spans]
        self.us = fastest_tenth(times) - fastest_tenth(bare)
        self.mean_us = statistics.mean(times) - statistics.mean(bare)

    def __str__(self) -> str:
        spread = f"{min(self.blocks):.0f} to {max(self.blocks):.0f}"
        return f"{self.us:6.0f} us  ({spread}; mean of all turns {self.mean_us:.0f})"

    def share_of(self, other: "Added") -> str:
        shares = [ours / theirs for ours, theirs in zip(self.blocks, other.blocks, strict=True)]
        means = self.mean_us / other.mean_us
        spread = f"{min(shares):.3f} to {max(shares):.3f}"
        return f"{self.us / other.us:6.3f}     ({spread}; of the means {means:.3f})"


def measure(title: str, players: dict[str, Player], turns: int, steps: int = 50) -> dict[str, Added]:
    """`players` holds the bare Trainers too."""
    times = dict(zip(players, take(list(players.values()), turns, steps), strict=True))
    print(f"\n{title}. A bare step takes {fastest_tenth(times[BARE]):.0f} us; added to it:")
    added = {
        name: Added(times[name], times[TRACEML_OFF if name == TRACEML else BARE])
        for name in players
        if name not in (BARE, TRACEML_OFF)
    }
    for name, figure in added.items():
        print(f"  {name:<28}{figure}", flush=True)
    return added


def _each_alone(*callbacks: pl.Callback, **options: Any) -> dict[str, Player]:
    alone = {
        type(callback).__name__: partial(train, callbacks=[callback], **options) for callback in callbacks
    }
    return {BARE: partial(train, **options), **alone}


def _print_share(added: dict[str, Added], peer: str, target: float) -> None:
    print(
        f"  {f'ours / {peer}':<28}{added['GPUStatsMonitor'].share_of(added[peer])}  target: at most {target}"
    )


def against_peers(turns: int, *, with_traceml: bool) -> None:
    peers = _each_alone(pl.Callback(), GPUStatsMonitor(), DeviceStatsMonitor(), BlockingSmi())
    if with_traceml:
        traceml_peer.install()
        peers[TRACEML] = partial(traceml_peer.play, traced=True)
        peers[TRACEML_OFF] = partial(traceml_peer.play, traced=False)
    usual = measure("log_every_n_steps=50", peers, turns)
    _print_share(usual, "DeviceStatsMonitor", 0.167)
    if with_traceml:
        _print_share(usual, TRACEML, 0.6)
    dense = {"log_every_n_steps": 1}
    defaults = {"enable_progress_bar": True, "enable_checkpointing": True}
    for title, options in (
        ("log_every_n_steps=50, with the progress bar and checkpoints", defaults),
        ("log_every_n_steps=1", dense),
        ("log_every_n_steps=1, with the progress bar and checkpoints", dense | defaults),
    ):
        players = _each_alone(GPUStatsMonitor(), DeviceStatsMonitor(), **options)
        is_dense = "log_every_n_steps" in options
        added = measure(title, players, turns // 2, steps=10 if is_dense else 50)
        _print_share(added, "DeviceStatsMonitor", 0.067 if is_dense else 0.167)


def in_short_runs(turns: int) -> None:
    players: dict[str, Player] = {BARE: partial(train_afresh, make_callbacks=list)}
    for kind in (GPUStatsMonitor, DeviceStatsMonitor):
        players[kind.__name__] = partial(train_afresh, make_callbacks=lambda kind=kind: [kind()])
    title = f"A new fit of {SHORT_RUN_STEPS} steps each time, with its start and its report"
    added = measure(title, players, max(BLOCKS, turns // 5), steps=SHORT_RUN_STEPS)
    _print_share(added, "DeviceStatsMonitor", 0.167)


def against_a_slow_driver(driver: Driver, turns: int) -> None:
    driver.delay(1, power=0.5)
    driver.set(smi_latency=0)
    players: dict[str, Player] = {BARE: train}
    for backend in ("nvml", "nvidia-smi"):
        for card, ms in ((2, 0), (1, 500)):
            monitor = GPUStatsMonitor(backend=backend)
            players[f"{backend}, {ms} ms a query"] = partial(train, callbacks=[monitor], devices=[card])
    measure("By the driver's delay", players, turns)
    driver.set(smi_latency=rig.SMI_LATENCY_S)
