"""Tokens, FLOPs and MFU. The card must be otherwise idle."""

import time

import pytest
import torch
from torch import nn

from tests.real_gpu.programs import Planted, fit
from tests.topics.throughput.flop_helpers import needs_counting

SIZE, STEPS, FIRST_TIMED = 8192, 60, 10


class Timed(Planted):
    """A stopwatch runs over the steady steps."""

    def on_train_start(self):
        self.times = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx + 1 in (FIRST_TIMED, STEPS):
            torch.cuda.synchronize()
            self.times.append(time.perf_counter())

    def training_step(self, batch, batch_idx):
        return self.net(batch["rows"]).square().mean()


def train(net, batch, **monitor):
    return fit(Timed(net), iter([batch] * STEPS), monitor=monitor)


def flops_of_a_step(run):
    own = run.summary.rank_zero
    return own.throughput.tflops * 1e12 * own.step_ms / 1000


@needs_counting
def test_the_mfu_of_a_large_matmul_agrees_with_a_stopwatch():
    net = nn.Linear(SIZE, SIZE, bias=False, dtype=torch.bfloat16, device="cuda")
    run = train(
        net, {"rows": torch.randn(2 * SIZE, SIZE, dtype=torch.bfloat16, device="cuda")}, flops="count"
    )
    flops = 2 * 2 * (2 * SIZE) * SIZE**2
    ours = run.summary.rank_zero.throughput
    assert (ours.dtype, flops_of_a_step(run)) == ("bf16", pytest.approx(flops, rel=0.001))
    if ours.peak_tflops is None:
        pytest.skip("this card is not in the table of peaks")
    began, ended = run.model.times
    by_stopwatch = 100 * flops * (STEPS - FIRST_TIMED) / (ended - began) / 1e12 / ours.peak_tflops
    print(f"MFU: ours {ours.mfu_pct:.1f}%, by a stopwatch {by_stopwatch:.1f}%")
    assert ours.mfu_pct == pytest.approx(by_stopwatch, abs=5)


class Attending(nn.Module):
    """A convolution, a matrix product and attention."""

    ROWS = 2 * 4 * 64
    FLOPS = 2 * (2 * ROWS * 64 * 4) + 3 * (2 * ROWS * 64 * 192) + 3 * (4 * ROWS * 64 * 64)

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(4, 4, 1, bias=False)
        self.project = nn.Linear(64, 192)

    def forward(self, rows):
        heads = self.project(self.stem(rows)).chunk(3, -1)
        return nn.functional.scaled_dot_product_attention(*heads, is_causal=True)


@needs_counting
@pytest.mark.computed_values
@pytest.mark.parametrize("mode", ["eager", "default", "reduce-overhead"])
def test_counting_changes_nothing_and_is_right_or_absent(mode):
    from torch._dynamo.utils import counters

    def once(flops):
        torch.manual_seed(0)
        torch._dynamo.reset()
        counters.clear()
        net = Attending().bfloat16()
        batch = {"rows": torch.randn(2, 4, 64, 64, dtype=torch.bfloat16)}
        run = train(net if mode == "eager" else torch.compile(net, mode=mode), batch, flops=flops)
        weights = sum(weight.double().abs().sum().item() for weight in net.parameters())
        return run, counters["stats"]["unique_graphs"], weights

    _, plain_graphs, plain_weights = once(None)
    run, graphs, weights = once("count")
    assert (graphs, bool(graphs)) == (plain_graphs, mode != "eager")
    assert weights == pytest.approx(plain_weights, rel=1e-4)  # CUDA's backward may use atomics.
    if mode == "reduce-overhead":
        assert run.summary.rank_zero.throughput.tflops is None
        assert any("a CUDA graph" in gap for gap in run.summary.not_measured)
    else:
        assert flops_of_a_step(run) == pytest.approx(Attending.FLOPS, rel=0.02)


@pytest.mark.computed_values
def test_a_mask_that_is_already_on_the_gpu():
    ids = torch.ones(64, 4096, dtype=torch.long, device="cuda")
    mask = (torch.arange(4096) < 3072).long().repeat(64, 1).cuda()
    batch = {"rows": torch.randn(SIZE, SIZE, device="cuda"), "input_ids": ids, "attention_mask": mask}
    own = train(nn.Linear(SIZE, SIZE // 8), batch).summary.rank_zero
    assert own.throughput.padding_pct == pytest.approx(25)
    assert own.throughput.tokens_per_s * own.step_ms / 1000 == pytest.approx(64 * 3072)
