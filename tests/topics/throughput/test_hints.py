"""Each hint where it is planted, and quiet in the nearest healthy run."""

import pytest
import torch

from lightning_gpustats._adapters.loop.framework import PLAIN_LOOP
from tests.helpers import Fit, device_work
from tests.judging import judge
from tests.topics.throughput.test_throughput import H100, IDS, OwnAutocast, Text, name_the_card, texts


@pytest.fixture(autouse=True)
def well_filled_h100(gpu, driver, monkeypatch):
    name_the_card(monkeypatch, H100)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    driver.set_card(0, mem_used=60000, busy_util=100)


class WithAdam(Text):
    fused = None

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), fused=self.fused)
        optimizer.register_step_post_hook(lambda *_: device_work(self.ms["optimizer"]))
        return optimizer


def hints(model=None, real=10, steps=15, precision="bf16-mixed", **options):
    """Steps are long, so that a few are enough evidence."""
    batch = {"input_ids": IDS, "attention_mask": (torch.arange(10) < real).expand(2, 10)}
    run = Fit(model or Text(forward=6000), texts(batch, steps), precision=precision, **options)
    return {hint.code: f"{hint.evidence} {hint.advice}" for hint in run.summary.hints}


def test_fp32(gpu, monkeypatch):
    assert "bf16-mixed" in hints(precision="32-true")["fp32_on_tensor_cores"]
    gpu.capability, gpu.architectures = (7, 0), ["sm_70"]
    name_the_card(monkeypatch, "Tesla V100-SXM2-16GB")
    assert '"16-mixed"' in hints(precision="32-true")["fp32_on_tensor_cores"]


def test_a_plain_loop_is_told_of_autocast_and_of_no_trainer_flag():
    run = Fit(Text(forward=6000), texts({"input_ids": IDS}, 15), precision="32-true").summary
    (hint,) = judge(run, PLAIN_LOOP).hints
    assert 'torch.autocast("cuda", torch.bfloat16)' in hint.advice and "precision=" not in hint.advice


def test_tensor_cores_that_are_used_or_absent_get_no_hint(gpu, monkeypatch):
    class Casting(OwnAutocast, Text):
        pass

    assert hints() == hints(Casting(forward=6000), precision="32-true") == {}
    torch.set_float32_matmul_precision("high")
    try:
        assert hints(precision="32-true") == {}
    finally:
        torch.set_float32_matmul_precision("highest")
    gpu.capability, gpu.architectures = (7, 5), ["sm_75"]
    name_the_card(monkeypatch, "NVIDIA GeForce GTX 1660")
    assert hints(precision="32-true") == {}


def test_an_unfused_optimizer():
    words = hints(WithAdam(forward=6000, optimizer=2000))["unfused_optimizer"]
    assert "2.0 s of each 8.0 s step" in words and "AdamW(..., fused=True)" in words


def test_an_optimizer_that_is_quick_or_fused_or_not_torchs_gets_no_hint():
    fused = WithAdam(forward=6000, optimizer=2000)
    fused.fused = True
    assert hints(fused) == hints(WithAdam(forward=6000, optimizer=800)) == {}
    assert hints(Text(forward=6000, optimizer=2000)) == {}


def test_fusing_is_not_advised_where_lightning_refuses_it():
    assert hints(WithAdam(forward=6000, optimizer=2000), gradient_clip_val=1.0) == {}


def test_unused_memory(driver):
    driver.set_card(0, mem_used=15000)
    assert list(hints()) == ["memory_unused"]


def test_memory_that_is_used_or_is_not_needed_gets_no_hint(gpu, driver):
    driver.set_card(0, mem_used=25000)
    assert hints() == {}
    driver.set_card(0, mem_used=15000)
    assert hints(monitor={"flops": 6 * 500e12}) == {}
    spiking = Text(forward=6000)
    spiking.at = {7: lambda: setattr(gpu, "reserved_peak_mib", 60000)}  # Between two readings of the driver.
    assert hints(spiking) == {}
    if hasattr(torch.cuda, "get_per_process_memory_fraction"):  # From torch 2.6 on.
        gpu.memory_fraction = 0.1
        assert hints() == {}


def test_at_most_three_and_the_verdict_stays(driver):
    driver.set_card(0, mem_used=15000)
    batch = {"input_ids": IDS, "attention_mask": IDS}
    run = Fit(WithAdam(forward=300, optimizer=100), texts(batch, 55))
    assert [hint["code"] for hint in run.saved["hints"]] == [
        "fp32_on_tensor_cores",
        "unfused_optimizer",
        "memory_unused",
    ]
    assert run.summary.verdict == "no bottleneck found"


def test_none_where_the_gpu_is_not_known_to_be_the_limit(driver):
    assert hints(Text(forward=6000, transfer=3000), real=5) == {}
    assert hints(real=5, steps=10) == {}
    driver.set_card(0, util=50)
    assert hints(real=5) == {}
