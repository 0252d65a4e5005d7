"""Rank zero of a large job. Another process plays all the other ranks, through a real TCPStore."""

import contextlib
import dataclasses
import io
import json
import multiprocessing
import statistics
import time
from itertools import pairwise
from typing import Any
from unittest import mock

import lightning.pytorch as pl
from torch.distributed import PrefixStore, TCPStore

from benchmarks import rig
from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._lightning import trainer as adapter
from lightning_gpustats._ranks.exchange import Share
from lightning_gpustats._ranks.roster import Seat
from lightning_gpustats._records.summary import Gpu, Rank
from lightning_gpustats._views import text
from tests.helpers import read_tensorboard

EVERY, POINTS, STEP_S = 50, 20, 0.01
WORST_RANK = 5


def _play_other_ranks(world_size: int, commands: Any) -> None:
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    store = PrefixStore("lightning_gpustats", server)
    commands.send(server.port)
    worst = world_size - 8 + WORST_RANK
    for x in iter(commands.recv, None):
        for rank in range(1, world_size):
            uuid, util_pct = f"GPU-{rank:08x}", 12.0 if rank == worst else 95.0
            values = {
                "util_pct": util_pct,
                "mem_used_mib": 6e4,
                "power_w": 600.0,
                "torch_allocated_mib": 4e4 + x,
            }
            seat = Seat(rank, rank // 8, rank % 8, {uuid: rank % 8})
            message = {
                "seat": vars(seat),
                "windows": [[x, {uuid: values}]],
                "last_x": x,
                "energy_j": {uuid: x},
            }
            store.set(f"windows/{rank}", json.dumps({"run": 1, **message}))
            if x == EVERY * POINTS - 1:
                share = Share(
                    Rank(rank, gpu=uuid), (Gpu(uuid, util_pct=util_pct, util_readings=9),), final=True
                )
                store.set(f"share/{rank}", json.dumps({"run": 1, "share": dataclasses.asdict(share)}))


def _measure(world_size: int) -> tuple[float, float, int, str]:
    """The training thread's CPU time and extra wall time per step; the number of keys; and the report."""
    commands, theirs = multiprocessing.Pipe()
    others = multiprocessing.get_context("spawn").Process(target=_play_other_ranks, args=(world_size, theirs))
    others.start()
    store = TCPStore("127.0.0.1", commands.recv())
    ticks: list[tuple[float, float]] = []
    keys: set[str] = set()

    class OthersKeepUp(pl.Callback):
        def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
            trainer.logger.save()
            keys.update(read_tensorboard(trainer.logger.log_dir))

        def on_train_batch_start(self, trainer: pl.Trainer, *args: Any) -> None:
            time.sleep(STEP_S)  # A job of this size has no empty steps.
            if (trainer.global_step + 1) % EVERY == 0:
                commands.send(trainer.global_step)

    monitor = GPUStatsMonitor()
    model = rig.Empty(EVERY, lambda: ticks.append((time.thread_time(), time.perf_counter())))
    with (
        mock.patch.object(pl.Trainer, "world_size", world_size),
        mock.patch.object(adapter, "process_group_store", lambda: store),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        rig.fit(model, EVERY * POINTS, callbacks=[OthersKeepUp(), monitor])
    commands.send(None)
    others.join()
    assert monitor.summary is not None
    assert not monitor.summary.missing_ranks
    cpu_s, wall_s = (statistics.mean(b[n] - a[n] for a, b in pairwise(ticks[1:])) / EVERY for n in (0, 1))
    return 1e6 * cpu_s, 1e6 * (wall_s - STEP_S), len(keys), " ".join(text.render(monitor.summary).split())


def run() -> None:
    print("\nRank zero's training thread, for each step of 10 ms (Lightning's own work included)")
    cpu_us = {}
    for world_size in (8, 64, 1024):
        cpu_us[world_size], wall_us, charts, report = _measure(world_size)
        worst = report.partition("lowest ")[2].partition(",")[0]
        print(
            f"  {world_size:>5} ranks: CPU {cpu_us[world_size]:.0f} us, wall {wall_us:.0f} us, "
            f"{charts} keys; lowest utilization {worst}"
        )
    print(f"  CPU time, 1,024 ranks / 8   {cpu_us[1024] / cpu_us[8]:.2f}   target: at most 2")
