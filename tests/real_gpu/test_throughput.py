"""Tokens, FLOPs and MFU on real hardware: `.ci/gpu FOLDER`. The card must be otherwise idle."""

import json

import pytest

from tests.real_gpu import test_readings as real
from tests.topics.throughput.flop_helpers import needs_counting

pytestmark = [pytest.mark.gpu, *real.pytestmark[1:]]


def measured(*arguments):
    output = real.on_gpu("tests.real_gpu.throughput_script", *arguments)
    print(output)
    return json.loads(output.splitlines()[-1])


def flops_of_a_step(figures):
    return figures["tflops"] * 1e12 * figures["step_s"]


@needs_counting
def test_the_mfu_of_a_large_matmul_agrees_with_a_stopwatch():
    figures = measured("matmul")
    assert figures["dtype"] == "bf16"
    assert flops_of_a_step(figures) == pytest.approx(figures["flops"], rel=0.001)
    if figures["peak_tflops"] is None:
        pytest.skip("this card is not in the table of peaks")
    by_stopwatch = 100 * figures["flops"] / figures["stopwatch_s"] / 1e12 / figures["peak_tflops"]
    assert figures["mfu_pct"] == pytest.approx(by_stopwatch, abs=5)


@needs_counting
@pytest.mark.parametrize("mode", ["eager", "default", "reduce-overhead"])
def test_counting_changes_nothing_and_is_right_or_absent(mode):
    figures = measured("layers", mode)
    plain, counted = figures["plain"], figures["counted"]
    assert counted["graphs"] == plain["graphs"]
    assert bool(plain["graphs"]) == (mode != "eager")
    assert counted["weights"] == pytest.approx(plain["weights"], rel=1e-4)  # CUDA's backward may use atomics.
    if mode == "reduce-overhead" and real.CHOSEN != "simulated":
        assert counted["tflops"] is None
        assert any("a CUDA graph" in gap for gap in counted["not_measured"])
    else:
        assert flops_of_a_step(counted) == pytest.approx(figures["flops"], rel=0.02)


def test_a_mask_that_is_already_on_the_gpu():
    figures = measured("mask")
    assert figures["padding_pct"] == pytest.approx(25)
    assert figures["tokens_per_s"] * figures["step_s"] == pytest.approx(64 * 3072)
