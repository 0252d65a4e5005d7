"""Why real workers keep the loop waiting, and when that is the machine's doing. On the real clock."""

import time
from collections import namedtuple

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_gpustats._util import host
from tests.helpers import Fit, Model, Rows, host_work, loader
from tests.planted import assert_names


@pytest.fixture
def steal(monkeypatch):
    """Sets the share of each core that the virtual machine's host takes from now on."""

    def set_share(share):
        times, began = namedtuple("times", "steal"), time.monotonic()
        each_core = psutil.cpu_count() * share
        monkeypatch.setattr(psutil, "cpu_times", lambda: times(5000 + each_core * (time.monotonic() - began)))

    monkeypatch.setattr(host, "starved_s", lambda: 0.0)
    set_share(0)
    return set_share


class Unwieldy:
    """Quick to make, and slow to receive."""

    def __init__(self, ms):
        self.ms = ms

    def __reduce__(self):
        return time.sleep, (self.ms / 1000,)


def slow_to_receive(ms, *, loading_ms=0, num_workers=1, batches=60):
    def collate(rows):
        return [[row.tolist() for row in rows], Unwieldy(ms)]

    return DataLoader(Rows(batches, loading_ms), 4, num_workers=num_workers, collate_fn=collate)


class Receiving(Model):
    def loss(self, batch):
        return super().loss(torch.tensor(batch[0]))


def test_workers_are_dropped_where_loading_costs_less_than_receiving(steal):
    finding = Fit(Receiving(), slow_to_receive(30)).finding("input_bound")
    assert "handing batches over" in finding.evidence
    assert finding.advice.startswith("num_workers=1: try 0")
    assert Fit(Receiving(forward=10), slow_to_receive(30, num_workers=0)).codes == []


def test_workers_that_keep_up_with_costly_batches_are_neither_dropped_nor_added_to(steal):
    data = slow_to_receive(12, loading_ms=30, num_workers=2)
    finding = Fit(Receiving(forward=25), data).finding("input_bound")
    assert "handing batches over" in finding.evidence
    assert finding.advice.startswith("Put fewer and larger tensors in a batch")
    assert finding.where == ()


def test_on_a_gpu_pinning_takes_the_receiving_off_the_training_thread(steal, live_gpu):
    finding = Fit(Receiving(), slow_to_receive(20, loading_ms=20, num_workers=4)).finding("input_bound")
    assert finding.advice.startswith("pin_memory=False: set it to True")


@pytest.mark.parametrize("stolen", [0, 0.2])
def test_a_handover_that_the_virtual_machines_host_may_have_slowed_is_no_finding(steal, stolen):
    steal(stolen)
    summary = Fit(Receiving(forward=20), slow_to_receive(10, batches=80)).summary
    assert summary.verdict.startswith("not enough to tell: waiting for batches" if stolen else "input_bound")
    assert ("the machine had no core free for" in summary.verdict) == bool(stolen)


def test_workers_that_fall_behind_are_not_excused_by_stolen_time(steal):
    steal(0.2)
    assert Fit(Model(forward=20), loader(60, 32, num_workers=1)).codes == ["input_bound"]


class Bursty(Rows):
    """Its slow reads must outweigh a real handover, which takes 6 ms a batch on a loaded machine."""

    def __getitem__(self, row):
        time.sleep(0.22 * (row % 32 == 31))  # a slow read
        return torch.rand(2)


@pytest.mark.parametrize(("each", "stolen"), [(8, 0), (1, 0.2)], ids=["accumulating", "stolen"])
def test_slow_batches_are_taken_neither_for_a_handover_nor_for_the_machine(steal, each, stolen):
    steal(stolen)
    run = Fit(Model(forward=36), DataLoader(Bursty(88, 0), 4, num_workers=1), accumulate_grad_batches=each)
    assert_names(run.finding("input_bound").where, Bursty, "a slow read")
    assert run.finding("input_bound").advice == "prefetch_factor=2: raise it."


