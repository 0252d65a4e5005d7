"""The card's peak and headroom agree with torch's exact peak, and with its cap."""

import pytest
import torch

from lightning_gpustats._topics.headroom import batch_that_fits
from tests.helpers import Fit, Model, loader

needs_the_cap = pytest.mark.skipif(
    not hasattr(torch.cuda, "get_per_process_memory_fraction"), reason="this torch does not tell its cap"
)


def test_a_spike_between_two_readings_is_in_the_peak(gpu):
    summary = Fit(Model(at={7: lambda: setattr(gpu, "reserved_peak_mib", 60000)})).summary
    (card,) = summary.gpus
    assert card.mem_peak_mib == 60000 + (10000 - gpu.reserved_mib)
    assert summary.headroom_mib(card) == card.mem_usable_mib - card.mem_peak_mib


def test_a_peak_from_before_the_run_is_not(gpu):
    gpu.reserved_peak_mib = 60000
    assert Fit().summary.gpus[0].mem_peak_mib == 10000


class Allocating(Model):
    """Its forward leaves 1,000 MiB."""

    def loss(self, batch):
        self.gpu.allocated_mib += 1000
        return super().loss(batch)

    def on_train_batch_end(self, *args):
        self.gpu.allocated_mib -= 1000


@needs_the_cap
@pytest.mark.parametrize(("fraction", "size"), [(1.0, 32), (0.15, 8), (0.1, None)])
def test_the_batch_that_should_fit_stays_under_the_cap(gpu, fraction, size):
    gpu.memory_fraction = fraction
    model = Allocating()
    model.gpu = gpu
    summary = Fit(model, loader()).summary
    assert batch_that_fits(summary) == size
    assert ("under torch's cap" in str(summary)) == (fraction < 1)


@needs_the_cap
def test_an_oom_names_the_cap(gpu):
    def run_out():
        raise torch.OutOfMemoryError("CUDA out of memory")

    gpu.memory_fraction = 1 / 16
    finding = Fit(Model(at={9: run_out}), raises=torch.OutOfMemoryError).finding("out_of_memory")
    assert "set_per_process_memory_fraction caps torch at 5.0 GiB" in finding.evidence
    assert finding.advice.startswith("Raise that cap")
