"""Time goes to the right module and phase, whichever stream runs it."""

import pytest
import torch
from torch import nn

from lightning_gpustats import watch
from tests.helpers import about
from tests.real_gpu.programs import Layer, Planted, codes_of, fit, gpu_work, rows


def assert_phases(summary, **planted_ms):
    for phase, ms in summary.rank_zero.phases_ms.items():
        assert ms == about(planted_ms.get(phase, 0)), phase


class Towers(nn.Module):
    """One tower runs on a side stream, beside the other."""

    def __init__(self, side_ms, main_ms):
        super().__init__()
        self.aside = Layer(side_ms)
        self.main = Layer(main_ms, 10)

    def forward(self, values):
        side = torch.cuda.Stream()  # A new one for each step, as many programs do.
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), torch.no_grad():
            target = self.aside(values)
        guess = self.main(values)
        torch.cuda.current_stream().wait_stream(side)
        return target - guess


@pytest.mark.parametrize(("side_ms", "main_ms"), [(40, 4), (20, 20), (4, 40)])
def test_modules_on_two_streams_share_the_forward_by_their_work(side_ms, main_ms):
    summary = fit(Planted(Towers(side_ms, main_ms)), rows(12)).summary
    assert_phases(summary, forward=max(side_ms, main_ms), backward=10)
    forward_ms = {part.name: part.forward_ms for part in summary.modules}
    overlap = max(side_ms, main_ms) / (side_ms + main_ms)
    assert forward_ms["net.aside"] == about(side_ms * overlap)
    assert forward_ms["net.main"] == about(main_ms * overlap)


@pytest.mark.parametrize("is_joined", [True, False])
def test_a_loops_whole_step_on_a_stream_of_its_own(is_joined):
    layer = Layer(10, 20).cuda()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    values = torch.ones(4, device="cuda")
    side = torch.cuda.Stream()
    gpu_work(0.001)
    with watch() as monitor:
        for _ in monitor.batches(range(20)):
            with torch.cuda.stream(side):
                layer(values).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            if is_joined:
                torch.cuda.current_stream().wait_stream(side)
        torch.cuda.synchronize()
    assert_phases(monitor.summary, forward=10, backward=20)


def test_a_forward_on_a_side_stream_that_only_backward_waits_for():
    class Aside(Planted):
        def on_train_start(self):
            self.side = torch.cuda.Stream()

        def training_step(self, batch, batch_idx):
            self.side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.side):
                return super().training_step(batch, batch_idx)

    assert_phases(fit(Aside(Layer(20, 10)), rows(12)).summary, forward=20, backward=10)


def prefetched(batches, copy_ms):
    """Copies each batch on a stream of its own, while the step before it runs."""
    copying = torch.cuda.Stream()
    ready = None
    for batch in batches:
        torch.cuda.current_stream().wait_stream(copying)
        with torch.cuda.stream(copying):
            gpu_work(copy_ms)
            coming = batch.to("cuda", non_blocking=True)
        if ready is not None:
            yield ready
        ready = coming


@pytest.mark.parametrize(("copy_ms", "data_ms"), [(15, 0), (40, 20)], ids=["hidden", "exposed"])
def test_prefetching_on_a_copy_stream_costs_only_what_the_step_waits_for(copy_ms, data_ms):
    layer = Layer(10, 10).cuda()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    gpu_work(0.001)
    with watch() as monitor:
        for batch in monitor.batches(prefetched(rows(70), copy_ms)):
            layer(batch).mean().backward()
            optimizer.step()
        torch.cuda.synchronize()
    assert_phases(monitor.summary, data=data_ms, forward=10, backward=10)
    assert codes_of(monitor.summary) == (["input_bound"] if data_ms else [])
