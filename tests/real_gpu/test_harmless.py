"""The monitor must not end or change a run on real hardware. These have not yet run on a card.

Each test starts this file in a process that sees the GPU.
"""

import gc
import json
import sys

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_gpustats import GPUStatsMonitor
from tests.helpers import trainer_with
from tests.real_gpu import test_readings as real
from tests.real_gpu.card import this_machines_card

pytestmark = [pytest.mark.gpu, *real.pytestmark[1:]]
WIDTH = 64


class Text(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        linear = torch.nn.Linear
        self.net = torch.nn.Sequential(linear(WIDTH, WIDTH), torch.nn.GELU(), linear(WIDTH, WIDTH))
        self.tested = 0

    def training_step(self, batch, batch_idx):
        return self.net(batch["rows"]).square().mean()

    def test_step(self, batch, batch_idx):
        self.tested += 1

    validation_step = test_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def batches(count):
    """The mask is on the GPU, so that the monitor copies its count into pinned memory."""
    rows = torch.linspace(-1, 1, 8 * WIDTH).view(8, WIDTH).to("cuda")
    mask = torch.ones(8, WIDTH, dtype=torch.long, device="cuda")
    return [{"rows": rows, "input_ids": mask, "attention_mask": mask}] * count


class Collecting(Dataset):
    """Any worker that makes many objects sets off a collection."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        gc.collect()
        return torch.ones(WIDTH)


def forking_loader():
    return DataLoader(Collecting(), num_workers=1, multiprocessing_context="fork")


def trainer(*callbacks, **options):
    return trainer_with(*callbacks, accelerator="cuda", **options)


def fit_then_test():
    gc.disable()  # So that the fit's garbage is still there when the worker is forked.
    model = Text()
    monitored = trainer(GPUStatsMonitor())
    monitored.fit(model, iter(batches(60)))
    monitored.test(model, forking_loader(), verbose=False)
    return model.tested


def fork_during_a_fit():
    gc.disable()
    model = Text()
    trainer(GPUStatsMonitor(), val_check_interval=20).fit(model, iter(batches(40)), forking_loader())
    return model.tested


def trip_an_assert():
    class Failing(Text):
        def training_step(self, batch, batch_idx):
            if batch_idx == 40:
                this_machines_card().trip_an_assert()
            return super().training_step(batch, batch_idx)

    trainer(GPUStatsMonitor()).fit(Failing(), iter(batches(60)))


def fit_with_cuda_graphs():
    from torch._dynamo.utils import counters

    def weights_after_fit(*callbacks):
        torch._dynamo.reset()
        model = Text()
        model.net = torch.compile(model.net, mode="reduce-overhead")
        # Enough steps for the stack sampler to look many times.
        trainer(*callbacks).fit(model, iter(batches(1500)))
        return torch.cat([weight.detach().flatten() for weight in model.parameters()])

    monitor = GPUStatsMonitor()
    are_equal = torch.equal(weights_after_fit(), weights_after_fit(monitor))
    skips = counters["inductor"]["cudagraph_skips"]
    return {"are_equal": are_equal, "steps": monitor.summary.steps, "graphs_skipped": skips}


def result_of(case):
    return json.loads(real.on_gpu(__name__, case.__name__).splitlines()[-1])


def test_a_worker_that_is_forked_after_a_fit_survives_a_collection():
    assert result_of(fit_then_test) == 2


def test_a_worker_that_is_forked_during_a_fit_survives_a_collection():
    assert result_of(fork_during_a_fit) == 4


def test_a_device_side_assert_is_not_buried_under_warnings():
    ended = real.process_on_gpu(__name__, trip_an_assert.__name__, check=False)
    assert ended.returncode == 1
    assert "device-side assert triggered" in ended.stderr
    assert ended.stderr.count("~CUDAEvent") == 0


@pytest.mark.skipif(real.CHOSEN == "simulated", reason="the stand-in has no CUDA graphs")
def test_a_fit_with_cuda_graphs_ends_with_the_same_weights():
    assert result_of(fit_with_cuda_graphs) == {"are_equal": True, "steps": 1500, "graphs_skipped": 0}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
