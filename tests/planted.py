"""Slow lines, and a way to say which line a finding should name."""

import inspect
from pathlib import Path

import torch
from torch.utils.data import Dataset

from lightning_gpustats import section
from tests.helpers import Rig


def line_of(owner, marker):
    """The number of the line in a class or function that ends with this comment."""
    lines, first = inspect.getsourcelines(owner)
    (number,) = (first + n for n, line in enumerate(lines) if line.rstrip().endswith(f"# {marker}"))
    return number


def assert_names(where, owner, marker):
    assert where, "no line was named"
    assert (Path(where[0].file).name, where[0].line) == (
        Path(inspect.getsourcefile(owner)).name,
        line_of(owner, marker),
    ), where
    return where[0]


class Images(Dataset):
    """One sample is a whole batch, of which reading takes a fifth."""

    def __init__(self, batches, ms):
        self.batches, self.ms = batches, ms

    def __len__(self):
        return self.batches

    def __getitem__(self, index):
        Rig.clock.sleep(0.2 * self.ms / 1000)  # read
        with section("decode"):
            Rig.clock.sleep(0.8 * self.ms / 1000)  # decode
        return torch.rand(2)
