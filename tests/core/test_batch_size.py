"""A batch's size is right, or is not given."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from tests.helpers import Fit, Model

zeros = torch.zeros


FORMS = {
    "images": lambda n: [zeros(3, 8, 8)] * n,
    "images and labels": lambda n: ([zeros(3, 8, 8)] * n, zeros(n)),
    "images in a dict": lambda n: {"images": [zeros(3, 8, 8)] * n},
    "dicts": lambda n: [{"image": zeros(3, 8, 8), "label": 1}] * n,
    "dicts with a mean": lambda n: [{"image": zeros(3, 8, 8), "mean": zeros(3)}] * n,
    "pairs with a caption": lambda n: [(zeros(3, 8, 8), "a cat")] * n,
    "waveforms": lambda n: [zeros(1, 400)] * n,
    "waveforms with labels": lambda n: [(zeros(1, 400), zeros(1))] * n,
    "padding-free": lambda n: {"input_ids": zeros(1, 30 * n), "position_ids": zeros(1, 30 * n)},
    "padding-free with a length": lambda n: {"input_ids": zeros(1, 30 * n), "max_length": zeros(1)},
    "padding-free with offsets": lambda n: {"input_ids": zeros(1, 30 * n), "cu_seqlens": zeros(n + 1)},
    "time first": lambda n: (zeros(200, n), zeros(200, n)),
    "time first with labels": lambda n: (zeros(200, n, 4), zeros(n)),
}


LOADERS = {
    "batch_size": {"batch_size": 16},
    "a batch sampler": {"batch_sampler": [range(16)] * 6},
}


class Indifferent(Model):
    def training_step(self, batch, batch_idx):
        return self.loss(torch.ones(1, 2))


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("form", FORMS)
def test_a_batch_of_16_counts_as_16_or_not_at_all(clock, form, kind):
    data = DataLoader(range(96), collate_fn=lambda rows: FORMS[form](len(rows)), **LOADERS[kind])
    rate = Fit(Indifferent(forward=1000), data, logger=False).summary.rank_zero.samples_per_s
    assert rate in (None, pytest.approx(16))
    assert rate or kind != "batch_size" or form.startswith(("padding-free", "time first"))


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize(
    ("batch", "declared", "size"),
    [
        ({"ids": torch.zeros(6, 9), "mask": torch.zeros(6, 9)}, 6, 6),
        (Pair(torch.zeros(6, 2), torch.zeros(6)), 6, 6),
        (["a", "b", "c"], 3, 3),
        ([[torch.zeros(3, 5, 5)] * 8, [{"boxes": torch.zeros(2, 4)}] * 8], 8, 8),
        (torch.zeros(3, 32, 32), None, None),
        ((torch.zeros(400, 3), torch.zeros(400)), None, None),
        ((torch.zeros(400, 3), torch.zeros(400)), 4, None),
        ({"points": torch.zeros(400, 3), "batch_size": 4}, None, 4),
        (torch.zeros(35, 20), None, None),
        (SimpleNamespace(num_graphs=5), None, 5),
        ([torch.zeros(70, 2), torch.zeros(2, 300)], None, None),
        (object(), 8, None),
        (torch.zeros(35, 20), 20, None),
        (torch.zeros(5, 512), 512, None),
        ((torch.zeros(9, 20), torch.zeros(20)), 20, 20),
        (type("Attributes", (dict,), {"__getattr__": dict.__getitem__})(), 8, None),
    ],
    ids=[
        "dict",
        "dataclass",
        "strings",
        "detection",
        "one image",
        "point clouds",
        "point clouds of a known number",
        "point clouds that tell their number",
        "time first, untold",
        "graphs",
        "nodes and edges",
        "opaque",
        "time first",
        "as wide as the budget of tokens",
        "a short time first, with labels",
        "odd",
    ],
)
def test_samples_per_second_come_from_the_real_batch(clock, batch, declared, size):
    class Batches:
        batch_size = declared

        def __iter__(self):
            return iter([batch] * 10)

    class Indifferent(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(torch.ones(1, 2))

    rates = Fit(Indifferent(forward=100), Batches()).series.get("time/samples_per_s", {})
    assert rates.get(9) == (size and pytest.approx(10 * size))


def test_a_short_last_batch_counts_as_what_it_holds(clock):
    data = DataLoader(range(8 * 9 + 3), 8, collate_fn=lambda rows: (zeros(35, len(rows)), zeros(len(rows))))
    rate = Fit(Indifferent(forward=1000), data).summary.rank_zero.samples_per_s
    assert rate == pytest.approx((6 * 8 + 3) / 7)


@pytest.mark.parametrize(
    ("collate", "drop_last"),
    [
        (lambda rows: zeros(10 * len(rows), 8), False),
        (lambda rows: zeros(10 * sum(row % 3 > 0 for row in rows), 8), True),
        (lambda rows: zeros(50, 8 if rows[0] == 0 else 5), True),
    ],
    ids=["nodes with 8 features", "some samples are dropped", "a padded length of 8"],
)
def test_a_width_that_equals_the_batch_size_gives_no_count(clock, collate, drop_last):
    data = DataLoader(range(8 * 9 + 3), 8, collate_fn=collate, drop_last=drop_last)
    assert Fit(Indifferent(forward=1000), data).summary.rank_zero.samples_per_s is None


def test_one_batch_of_unknown_size_stays_out_of_the_rate(clock):
    data = DataLoader(range(80), 4, collate_fn=lambda rows: None if 28 in rows else zeros(4, 2))
    run = Fit(Indifferent(forward=100), data)
    assert run.series["time/samples_per_s"] == pytest.approx({4: 40, 9: 40, 14: 40, 19: 40})
    assert run.summary.rank_zero.samples_per_s == pytest.approx(40)


def test_the_report_says_where_no_size_was_told(clock):
    run = Fit(Indifferent(forward=100), DataLoader([zeros(3, 8, 8)] * 10, batch_size=None))
    assert "samples a second (no batch size was told)" in run.summary.not_measured
