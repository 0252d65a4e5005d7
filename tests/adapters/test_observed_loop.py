"""Unchanged loops, as `lightning-gpustats run` observes them, on the virtual clock."""

import atexit
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Thread

import pytest
import torch
from lightning.fabric import Fabric

from lightning_gpustats import watch
from lightning_gpustats._adapters import runs_of_process
from lightning_gpustats._adapters.loop import everywhere, trigger
from lightning_gpustats._outputs import files
from lightning_gpustats._private_api import cpython
from lightning_gpustats._records import launch
from tests.helpers import (
    BATCH_SIZE,
    Fit,
    Model,
    SlowBackward,
    about,
    host_work,
    loader,
    read_tensorboard,
    torch_work,
)


@pytest.fixture
def observed(monkeypatch):
    """Gives a context in which the process is as under `run`, and whose end is the process's."""

    @contextmanager
    def as_under_run(**options):
        os.environ[launch.VARIABLE] = json.dumps({"options": options, "log_dir": os.path.abspath("out")})
        exits = []
        monkeypatch.setattr(everywhere, "atexit", type(atexit)("atexit"))
        everywhere.atexit.register, everywhere.atexit.unregister = exits.append, exits.remove
        monkeypatch.setattr(cpython, "call_at_exit", lambda call: None)
        monkeypatch.delattr(sys, "last_value", raising=False)
        trigger.arm()
        try:
            yield
        finally:
            for call in exits:
                call()
            trigger.disarm()
            runs_of_process.forget_observed_loop()

    return as_under_run


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, batch):
        torch_work(10)
        return SlowBackward.apply(super().forward(batch).sum(), 20)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.001)


def usual(model, data):
    optimizer = sgd(model)
    for batch in data:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()


def accumulating(model, data):
    optimizer = sgd(model)
    for index, batch in enumerate(data):
        model(batch).backward()
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()


def with_two_optimizers(model, data):
    optimizers = [sgd(model), sgd(model)]
    for batch in data:
        for optimizer in optimizers:
            model(batch).backward()
            optimizer.step()


def with_a_rare_first_optimizer(model, data):
    rare, frequent = sgd(model), sgd(model)
    for index, batch in enumerate(data):
        for optimizer in (rare, frequent)[bool(index % 5) :]:
            model(batch).backward()
            optimizer.step()