@pytest.mark.parametrize("error", [OSError, TypeError])
def test_stolen_time_that_cannot_be_read_counts_as_none(steal, monkeypatch, error):
    def fail():
        raise error

    model = Model(forward=20, at={30: lambda: monkeypatch.setattr(psutil, "cpu_times", fail)})
    summary = Fit(model, loader(70, num_workers=1)).summary
    assert {point.starved_ms for point in summary.timeline} == {0}
    assert "the timeline" not in summary.rank_zero.not_measured


def test_a_healthy_run_stays_so_whatever_is_stolen(steal):
    steal(0.2)
    assert Fit(Receiving(forward=30), slow_to_receive(0)).summary.verdict == "no bottleneck found"


@pytest.mark.parametrize("is_stolen", [False, True])
def test_a_spell_of_stolen_time_is_no_slowdown(steal, is_stolen):
    def slow_down():
        model.ms["forward"] = 30
        steal(0.3 * is_stolen)

    model = Model(forward=10, at={50: slow_down})
    assert Fit(model, loader(120)).codes == ["slowdown"] * (not is_stolen)


class Shards(IterableDataset):
    """As streaming data sets do, it gives each shard to one worker."""

    def __init__(self, shards):
        self.shards = shards

    def __iter__(self):
        worker = get_worker_info()
        for _ in range(worker.id, self.shards, worker.num_workers):
            for _ in range(60 // self.shards):
                time.sleep(0.04)
                yield torch.rand(4, 2)


@pytest.mark.parametrize("shards", [1, 4])
def test_workers_with_no_shard_to_read(steal, shards):
    run = Fit(Model(forward=20), DataLoader(Shards(shards), None, num_workers=4))
    assert run.codes == ["input_bound"] * (shards == 1)
    if run.codes:
        assert "One of its 4 workers loaded 100% of the batches" in run.finding("input_bound").evidence
        assert "more shards" in run.finding("input_bound").advice


class Stream(IterableDataset):
    def __iter__(self):
        return (host_work(10) or torch.rand(4, 2) for _ in range(60))


def test_advice_to_add_workers_to_a_stream_says_to_split_it(clock):
    stream, rows = (
        Fit(Model(), data).finding("input_bound") for data in (DataLoader(Stream(), None), loader(60, 10))
    )
    assert stream.advice.startswith(rows.advice)
    assert "its own part" in stream.advice.removeprefix(rows.advice)


class Bucketing:
    def __len__(self):
        return 15

    def __iter__(self):
        time.sleep(0.25)  # sorting
        return iter([range(4)] * 15)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_a_slow_sampler_is_not_cured_by_workers(steal, options):
    data = DataLoader(Rows(1, 0), batch_sampler=Bucketing(), **options)
    finding = Fit(Model(forward=5), data, max_epochs=5).finding("input_bound")
    assert_names(finding.where, Bucketing, "sorting")
    assert finding.advice.startswith("Make the sampler cheaper")


class QuickBucketing(Bucketing):
    def __iter__(self):
        time.sleep(0.01)
        return iter([range(4)] * 15)


@pytest.mark.parametrize("load_ms", [0, 20], ids=["healthy", "slow samples"])
def test_a_quick_sampler_is_not_blamed(steal, load_ms):
    data = DataLoader(Rows(1, load_ms), batch_sampler=QuickBucketing())
    run = Fit(Model(forward=20), data, max_epochs=4)
    assert run.codes == ["input_bound"] * bool(load_ms)
    if load_ms:
        assert run.finding("input_bound").advice.endswith("raise num_workers.")


class OpenedLate(Rows):
    is_open = False

    def __getitem__(self, row):
        time.sleep(0.3 * (not self.is_open))  # opening
        self.is_open = True
        return super().__getitem__(row)


class OpenedStream(IterableDataset):
    def __iter__(self):
        time.sleep(0.3)  # opening
        return iter(torch.rand(48, 2))


@pytest.mark.parametrize("data", [OpenedLate(12, 0), OpenedStream()], ids=["first sample", "stream"])
def test_what_each_new_worker_opens_is_the_line_of_its_restart(steal, data):
    finding = Fit(Model(forward=5), DataLoader(data, 4, num_workers=1), max_epochs=6).finding("input_bound")
    assert assert_names(finding.where, type(data), "opening").share > 0.6
    assert "set persistent_workers=True" in finding.advice
