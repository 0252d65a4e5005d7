"""Time added to each step of an empty model, beside other monitors."""

import math
import operator
import statistics
import subprocess
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor

from benchmarks import rig, traceml_peer
from benchmarks.turns import Player, fastest_tenth, take, train
from lightning_gpustats import GPUStatsMonitor
from tests.sim.driver import Driver

INTERVAL_STEPS = 50
_TURNS_IN_INTERVAL = 5
BLOCKS = 20
_STUDENTS_T = 2.09
DEFAULTS = {"enable_progress_bar": True, "enable_checkpointing": True}
OURS = "GPUStatsMonitor"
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
    """Microseconds over the bare Trainer: by the mean of all turns, and by their fastest tenth."""

    def __init__(self, times: list[float], bare: list[float]) -> None:
        size = max(1, len(times) // BLOCKS)
        extra = list(map(operator.sub, times, bare))
        # Neighbouring turns share the machine's mood, so whole blocks of them count as one observation.
        self.blocks = [statistics.mean(extra[start : start + size]) for start in range(0, len(extra), size)]
        self.mean_us = statistics.mean(extra)
        self.fastest_us = fastest_tenth(times) - fastest_tenth(bare)

    @property
    def margin_us(self) -> float:
        """Half of the mean's 95% interval."""
        return _STUDENTS_T * statistics.stdev(self.blocks) / math.sqrt(len(self.blocks))

    def __str__(self) -> str:
        return f"{self.mean_us:6.0f} +- {self.margin_us:.0f} us  (fastest tenth {self.fastest_us:.0f})"

    def share_of(self, other: "Added") -> str:
        share = self.mean_us / other.mean_us
        margin = math.hypot(self.margin_us, share * other.margin_us) / abs(other.mean_us)
        return f"{share:6.3f} +- {margin:.3f}  (fastest tenth {self.fastest_us / other.fastest_us:.3f})"


def time_intervals(players: list[Player], intervals: int, steps: int) -> list[list[float]]:
    """The machine's speed changes within a log interval, so the players take several turns in each."""
    parts = _TURNS_IN_INTERVAL if steps == INTERVAL_STEPS else 1
    return [
        [statistics.mean(turns[start : start + parts]) for start in range(0, len(turns), parts)]
        for turns in take(players, intervals * parts, steps // parts)
    ]


def measure(
    title: str, players: dict[str, Player], turns: int, steps: int = INTERVAL_STEPS
) -> dict[str, Added]:
    """`players` holds the bare Trainers too. Each of `turns` gives one figure, for this many steps."""
    times = dict(zip(players, time_intervals(list(players.values()), turns, steps), strict=True))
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


def _print_share(added: dict[str, Added], peer: str, target: str) -> None:
    print(f"  {f'ours / {peer}':<28}{added[OURS].share_of(added[peer])}  target: {target}")


def against_peers(turns: int, *, with_traceml: bool) -> None:
    peers = _each_alone(pl.Callback(), GPUStatsMonitor(), DeviceStatsMonitor(), BlockingSmi())
    if with_traceml:
        traceml_peer.install()
        peers[TRACEML] = partial(traceml_peer.play, traced=True)
        peers[TRACEML_OFF] = partial(traceml_peer.play, traced=False)
    usual = measure("log_every_n_steps=50", peers, turns)
    _print_share(usual, "DeviceStatsMonitor", "1/6 by the fastest tenth")
    if with_traceml:
        _print_share(usual, TRACEML, "0.6")
    dense = {"log_every_n_steps": 1}
    for title, options in (
        ("log_every_n_steps=50, with the progress bar and checkpoints", DEFAULTS),
        ("The same, with a kernel of 3 ms in each step", DEFAULTS | {"kernel_s": 0.003}),
        ("log_every_n_steps=1", dense),
        ("log_every_n_steps=1, with the progress bar and checkpoints", dense | DEFAULTS),
    ):
        players = _each_alone(GPUStatsMonitor(), DeviceStatsMonitor(), **options)
        is_dense = "log_every_n_steps" in options
        added = measure(
            title, players, turns // 4 if is_dense else turns, steps=10 if is_dense else INTERVAL_STEPS
        )
        _print_share(added, "DeviceStatsMonitor", "0.03" if is_dense else "1/4 by the means")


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
