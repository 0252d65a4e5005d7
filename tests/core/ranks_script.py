"""Started by test_ranks.py, once for each rank. pynvml finds the simulated driver by its own search."""

import json
import os
import signal
import sys
import time

import torch.distributed as dist
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers import CSVLogger

from tests.helpers import Fit, Model, loader
from tests.sim.cuda import FakeCuda

ON_NODES = "NODE_RANK" in os.environ and sys.argv[1:] == ["nodes"]
FakeCuda([2 + int(os.environ["NODE_RANK"])] if ON_NODES else [0, 1]).install()


class Watcher(Callback):
    """Gives the steps a length, so that a busy machine skips no query."""

    def __init__(self):
        self.store_keys = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        time.sleep(0.05)
        if batch_idx > 5:
            self.store_keys.append(dist.distributed_c10d._get_default_store().num_keys())
        trainer.strategy.barrier()
        if os.environ.get("KILL_RANK_1") and (trainer.global_rank, batch_idx) == (1, 12):
            os.kill(os.getpid(), signal.SIGKILL)


def fit(version, batches, **options):
    watcher = Watcher()
    run = Fit(
        Model(),
        loader(batches),
        watcher,
        accelerator="cuda",
        logger=CSVLogger("logs", "fit", version),
        **options,
    )
    if run.trainer.is_global_zero:
        summary = run.summary
        ranks = [rank.rank for rank in summary.ranks]
        facts = {"steps": summary.steps, "ranks": ranks, "missing": summary.missing_ranks}
        print(json.dumps({**facts, "store_keys": watcher.store_keys}), flush=True)


if __name__ == "__main__":
    if ON_NODES:
        fit(0, 40, strategy="ddp", num_nodes=2)
    else:
        fit(0, 40, strategy=sys.argv[1], devices=2)
        if sys.argv[1] == "ddp":
            fit(1, 20, strategy="ddp", devices=2)
