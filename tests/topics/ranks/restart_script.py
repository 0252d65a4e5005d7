"""Under torchrun: in the first attempt, rank 1 fails just before the monitor's setup, and rank 0 after it."""

import os
import time
from datetime import timedelta

import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback

from lightning_gpustats import GPUStatsMonitor
from tests.helpers import Model, loader, trainer_with

ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def fail_at_first(trainer, *_, **__):
    if (ATTEMPT, trainer.global_rank) == (0, 1):
        time.sleep(1)
        os._exit(1)


if __name__ == "__main__":
    # The agent's store outlives an attempt. Gloo must not find the last one's addresses in it, and we must.
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=120)))
    dist.init_process_group("gloo", store=dist.PrefixStore(str(ATTEMPT), store), rank=rank, world_size=size)
    dist.distributed_c10d._get_default_store = lambda: store
    monitor = GPUStatsMonitor()
    trainer = trainer_with(LambdaCallback(setup=fail_at_first), monitor, strategy="ddp", devices=2)
    trainer.fit(Model(forward=5), loader(40))
    if trainer.is_global_zero:
        summary = monitor.summary
        heard = [rank.rank for rank in summary.ranks]
        print(f"attempt {ATTEMPT} heard {heard}, missing {summary.missing_ranks}")
