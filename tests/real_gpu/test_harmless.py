"""The monitor must not end or change a run on a GPU."""

import gc
import json
import os
import time
from collections import Counter
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader, Dataset

from lightning_gpustats import GPUStatsMonitor, watch
from lightning_gpustats._private_api import tensors
from tests.helpers import python, trainer_with
from tests.real_gpu.card import PASSED, Card, Child
from tests.real_gpu.programs import Layer, gpu_work

WIDTH = 64


class Text(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(), nn.Linear(WIDTH, WIDTH))
        self.tested = 0

    def training_step(self, batch, batch_idx):
        return self.net(batch["rows"]).square().mean()

    def test_step(self, batch, batch_idx):
        self.tested += 1

    validation_step = test_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def flat_weights(self):
        return torch.cat([weight.detach().flatten() for weight in self.parameters()])


def batches(count, device="cuda"):
    """Where the mask is on the GPU, the monitor copies its count into pinned memory."""
    rows = torch.linspace(-1, 1, 8 * WIDTH).view(8, WIDTH).to(device)
    mask = torch.ones(8, WIDTH, dtype=torch.long, device=device)
    return iter([{"rows": rows, "input_ids": mask, "attention_mask": mask}] * count)


def trainer(*callbacks, **options):
    return trainer_with(*callbacks, accelerator="cuda", **options)


def a_fit(is_monitored, index):
    callbacks = [GPUStatsMonitor()] if is_monitored else []
    trainer(*callbacks, devices=[index], precision="bf16-mixed").fit(Text(), batches(90, "cpu"))


def a_loop_on_a_side_stream(is_monitored, index):
    model = Text().to(index)
    optimizer = model.configure_optimizers()
    side = torch.cuda.Stream(index)

    def train(data):
        for batch in data:
            with torch.cuda.stream(side):
                model.net(batch["rows"].to(index)).mean().backward()
                optimizer.step()
                optimizer.zero_grad()

    if not is_monitored:
        train(batches(90, "cpu"))
        return
    with watch() as monitor:
        train(monitor.batches(batches(90, "cpu")))


def note_what_cuda_did(program, is_monitored, index):
    tensors.is_profiler_on = lambda: False  # Or the monitor would time no modules, and hide that work.
    with torch.cuda.device(index):
        profiler = profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA])
        profiler.start()
    program(is_monitored, index)
    with torch.cuda.device(index):
        profiler.stop()
    profiler.export_chrome_trace("trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    calls = Counter(event["name"] for event in events if event.get("cat") in ("cuda_runtime", "cuda_driver"))
    statistics = torch.cuda.memory_stats(index)
    seen = {
        **{
            kind: sum(count for name, count in calls.items() if kind in name)
            for kind in ("Launch", "Synchronize", "Memcpy", "Memset", "Malloc", "WaitEvent")
        },
        "allocations": statistics["allocation.all.allocated"],
        "peak": statistics["allocated_bytes.all.peak"],
        "contexts": [card for card in range(torch.cuda.device_count()) if Card().has_context(card)],
    }
    Path(f"{is_monitored}.json").write_text(json.dumps(seen))


@pytest.mark.parametrize("index", [0, pytest.param(1, marks=pytest.mark.two_cards)])
@pytest.mark.parametrize("program", [a_fit, a_loop_on_a_side_stream])
def test_launches_allocations_syncs_and_contexts_are_the_same_with_and_without_us(program, index):
    children = [Child(note_what_cuda_did, program, False, index).outcome()]
    children.append(Child(note_what_cuda_did, program, True, index).outcome())
    assert children == [PASSED, PASSED], "\n".join(children)
    without, with_us = (
        json.loads(Path(f"{is_monitored}.json").read_text()) for is_monitored in (False, True)
    )
    print(with_us)
    assert with_us == without
    assert with_us["Launch"] > 900


@pytest.mark.computed_values
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_fit_ends_with_the_same_weights(precision):
    def weights_after_fit(*callbacks):
        model = Text()
        trainer(*callbacks, precision=precision).fit(model, batches(90))
        return model.flat_weights()

    without = weights_after_fit()
    assert torch.equal(without, weights_after_fit(GPUStatsMonitor()))
    assert not torch.equal(without, Text().flat_weights())


@pytest.mark.computed_values
def test_a_fit_with_cuda_graphs_ends_with_the_same_weights():
    from torch._dynamo.utils import counters

    def weights_after_fit(*callbacks):
        torch._dynamo.reset()
        model = Text()
        model.net = torch.compile(model.net, mode="reduce-overhead")
        # Enough steps for the stack sampler to look many times.
        trainer(*callbacks).fit(model, batches(1000))
        return model.flat_weights()

    monitor = GPUStatsMonitor()
    assert torch.equal(weights_after_fit(), weights_after_fit(monitor))
    assert (monitor.summary.steps, counters["inductor"]["cudagraph_skips"]) == (1000, 0)


def test_the_hang_watch_leaves_a_long_graph_capture_alone(said):
    layer = Layer(1).cuda()
    values = torch.ones(4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with watch(hang_after_s=0.6) as monitor:
        for step in monitor.batches(range(8)):
            layer(values).sum().backward()
            if step == 5:
                gpu_work(1200)  # So that the watch finds marks that are unfinished, and later none.
                with torch.cuda.stream(torch.cuda.Stream()):
                    graph.capture_begin()
                    values.add_(1)
                    time.sleep(2.5)
                    graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    assert any("no progress" in line for line in said)


@pytest.mark.two_cards
@pytest.mark.parametrize("options", [{"trace_steps": 3}, {"hang_after_s": 0.4}], ids=str)
def test_a_loop_on_the_second_card_makes_no_context_on_the_first(options):
    model = Text().to("cuda:1")
    with watch(**options) as monitor:
        for step, batch in enumerate(monitor.batches(batches(20, "cuda:1"))):
            model.net(batch["rows"]).mean().backward()
            time.sleep(1.5 * (step == 15))
    assert (
        monitor.summary.trace.ranks[0].steps == 3 if "trace_steps" in options else monitor.summary.past_hangs
    )
    assert not Card().has_context(0)


class Collecting(Dataset):
    """Any worker that makes many objects sets off a collection."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        gc.collect()
        return torch.ones(WIDTH)


def forking_loader():
    return DataLoader(Collecting(), num_workers=1, multiprocessing_context="fork")


def test_a_worker_that_is_forked_after_a_fit_survives_a_collection():
    gc.disable()  # So that the fit's garbage is still there when the worker is forked.
    model = Text()
    monitored = trainer(GPUStatsMonitor())
    monitored.fit(model, batches(60))
    monitored.test(model, forking_loader(), verbose=False)
    assert model.tested == 2


def test_a_worker_that_is_forked_during_a_fit_survives_a_collection():
    gc.disable()
    model = Text()
    trainer(GPUStatsMonitor(), val_check_interval=20).fit(model, batches(40), forking_loader())
    assert model.tested == 4


def trip_an_assert():
    class Failing(Text):
        def training_step(self, batch, batch_idx):
            if batch_idx == 40:
                Card().trip_an_assert()
            return super().training_step(batch, batch_idx)

    trainer(GPUStatsMonitor()).fit(Failing(), batches(60))


@pytest.mark.computed_values
def test_a_device_side_assert_is_not_buried_under_warnings():
    """In an interpreter of its own, since the warnings would come as that exits."""
    ended = python("-c", f"import {__name__} as test; test.trip_an_assert()", env=os.environ, check=False)
    assert ended.returncode == 1
    assert "device-side assert triggered" in ended.stderr
    assert ended.stderr.count("~CUDAEvent") == 0
