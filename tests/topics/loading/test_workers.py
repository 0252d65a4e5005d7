"""Real workers on the real clock. Each cause is planted at many times the size of any noise."""

import gc
import multiprocessing
import os
import time
from itertools import islice
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_gpustats import GPUStatsMonitor, watch
from tests.helpers import Fit, Model, Rows, loader, trainer_with
from tests.planted import Images, assert_names

pytestmark = pytest.mark.slow

AS_USERS_RUN = {"enable_progress_bar": True, "enable_checkpointing": True, "log_every_n_steps": 50}


@pytest.mark.parametrize(
    ("start", "persistent", "epochs"),
    [
        ("fork", False, 2),
        ("fork", True, 2),
        pytest.param("spawn", True, 1, marks=pytest.mark.slow),
        pytest.param("forkserver", False, 1, marks=pytest.mark.slow),
    ],
)
def test_lines_and_sections_inside_workers(free_cores, start, persistent, epochs):
    options = {
        "num_workers": 1 + (start == "fork"),
        "multiprocessing_context": start,
        "persistent_workers": persistent,
    }
    data = DataLoader(Images(90 // epochs, 25 * options["num_workers"]), **options)
    run = Fit(Model(), data, max_epochs=epochs, **AS_USERS_RUN)
    finding = run.finding("input_bound")
    place = assert_names(finding.where, Images, "decode")
    assert place.workers == options["num_workers"]
    # A spawned worker's imports can make slow_start the verdict, and the end of a run shows little else.
    assert f"planted.py:{place.line} in __getitem__ (in " in str(run.summary)
    planted_ms = 20 * options["num_workers"]
    assert planted_ms <= run.series["section/decode_ms"][49] < 10 * planted_ms
    assert planted_ms <= run.summary.ranks[0].sections_ms["decode"] < run.summary.ranks[0].loaders[0].fetch_ms
    assert data.worker_init_fn is None


def own_seed(worker):
    torch.manual_seed(worker + 100)


@pytest.mark.parametrize("init", [None, own_seed])
def test_workers_draw_the_same_random_numbers_and_end_as_promptly(init):
    class Keeping(Model):
        def loss(self, batch):
            self.seen.append(batch)
            return super().loss(batch)

    def batches(*callbacks):
        pl.seed_everything(3, workers=True)
        model = Keeping()
        model.seen = []
        before = len(multiprocessing.active_children())
        trainer_with(*callbacks, max_epochs=3).fit(
            model, DataLoader(Images(4, 0), num_workers=2, worker_init_fn=init)
        )
        return torch.cat(model.seen), len(multiprocessing.active_children()) - before

    gc.collect()
    iterate = DataLoader.__iter__
    alone, monitored = batches(), batches(GPUStatsMonitor())
    assert torch.equal(alone[0], monitored[0])
    assert monitored[1] == alone[1] == 0
    assert DataLoader.__iter__ is iterate


def slow_to_start(worker):
    time.sleep(0.3)  # starting


def test_a_validation_that_restarts_its_workers(free_cores):
    val = loader(2, num_workers=1, worker_init_fn=slow_to_start)
    run = Fit(Model(), loader(20), val=val, max_epochs=5, num_sanity_val_steps=1)
    finding = run.finding("validation_heavy")
    assert "Set persistent_workers=True (now False) for the validation loader (Rows)" in finding.advice
    assert_names(finding.where, slow_to_start, "starting")


def test_persistent_workers_start_once_for_all_validations(clock):
    val = loader(2, num_workers=1, worker_init_fn=note_start, persistent_workers=True)
    run = Fit(Model(forward=20), loader(20), val=val, max_epochs=5, num_sanity_val_steps=1)
    assert (run.codes, len(list(Path().glob("started-*")))) == ([], 1)


def note_start(worker):
    Path(f"started-{os.getpid()}").touch()


class Threaded(Images):
    def __getitem__(self, index):
        torch.ones(400, 400).add_(1)
        return super().__getitem__(index)


@pytest.mark.parametrize("threads", [64, 1])
def test_workers_that_each_run_a_pool_of_threads(free_cores, threads, monkeypatch):
    monkeypatch.setattr("lightning_gpustats._util.host.usable_cores", lambda: 2.0)
    data = DataLoader(
        Threaded(60, 40), num_workers=2, worker_init_fn=lambda _: torch.set_num_threads(threads)
    )
    finding = Fit(Model(), data).finding("input_bound")
    assert (
        ("keeps 64 threads busy, on 2 cores" in finding.evidence)
        == ("one thread" in finding.advice)
        == (threads > 1)
    )


class Unwieldy:
    """Quick to make, and slow to receive."""

    def __init__(self, ms):
        self.ms = ms

    def __reduce__(self):
        return time.sleep, (self.ms / 1000,)


def slow_to_receive(ms):
    def collate(rows):
        return [[row.tolist() for row in rows], Unwieldy(ms)]

    return DataLoader(Rows(60, 0), 4, num_workers=1, collate_fn=collate)


class Receiving(Model):
    def loss(self, batch):
        return super().loss(torch.tensor(batch[0]))


def test_workers_are_dropped_where_loading_costs_less_than_receiving(free_cores):
    finding = Fit(Receiving(), slow_to_receive(40)).finding("input_bound")
    assert "handing batches over" in finding.evidence
    assert finding.advice.startswith("Set num_workers=0 (now 1)")


class Bursty(Rows):
    def __getitem__(self, row):
        time.sleep(0.22 * (row % 32 == 31))  # a slow read
        return torch.rand(2)


def test_slow_batches_are_seen_in_the_worker_and_in_the_loop_under_accumulation(free_cores):
    run = Fit(Model(), DataLoader(Bursty(88, 0), 4, num_workers=1), accumulate_grad_batches=8)
    assert_names(run.finding("input_bound").where, Bursty, "a slow read")
    assert min(run.summary.rank_zero.stall_s, run.summary.rank_zero.loaders[0].burst_s) > 0.5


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


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_with_no_shard_to_read(free_cores):
    finding = Fit(Model(), DataLoader(Shards(1), None, num_workers=4)).finding("input_bound")
    assert "One of its 4 workers loaded 100% of the batches" in finding.evidence
    assert "more shards" in finding.advice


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
def test_what_each_new_worker_opens_is_the_line_of_its_restart(free_cores, data):
    finding = Fit(Model(), DataLoader(data, 4, num_workers=1), max_epochs=6).finding("input_bound")
    assert_names(finding.where, type(data), "opening")
    assert "Set persistent_workers=True" in finding.advice


class WithInnerLoader(Images):
    def __getitem__(self, index):
        list(DataLoader(range(8)))
        return super().__getitem__(index)


def test_a_loader_inside_a_worker_adds_no_batches():
    own = Fit(Model(), DataLoader(WithInnerLoader(30, 10), num_workers=1)).summary.rank_zero
    assert 6 <= own.sections_ms["decode"] < 2 * own.loaders[0].fetch_ms


class ThreeBatchesAStep(Model):
    def training_step(self, dataloader_iter):
        batches = [next(dataloader_iter)[0] for _ in range(3)]
        return super().training_step(torch.cat(batches), 0)


def test_a_step_that_takes_several_batches_is_not_told_to_drop_its_workers(free_cores):
    run = Fit(ThreeBatchesAStep(), DataLoader(Images(4 * 60, 8), num_workers=1), max_steps=60)
    assert "keep up" not in run.finding("input_bound").evidence
    assert run.summary.rank_zero.loaders[0].taken_per_trained == 3


@pytest.mark.parametrize("epochs", [1, 10])
def test_a_loop_that_leaves_batches_out_counts_all_that_it_took(free_cores, epochs):
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with watch() as monitor:
        for _ in range(epochs):
            data = DataLoader(Images(4 * 60 // epochs, 8), num_workers=1, prefetch_factor=16)
            for _ in islice(monitor.batches(data), 3, None, 4):
                weight.sum().backward()
                optimizer.step()
    own = monitor.summary.rank_zero
    assert own.loaders[0].taken_per_trained == 4
    assert own.sections_ms["decode"] > 3 * 6


def test_batches_that_were_loaded_ahead_or_skipped_at_the_start_are_no_steps():
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    data = DataLoader(Rows(400, 0), num_workers=2, prefetch_factor=8, persistent_workers=True)
    with watch() as monitor:
        for skipped in (300, 0, 0, 0, 0, 0):
            for _ in islice(monitor.batches(data), skipped, skipped + 10):
                weight.sum().backward()
                optimizer.step()
    assert monitor.summary.rank_zero.loaders[0].taken_per_trained == 1


@pytest.mark.parametrize("is_named", [True, False])
def test_an_evaluation_on_the_training_loader_adds_no_batches_to_a_step(is_named):
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    data = DataLoader(Rows(200, 0), num_workers=1, persistent_workers=True)
    with watch() as monitor:
        for _ in range(3):
            for _ in islice(monitor.batches(data), 30):
                weight.sum().backward()
                optimizer.step()
            with monitor.phase("validation") if is_named else torch.no_grad():
                list(data)
    assert monitor.summary.rank_zero.loaders[0].taken_per_trained == 1


def test_a_validation_that_draws_from_the_training_iterator_adds_none_either():
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with watch() as monitor:
        batches = iter(monitor.batches(DataLoader(Rows(600, 0), num_workers=1)))
        for _ in range(20):
            for _ in islice(batches, 7):
                weight.sum().backward()
                optimizer.step()
            with monitor.phase("validation"):
                list(islice(batches, 20))
    assert monitor.summary.rank_zero.loaders[0].taken_per_trained == 1
