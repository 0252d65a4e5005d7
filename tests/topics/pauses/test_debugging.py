"""Aids to debugging that were left on."""

import os

import pytest
import torch

from tests.helpers import Fit, Model, loader


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"detect_anomaly": True}, "Anomaly"),
        ({"profiler": "advanced"}, "cProfile"),
        ({}, "CUDA_LAUNCH_BLOCKING"),
    ],
)
def test_debug_mode_replaces_the_advice_to_raise_the_batch_size(gpu, driver, options, words):
    driver.set_card(0, util=10)
    os.environ["CUDA_LAUNCH_BLOCKING"] = "0" if options else "1"
    run = Fit(Model(forward=100), loader(70), **options)
    assert run.codes == ["debug_mode"]
    assert words in run.finding("debug_mode").evidence


@pytest.mark.parametrize(("last", "planted"), [(199, True), (8, False)])
def test_a_profiler_that_is_left_on(clock, last, planted):
    profiler = torch.profiler.profile()
    run = Fit(Model(forward=100, at={2: profiler.start, last: profiler.stop}), loader(200))
    assert run.codes == ["debug_mode"] * planted


def test_launch_blocking_means_nothing_on_the_cpu(clock):
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    assert Fit(Model(forward=100), loader(60)).codes == []
