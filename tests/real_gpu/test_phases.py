"""Our times for phases and modules, against torch.profiler's and against waiting for the GPU."""

import json
import re
import statistics
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function

from lightning_gpustats import watch
from tests.helpers import about
from tests.real_gpu.kernel_times import device_us
from tests.real_gpu.programs import Planted, fit, large_batches, matrices


class Annotated(Planted):
    def training_step(self, batch, batch_idx):
        with record_function("the model"):
            return super().training_step(batch, batch_idx)


class Profiling(pl.Callback):
    """Covers the steps 10 to 19, which are the log point 19."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 4:  # Starting takes long, so that is done in the interval before.
            self.profiler = profile(
                activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA],
                schedule=torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1),
            )
            self.profiler.start()
        elif batch_idx == 9:
            torch.cuda.synchronize()
            self.profiler.step()
        elif batch_idx == 19:
            torch.cuda.synchronize()

    def on_train_end(self, trainer, module):
        self.profiler.stop()


@pytest.mark.parametrize(
    ("load_ms", "pinned"), [(5, False), (5, True), (200, True)], ids=["pageable", "pinned", "slow loader"]
)
def test_phases_agree_with_torch_profiler(load_ms, pinned):
    profiling = Profiling()
    series = fit(Annotated(matrices()), large_batches(20, load_ms, pinned), profiling).series
    profiling.profiler.export_chrome_trace("trace.json")
    for phase, us in device_us(json.loads(Path("trace.json").read_text())["traceEvents"]).items():
        ours, theirs = series[f"time/{phase}_ms"][19], us / 1000 / 10
        print(f"{phase}: ours {ours:.2f} ms, the profiler's {theirs:.2f} ms")
        if phase == "data" and load_ms < 100:  # The profiler's idle time also holds Lightning's own hooks.
            assert ours < theirs or ours == about(theirs)
            continue
        # The profiler's span begins with the first kernel, and so lacks the first of ten waits for data.
        assert ours == about(theirs * (10 / 9 if phase == "data" else 1)), phase


def test_a_plain_loops_phases_agree_with_waiting_for_the_gpu():
    model = matrices().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    batch = torch.randn(4096, 4096, device="cuda")
    waited_ms = {"forward": [], "backward": [], "optimizer": []}

    def step(after):
        loss = model(batch).square().mean()
        after("forward")
        loss.backward()
        after("backward")
        optimizer.step()
        after("optimizer")
        optimizer.zero_grad()

    def wait(phase):
        began = time.perf_counter()
        torch.cuda.synchronize()
        waited_ms[phase].append(1000 * (time.perf_counter() - began))

    with watch() as monitor:
        for _ in monitor.batches([batch] * 15):
            step(lambda phase: None)
        torch.cuda.synchronize()
    for _ in range(10):
        step(wait)
    for phase, waits in waited_ms.items():
        ours = monitor.summary.rank_zero.phases_ms[phase]
        print(f"{phase}: ours {ours:.2f} ms, waited {statistics.median(waits):.2f} ms")
        assert ours == about(statistics.median(waits)), phase


def test_the_modules_add_up_to_forward_and_backward():
    summary = fit(Planted(matrices()), large_batches(10)).summary
    phases_ms = summary.rank_zero.phases_ms
    assert (summary.modules[0].name, summary.modules[0].count) == ("net.*", 6)
    assert summary.modules[0].total_ms == about(phases_ms["forward"] + phases_ms["backward"])


def test_a_trace_holds_the_cards_kernels():
    trace = fit(Planted(matrices()), large_batches(12), monitor={"trace_steps": 3}).summary.trace.ranks[0]
    assert (trace.steps, trace.compute_ms / trace.total_ms > 0.5) == (3, True)
    assert re.search("gemm|nvjet|cutlass", trace.kernels[0].name, re.IGNORECASE)
