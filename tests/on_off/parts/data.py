"""Loaders, samplers and workers. Spawned workers import this file, so it imports no Lightning."""

import gc
import random

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from tests.on_off import journal
from tests.on_off.parts import Parts
from tests.on_off.parts.batches import BATCHES

EPOCHS = 2
BATCHES_IN_EPOCH = 8
BATCH_SIZE = 4
FEATURES = 6
ROWS = BATCHES_IN_EPOCH * BATCH_SIZE

# Both count the batches that a loader has made, in all its workers.
BAD_BATCH = 4
FATAL_BATCH = 6


class BadBatch(Exception):
    """A loop may skip it, and go on."""


def read_row(row):
    """It draws from every global generator, as augmentations do."""
    return torch.randn(FEATURES) + random.random() - numpy.random.rand() + row / ROWS


class Rows(Dataset):
    def __init__(self, section):
        self.section = section

    def __len__(self):
        journal.called("data set", "__len__")
        return ROWS

    def __getitem__(self, row):
        journal.called("data set", "__getitem__", row)
        with self.section("read"):
            return read_row(row)


class Stream(IterableDataset):
    def __iter__(self):
        journal.called("data set", "__iter__")
        worker = get_worker_info()
        rows = range(worker.id, ROWS, worker.num_workers) if worker else range(ROWS)
        return map(read_row, rows)


class SizedStream(Stream):
    def __len__(self):
        journal.called("data set", "__len__")
        return ROWS


class Collate:
    """Makes the program's kind of batch, and raises the errors that it plants in the loader."""

    def __init__(self, program):
        self._kind = program.batch
        self._has_bad_batch = program.loop == "next, skipping a bad batch"
        self._has_fatal_batch = program.ending == "error in the loader"
        self._collects_garbage = "collect garbage" in program.in_workers
        self._made = 0

    def __call__(self, rows):
        journal.called("collate function", "__call__", rows)
        worker = get_worker_info()
        number = self._made * (worker.num_workers if worker else 1)
        self._made += 1
        if worker and self._collects_garbage:
            gc.collect()
        if self._has_bad_batch and number == BAD_BATCH:
            raise BadBatch
        if self._has_fatal_batch and number == FATAL_BATCH:
            raise OSError("planted")
        features = torch.stack(rows)
        journal.send_from_worker(features)
        return BATCHES[self._kind].pack(features)


class UsersLoader(DataLoader):
    def __iter__(self):
        journal.called("loader", "__iter__")
        return journal.track(super().__iter__(), "the loader's iterator")

    def __len__(self):
        journal.called("loader", "__len__")
        return super().__len__()


LOADERS = Parts()
"""Each takes the run, and makes an iterable of batches."""


def has_rows(program):
    return program.loader in ("map", "DataLoader subclass")


def loads_during_the_steps(program):
    """A list is made before the first step, and a peek may have workers make most of an epoch."""
    return program.loader != "list" and "peeked" not in program.loader_use


def has_data_loader(program):
    return program.loader not in ("generator", "list")


def data_loader(run, data, kind=DataLoader):
    program = run.program
    return kind(
        run.track(data, "data set"),
        collate_fn=Collate(program),
        worker_init_fn=start_worker if "worker_init_fn" in program.in_workers else None,
        **SAMPLERS[program.sampler](run),
        **WORKERS[program.workers],
    )


LOADERS.add("map", lambda run: data_loader(run, Rows(run.section)))
LOADERS.add("DataLoader subclass", lambda run: data_loader(run, Rows(run.section), UsersLoader))
LOADERS.add("iterable", lambda run: data_loader(run, Stream()))
LOADERS.add("iterable with a length", lambda run: data_loader(run, SizedStream()))


@LOADERS.adding("generator")
def generate(run):
    collate = Collate(run.program)
    try:
        for _ in range(BATCHES_IN_EPOCH):
            yield collate([read_row(row) for row in range(BATCH_SIZE)])
    finally:
        journal.called("loader", "finally")


class BatchList(list):
    """A Trainer would take a bare list for a list of loaders."""


LOADERS.add("list", lambda run: BatchList(generate(run)))


def make_loader(run):
    loader = run.track(LOADERS[run.program.loader](run), "loader")
    if "peeked" in run.program.loader_use:
        next(iter(loader))
    return loader


LOADER_USES = Parts()
LOADER_USES.add("made anew for each epoch")
LOADER_USES.add("peeked")


def is_made_anew(program):
    return "made anew for each epoch" in program.loader_use or program.loader == "generator"


class Buckets:
    """A batch sampler that can tell its length only by drawing an epoch's batches."""

    def __iter__(self):
        journal.called("sampler", "__iter__")
        return iter(torch.randperm(ROWS).view(-1, BATCH_SIZE).tolist())

    def __len__(self):
        journal.called("sampler", "__len__")
        return sum(1 for _ in self)


class SizedBuckets(Buckets):
    def __len__(self):
        return BATCHES_IN_EPOCH

    @property
    def batch_size(self):
        journal.called("sampler", "batch_size")
        return BATCH_SIZE


SAMPLERS = Parts()
"""Each takes the run, and gives arguments for the DataLoader."""
SAMPLERS.add("in order", lambda run: {"batch_size": BATCH_SIZE})
SAMPLERS.add("shuffled", lambda run: {"batch_size": BATCH_SIZE, "shuffle": True}, only_if=has_rows)
SAMPLERS.add(
    "own generator",
    lambda run: {"batch_size": BATCH_SIZE, "shuffle": True, "generator": run.generator},
    only_if=has_rows,
)
SAMPLERS.add("random __len__", lambda run: {"batch_sampler": Buckets()}, only_if=has_rows)
SAMPLERS.add("batch_size property", lambda run: {"batch_sampler": SizedBuckets()}, only_if=has_rows)


def started_by(method, count, *, are_persistent):
    return {"num_workers": count, "multiprocessing_context": method, "persistent_workers": are_persistent}


WORKERS = Parts()
"""Arguments for the DataLoader."""
WORKERS.add("none", {})
WORKERS.add("forked", started_by("fork", 1, are_persistent=False), only_if=has_data_loader)
WORKERS.add("two persistent", started_by("fork", 2, are_persistent=True), only_if=has_data_loader)
WORKERS.add("spawned", started_by("spawn", 1, are_persistent=True), only_if=has_data_loader, is_slow=True)
WORKERS.add(
    "forkserver", started_by("forkserver", 1, are_persistent=True), only_if=has_data_loader, is_slow=True
)


def has_workers(program):
    return program.workers != "none"


def start_worker(number):
    journal.called("worker_init_fn", "__call__", number)
    journal.note_random_states()
    numpy.random.seed(torch.initial_seed() % 2**32)


IN_WORKERS = Parts()
IN_WORKERS.add("worker_init_fn", only_if=has_workers)
IN_WORKERS.add("collect garbage", only_if=has_workers)
