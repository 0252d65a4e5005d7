"""A fit with a fault in its middle."""

import psutil
import torch

from tests.helpers import Fit, Model, loader, trainer_with

ALL_POINTS = list(range(4, 30, 5))


WITH_A_GAP = [4, 9, 24, 29]


def fit_with_fault(begin, end, *callbacks, monitor=None, **options):
    """The fault lasts from step 10 to step 20 of 30, and each step takes 400 ms."""
    run = Fit(Model(forward=400, at={10: begin, 20: end}), loader(30), *callbacks, monitor=monitor, **options)
    unmonitored = Model()
    trainer_with(logger=False).fit(unmonitored, loader(30))
    assert torch.equal(run.model.layer.weight, unmonitored.layer.weight)
    return run


def smi_children():
    return [child for child in psutil.Process().children(recursive=True) if child.name() == "nvidia-smi"]
