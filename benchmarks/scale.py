"""Rank zero of a large job. Another process plays all the other ranks, through a real TCPStore."""

import contextlib
import io
import multiprocessing
import statistics
import time
from dataclasses import replace
from itertools import pairwise
from typing import Any
from unittest import mock

import lightning.pytorch as pl
from torch.distributed import PrefixStore, TCPStore

from benchmarks import rig
from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._adapters.lightning.framework import TRAINER
from lightning_gpustats._core.job import JobInfo
from lightning_gpustats._core.ranks.channel import RankSummary
from lightning_gpustats._core.ranks.labels import GpuLabels, RankInfo
from lightning_gpustats._core.ranks.sender import Sender
from lightning_gpustats._private_api import distributed
from lightning_gpustats._records.gpu import Gpu
from lightning_gpustats._records.options import Options
from lightning_gpustats._records.report_json import to_json
from lightning_gpustats._util.clock import Deadline
from lightning_gpustats._util.notices import Notices
from tests.helpers import read_tensorboard

EVERY, POINTS, STEP_S = 50, 60, 0.01
WORST_RANK = 5


def _play_other_ranks(world_size: int, commands: Any) -> None:
    """With the product's own senders, which take turns on one thread and share one connection."""
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    commands.send(server.port)
    job = JobInfo(TRAINER, None, world_size=world_size, nodes=world_size // 8, store=_Shared(server))
    labels, worst = GpuLabels(Options(), world_size, job.nodes), world_size - 8 + WORST_RANK
    senders = {}
    for rank in range(1, world_size):
        info = RankInfo(rank, rank // 8, rank % 8, {f"GPU-{rank:08x}": rank % 8})
        senders[rank] = Sender(labels, info, job, Notices(rank), 5.0)
        senders[rank].connect()
    commands.send("ready")
    for step, own in iter(commands.recv, None):
        for rank, sender in senders.items():
            (uuid,), util_pct = sender.info.cards, 12.0 if rank == worst else 95.0
            gpu = Gpu(uuid, util_pct=util_pct, util_readings=9)
            summary = RankSummary(replace(own, rank=rank, gpu=uuid), (gpu,), final=step == EVERY * POINTS - 1)
            sender.summarize = lambda summary=summary: summary
            sender.energy_j[uuid] = step
            sender.send("driver", step, {uuid: {"util_pct": util_pct, "mem_used_mib": 6e4, "power_w": 600.0}})
            sender.send("allocator", step, {uuid: {"torch_allocated_mib": 4e4 + step}})
            if summary.final:
                sender.close(summary, Deadline(0.0))
            sender.exchange()
        commands.send("sent")


class _Shared(PrefixStore):
    def __init__(self, store: TCPStore) -> None:
        super().__init__("job", store)

    def clone(self) -> "_Shared":
        return self


def _measure(world_size: int) -> tuple[float, float, int, str]:
    """The training thread's CPU time and extra wall time per step; the number of keys; and the report."""
    commands, far_end = multiprocessing.Pipe()
    others = multiprocessing.get_context("spawn").Process(
        target=_play_other_ranks, args=(world_size, far_end)
    )
    others.start()
    store = PrefixStore("job", TCPStore("127.0.0.1", commands.recv()))
    commands.recv()
    # What a real rank has to tell, so that the messages are of their real size.
    with contextlib.redirect_stdout(io.StringIO()):
        rig.fit(rig.Empty(1, lambda: time.sleep(STEP_S)), 100, callbacks=[sample := GPUStatsMonitor()])
    assert sample.summary is not None
    theirs = sample.summary.rank_zero
    ticks: list[tuple[float, float]] = []
    keys: set[str] = set()

    class OthersKeepUp(pl.Callback):
        def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
            for _ in range(POINTS):  # One process needs longer than a thousand would.
                commands.recv()
            trainer.logger.save()
            keys.update(read_tensorboard(trainer.logger.log_dir))

        def on_train_batch_start(self, trainer: pl.Trainer, *args: Any) -> None:
            time.sleep(STEP_S)  # A job of this size has no empty steps.
            if (trainer.global_step + 1) % EVERY == 0:
                commands.send((trainer.global_step, theirs))

    monitor = GPUStatsMonitor()
    model = rig.Empty(EVERY, lambda: ticks.append((time.thread_time(), time.perf_counter())))
    with (
        mock.patch.object(pl.Trainer, "world_size", world_size),
        mock.patch.object(distributed, "default_store", lambda: store),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        rig.fit(model, EVERY * POINTS, callbacks=[OthersKeepUp(), monitor])
    commands.send(None)
    others.join()
    assert monitor.summary is not None
    assert not monitor.summary.missing_ranks, f"{len(monitor.summary.missing_ranks)} ranks were not heard"
    print(f"  {world_size:>5} ranks: gpustats.json takes {len(to_json(monitor.summary)) / 2**20:.2f} MiB")
    cpu_s, wall_s = (statistics.mean(b[n] - a[n] for a, b in pairwise(ticks[1:])) / EVERY for n in (0, 1))
    return 1e6 * cpu_s, 1e6 * (wall_s - STEP_S), len(keys), " ".join(str(monitor.summary).split())


def run() -> None:
    print("\nRank zero's training thread, for each step of 10 ms (Lightning's own work included)")
    cpu_us, wall_us = {}, {}
    for world_size in (8, 64, 1024):
        cpu_us[world_size], wall_us[world_size], charts, report = _measure(world_size)
        worst = report.partition("lowest ")[2].partition(",")[0]
        print(
            f"  {world_size:>5} ranks: CPU {cpu_us[world_size]:.0f} us, wall {wall_us[world_size]:.0f} us, "
            f"{charts} keys; lowest utilization {worst}"
        )
    for name, us in (("CPU time", cpu_us), ("wall time", wall_us)):
        print(f"  {name + ', 1,024 ranks / 8':<28}{us[1024] / us[8]:.2f}   target: at most 2")
