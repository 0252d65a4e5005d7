"""Real DeepSpeed, on its accelerator for the CPU: no figure of one shard is given as the model's."""

import os
import sys

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import nn

from lightning_gpustats import GPUStatsMonitor, watch
from lightning_gpustats._outputs import files
from tests.helpers import python, trainer_with

WEIGHTS = 2 * (400 * 400 + 400)
"""Each matrix is large enough for ZeRO-3 to empty it between its uses."""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(400, 400), nn.Linear(400, 400))

    def forward(self, values):
        return {"loss": self.layers(values).square().mean()}


class Trained(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net(batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class WithoutTheCheckForCuda(DeepSpeedStrategy):
    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        import deepspeed

        return deepspeed.initialize(model=model, optimizer=optimizer, config=self.config)[:2]


def by_lightning(stage):
    sizes = {"allgather_bucket_size": 10**6, "reduce_bucket_size": 10**6}
    strategy = WithoutTheCheckForCuda(stage=stage, process_group_backend="gloo", overlap_comm=False, **sizes)
    trainer = trainer_with(
        GPUStatsMonitor(), strategy=strategy, devices=2, logger=False, default_root_dir="out"
    )
    trainer.fit(Trained(), torch.utils.data.DataLoader(torch.ones(64, 400), 4))


def by_transformers(stage):
    from transformers import Trainer, TrainingArguments

    zero = {"stage": stage, "allgather_bucket_size": 10**6, "reduce_bucket_size": 10**6}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto"}
    arguments = TrainingArguments("out", max_steps=8, deepspeed=config, report_to=[], save_strategy="no")
    trainer = Trainer(Net(), arguments, train_dataset=[{"values": torch.ones(400)}] * 200)
    with watch(trainer):
        trainer.train()


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("program", [by_lightning, by_transformers])
def test_figures_are_right_or_absent(program, stage):
    pytest.importorskip("deepspeed")
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29612",
    ]
    on_cpu = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    python("-m", *launcher, __file__, program.__name__, stage, env=os.environ | on_cpu)
    summary = files.read("out")
    assert (summary.settings["parameters"], summary.settings["trainable_parameters"]) == (WEIGHTS, WEIGHTS)
    assert (summary.modules, summary.rank_zero.memory_by_use_mib.known()) == ((), {})
    assert sum("the model is sharded" in gap for gap in summary.not_measured) == 2


if __name__ == "__main__":
    import deepspeed.comm.torch

    deepspeed.comm.torch.build_shm_op = lambda: None  # It is optional, and takes minutes to compile.
    globals()[sys.argv[1]](int(sys.argv[2]))
