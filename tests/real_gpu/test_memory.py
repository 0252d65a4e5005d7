"""torch's allocator: its peak, its cap, and what the report says when it runs out."""

import pytest
import torch

from lightning_gpustats._topics.headroom import batch_that_fits
from tests.real_gpu.programs import Layer, Planted, fit, rows

GIB = 2**30


def take(gib):
    return torch.empty(int(gib * GIB), dtype=torch.uint8, device="cuda")


def cap_at(gib):
    torch.cuda.set_per_process_memory_fraction(gib * GIB / torch.cuda.get_device_properties(0).total_memory)


class Growing(Planted):
    """Its forward leaves 32 MiB for each sample."""

    def training_step(self, batch, batch_idx):
        wide = batch.repeat(2**21, 1)
        return (wide * self.net.weight).sum()


@pytest.mark.parametrize("cap_gib", [None, 4])
def test_the_batch_that_should_fit_does(cap_gib):
    if cap_gib:
        cap_at(cap_gib)
    size = batch_that_fits(fit(Growing(), rows(30)).summary)
    assert size >= 16
    assert fit(Growing(), rows(4, size)).summary.status == "finished"


def test_an_oom_names_the_cap_and_leaves_no_headroom():
    cap_at(1)
    run = fit(
        Planted(Layer(1), lambda model: take(0.99 if model.global_step < 15 else 2)),
        rows(30),
        raises=torch.OutOfMemoryError,
    )
    finding = run.finding("out_of_memory")
    assert "set_per_process_memory_fraction caps torch at 1.0 GiB" in finding.evidence
    assert "Raise that cap" in finding.advice
    assert run.summary.headroom_mib(run.summary.gpus[0]) < 32


def test_the_peak_holds_a_spike_between_two_readings():
    def spike(model):
        if model.global_step == 13:
            take(3)
            torch.cuda.empty_cache()

    summary = fit(Planted(Layer(2), spike), rows(30)).summary
    (gpu,) = summary.gpus
    outside_torch_mib = gpu.mem_last_mib - torch.cuda.memory_reserved() / 2**20
    assert gpu.mem_peak_mib == pytest.approx(
        torch.cuda.max_memory_reserved() / 2**20 + outside_torch_mib, abs=8
    )
    assert gpu.mem_peak_mib > 3 * 1024


def test_a_peak_from_before_the_run_is_not_the_runs():
    take(3)
    torch.cuda.empty_cache()
    assert fit(Planted(Layer(2)), rows(30)).summary.gpus[0].mem_peak_mib < 2 * 1024


def test_out_of_memory_in_validation():
    class Greedy(Planted):
        def validation_step(self, batch, batch_idx):
            take(4096 * (batch_idx == 2))

    finding = fit(Greedy(), rows(5), val=rows(5), raises=torch.OutOfMemoryError).finding("out_of_memory")
    assert (finding.phase, finding.where[0].function) == ("validation", "take")
    assert "GPU ran out of memory in validation, at batch 2, after 5 steps. torch had" in finding.evidence
    assert "accumulate" not in finding.advice
    assert "cap" not in finding.evidence
