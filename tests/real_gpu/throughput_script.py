"""`python -m tests.real_gpu.throughput_script CASE` trains on the GPU, and prints its figures as JSON."""

import json
import os
import sys
import time

import lightning.pytorch as pl
import torch

from lightning_gpustats import GPUStatsMonitor
from tests.helpers import QUIET

IS_REAL = os.environ.get("GPUSTATS_TEST_GPU") != "simulated"
SIZE, STEPS, FIRST_TIMED = (8192 if IS_REAL else 32), 60, 10


class Timed(pl.LightningModule):
    """A stopwatch runs over the steady steps."""

    def __init__(self, net):
        super().__init__()
        self.net, self.times = net, []

    def on_train_start(self):
        if not IS_REAL and hasattr(self.net, "_orig_mod"):  # Or dynamo asks the stand-in for what it lacks.
            torch.cuda.is_available = lambda: False

    def on_train_end(self):
        if not IS_REAL:
            torch.cuda.is_available = lambda: True

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx + 1 in (FIRST_TIMED, STEPS):
            torch.cuda.synchronize()
            self.times.append(time.perf_counter())

    def training_step(self, batch, batch_idx):
        return self.net(batch["rows"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def train(net, batch, **options):
    model, monitor = Timed(net), GPUStatsMonitor(**options)
    switches = {"logger": False, "enable_checkpointing": False, **QUIET}
    trainer = pl.Trainer(accelerator="cuda", devices=1, max_epochs=1, callbacks=[monitor], **switches)
    trainer.fit(model, (batch for _ in range(STEPS)))
    own = monitor.summary.rank_zero
    return {
        **vars(own.throughput),
        "step_s": own.step_ms / 1000,
        "stopwatch_s": (model.times[1] - model.times[0]) / (STEPS - FIRST_TIMED),
        "not_measured": monitor.summary.not_measured,
    }


def matmul():
    net = torch.nn.Linear(SIZE, SIZE, bias=False, dtype=torch.bfloat16)
    batch = {"rows": torch.randn(2 * SIZE, SIZE, dtype=torch.bfloat16).to("cuda")}
    known = {} if IS_REAL else {"peak_tflops": 1e-4}
    return {**train(net, batch, flops="count", **known), "flops": 2 * 2 * (2 * SIZE) * SIZE**2}


def layers(mode):
    """Convolution, attention and matrix products. Trained twice, to see that counting changes nothing."""
    from torch._dynamo.utils import counters

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.project = torch.nn.Conv2d(4, 4, 1, bias=False), torch.nn.Linear(64, 192)

        def forward(self, rows):
            heads = self.project(self.stem(rows)).chunk(3, -1)
            return torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)

    how = {"mode": mode} if IS_REAL else {"backend": "aot_eager"}

    def once(flops):
        torch.manual_seed(0)
        torch._dynamo.reset()
        counters.clear()
        net, rows = Net().bfloat16(), torch.randn(2, 4, 64, 64, dtype=torch.bfloat16)
        figures = train(net if mode == "eager" else torch.compile(net, **how), {"rows": rows}, flops=flops)
        weights = sum(weight.double().abs().sum().item() for weight in net.parameters())
        return {**figures, "graphs": counters["stats"]["unique_graphs"], "weights": weights}

    rows = 2 * 4 * 64
    flops = 2 * (2 * rows * 64 * 4) + 3 * (2 * rows * 64 * 192) + 3 * (4 * rows * 64 * 64)
    return {"plain": once(None), "counted": once("count"), "flops": flops}


def mask():
    ids = torch.ones(64, 4096, dtype=torch.long).to("cuda")
    real = (torch.arange(4096) < 3072).long().repeat(64, 1).to("cuda")
    batch = {"rows": torch.randn(SIZE, SIZE).to("cuda"), "input_ids": ids, "attention_mask": real}
    return train(torch.nn.Linear(SIZE, SIZE // 8), batch)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