def with_a_scaler_that_skips(model, data):
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    for index, batch in enumerate(data):
        optimizer.zero_grad()
        scaler.scale(model(batch) * (float("inf") if index % 7 == 0 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()


def by_hand(model, data):
    for batch in data:
        model.zero_grad()
        model(batch).backward()
        for weight in model.parameters():
            weight.data.add_(weight.grad, alpha=-0.001)


def reading_ahead(model, data):
    def ahead():
        batches = iter(data)
        current = next(batches)
        for following in batches:
            yield current
            current = following
        yield current

    accumulating(model, ahead())


def with_fabric(model, data):
    fabric = Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(model, sgd(model))
    for batch in fabric.setup_dataloaders(data):
        fabric.backward(model(batch))
        optimizer.step()


def with_a_closure(model, data):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=1, lr=1e-4)
    for batch in data:
        optimizer.step(lambda batch=batch: (loss := model(batch), loss.backward())[0])


@pytest.mark.parametrize(
    ("train", "batches_in_step"),
    [
        (usual, 1),
        (accumulating, 3),
        (with_two_optimizers, 1),
        (with_a_scaler_that_skips, 1),
        (reading_ahead, 3),
        (with_fabric, 1),
        (with_a_closure, 1),
    ],
)
def test_steps_and_samples_are_counted_right(clock, observed, train, batches_in_step):
    with observed():
        train(Net(), loader(60, ms=5))
    run = files.read("out")
    own = run.rank_zero
    assert (run.status, run.steps) == ("finished", 60 // batches_in_step)
    assert own.samples_per_s * own.step_ms / 1000 == pytest.approx(BATCH_SIZE * batches_in_step)
    assert own.phases_ms["data"] == about(5 * batches_in_step)


@pytest.mark.parametrize("train", [by_hand, with_a_rare_first_optimizer])
def test_steps_of_unusual_loops(clock, observed, train):
    with observed():
        train(Net(), loader(60))
    assert files.read("out").steps == 60


def test_samples_are_left_out_where_a_step_joins_two_loaders(clock, observed):
    with observed():
        usual(Net(), (torch.cat(pair) for pair in zip(loader(20), loader(20), strict=True)))
    assert (files.read("out").steps, files.read("out").rank_zero.samples_per_s) == (20, None)


def get_batch():
    host_work(15)
    return torch.ones(4, 2)


@torch.no_grad()
def estimate_loss(model):
    model.eval()
    for _ in range(20):
        model(get_batch())
    model.train()


def test_a_loop_with_no_loader_has_its_own_functions_named_and_no_chart_of_forward(sampled, observed):
    model = Net()
    optimizer = sgd(model)
    with observed(log_every_n_steps=10):
        batch = get_batch()
        for step in range(80):
            if step % 25 == 0:
                estimate_loss(model)
            for _ in range(2):
                loss = model(batch)
                batch = get_batch()
                loss.backward()
            optimizer.step()
    run = files.read("out")
    losses = {loss.code: loss for loss in run.account.losses}
    assert (run.steps, run.verdict) == (80, "host_work")
    assert losses["host_work"].where[0].function == "get_batch"
    assert losses["host_work"].lost_s == pytest.approx(77 * 0.030, rel=0.1)
    assert losses["validation_heavy"].lost_s == pytest.approx(3 * 0.5)
    assert run.account.useful_s == pytest.approx(77 * 0.060, rel=0.1)
    charts = read_tensorboard("out")
    assert ("time/forward_ms" in charts, "forward" in run.budget_s) == (False, False)
    assert (charts["time/backward_ms"][19], charts["time/other_ms"][19]) == (about(40), about(50))


def test_a_slow_loader_gets_its_cure_and_a_healthy_loop_none(sampled, observed):
    for load_ms, verdict in ((0, "no bottleneck found"), (40, "input_bound")):
        with observed():
            usual(Net(), loader(70, ms=load_ms))
        assert files.read("out").verdict == verdict
    assert "num_workers" in files.read("out").findings[0].advice


def test_it_gives_way_to_a_trainer_and_to_a_block_of_the_users(clock, observed):
    with observed():
        usual(Net(), loader(7))
        Fit(Model(), loader(8))
        with watch() as monitor:
            usual(Net(), monitor.batches(loader(9)))
        Fit(Model(), loader(3), monitor={"log_every_n_steps": 0})
        usual(Net(), loader(10))
    assert [
        report.read().steps for report in sorted(files.find("out"), key=lambda each: each.read().steps)
    ] == [7, 8, 9, 10]


def test_a_pass_that_trains_nothing_leaves_nothing(observed, capsys):
    with observed():
        sgd(Net())
        list(loader(5))
    assert (os.listdir(), capsys.readouterr().out) == ([], "")


@pytest.mark.parametrize("is_whole_pass_without_gradients", [True, False])
def test_a_validation_and_its_loader_are_no_part_of_the_steps(
    clock, observed, is_whole_pass_without_gradients
):
    model, data = Net(), loader(20, ms=5)
    with observed():
        for _ in range(3):
            model.train()
            usual(model, data)
            model.eval()
            with torch.set_grad_enabled(not is_whole_pass_without_gradients):
                for batch in loader(4, ms=50):
                    with torch.no_grad():
                        model(batch)
    run = files.read("out")
    assert (run.steps, run.budget_s["validation"]) == (60, pytest.approx(3 * 4 * 0.060))
    assert (run.rank_zero.step_ms, run.rank_zero.samples_per_s) == (about(35), pytest.approx(4000 / 35))


def test_steps_are_counted_on_after_one_that_raised(clock, observed):
    class Failing(torch.optim.SGD):
        def step(self):
            if index == 5:
                raise MemoryError

    model = Net()
    optimizer = Failing(model.parameters(), lr=0.1)
    with observed():
        for index, batch in enumerate(loader(20)):  # noqa: B007
            model(batch).backward()
            with suppress(MemoryError):
                optimizer.step()
    assert files.read("out").steps == 19


def test_a_thread_that_only_loads_does_not_take_the_run(clock, observed):
    model = Net()
    sgd(model)
    with observed(), ThreadPoolExecutor(1) as pool:
        usual(model, pool.submit(list, loader(9)).result())
    assert files.read("out").steps == 9


def test_a_loop_that_goes_over_to_updates_by_hand_loses_one_step_at_most(clock, observed):
    model = Net()
    with observed():
        usual(model, loader(10))
        by_hand(model, loader(10))
    assert files.read("out").steps in (19, 20)


def test_training_is_followed_from_thread_to_thread(clock, observed):
    def train_on_a_thread():
        thread = Thread(target=usual, args=(Net(), loader(8)))
        thread.start()
        thread.join()

    with observed():
        Net()(torch.ones(2)).backward()
        train_on_a_thread()
        usual(Net(), loader(9))
    assert sorted(report.read().steps for report in files.find("out")) == [8, 9]
