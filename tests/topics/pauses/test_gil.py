"""Another busy thread, on the real clock."""

import collections
import contextlib
import hashlib
import itertools
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy
import pytest
import torch

from lightning_gpustats import watch
from lightning_gpustats._util import host
from tests.helpers import Fit, Model, loader
from tests.planted import line_of


def poll(stop):
    while not stop:  # spinning
        pass  # spinning too


def hash_without_the_gil(stop):
    data = bytes(2**24)
    while not stop:
        hashlib.sha256(data)


@contextlib.contextmanager
def beside(work):
    stop = []
    thread = threading.Thread(target=work, args=(stop,), name="uploader")
    thread.start()
    try:
        yield
    finally:
        stop.append(True)
        thread.join()


def spin(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def poll_now_and_then(stop):
    while not stop:
        spin(0.002)
        time.sleep(0.001)


class ManyCalls(Model):
    """It lets the GIL go in each of its operations."""

    def loss(self, batch):
        Kernel.apply(0.02)
        for _ in range(self.calls):
            batch = batch @ torch.eye(2)
            Kernel.apply(0.00001)
        return super().loss(batch)


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, seconds):
        time.sleep(seconds)


def fit_beside(work, calls=0, steps=70):
    model = ManyCalls()
    model.calls = calls
    with beside(work):
        return Fit(model, loader(steps), logger=False)


def share_of_gil(run):
    account = run.summary.account
    return sum(account.share(loss.lost_s) for loss in account.losses if loss.code == "gil_contention")


@pytest.mark.slow
def test_a_thread_that_holds_the_gil_is_named():
    # With no further calls the wait is a fifth of the step, on the edge of health.
    finding = fit_beside(poll, calls=3).finding("gil_contention")
    assert "'uploader'" in finding.evidence
    assert finding.where[0].file.endswith("test_gil.py")
    assert finding.where[0].line in (line_of(poll, "spinning"), line_of(poll, "spinning too"))


@pytest.mark.slow
def test_so_is_one_that_mostly_sleeps():
    run = fit_beside(poll_now_and_then, calls=100, steps=150)
    # Its cost may be too small for a verdict.
    (loss,) = [each for each in run.summary.account.losses if each.code == "gil_contention"]
    assert loss.where[0].function in ("poll_now_and_then", "spin")
    # The model's own sleeps are half of the step, and no wait for the GIL.
    assert 0.05 < share_of_gil(run) < 0.75


class Products(Model):
    """It computes for 10 ms, in calls that let the GIL go. Its optimizer is over at once."""

    def loss(self, batch):
        matrix = torch.ones(128, 128)
        until = time.thread_time() + 0.01
        while time.thread_time() < until:
            matrix.mm(matrix)
        return super().loss(batch)


def hash_now_and_then(stop):
    data = bytes(2**21)
    while not stop:
        hashlib.sha256(data)
        time.sleep(0.001)


@pytest.mark.slow
@pytest.mark.parametrize("work", [poll_now_and_then, hash_now_and_then])
def test_short_turns_are_seen_beside_a_brief_optimizer(work):
    with beside(work):
        run = Fit(Products(), loader(150), logger=False)
    if work is poll_now_and_then:
        assert run.summary.verdict == "gil_contention"
    else:
        assert share_of_gil(run) < 0.05


@pytest.mark.slow
def test_so_they_are_in_a_plain_loop():
    model = Products()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with beside(poll_now_and_then), watch() as monitor:
        for _ in monitor.batches(range(150)):
            model.loss(torch.ones(2, 2)).backward()
            optimizer.step()
    assert share_of_gil(monitor) > 0.25


LOOP_WITHOUT_A_LOADER = """
import torch
from tests.topics.pauses.test_gil import Products, beside, poll_now_and_then

model = Products()
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
with beside(poll_now_and_then):
    for _ in range(150):
        model.loss(torch.ones(2, 2)).backward()
        optimizer.step()
"""


@pytest.mark.slow
def test_and_in_a_loop_that_shows_no_fetch(tmp_path):
    (tmp_path / "train.py").write_text(LOOP_WITHOUT_A_LOADER)
    command = [sys.executable, "-m", "lightning_gpustats", "run", "train.py"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert "Verdict    gil_contention" in ended.stdout + ended.stderr


@pytest.mark.slow
def test_a_thread_that_works_only_after_each_fetch_is_met():
    taken = threading.Semaphore(0)

    def prepare(stop):
        while not stop:
            if taken.acquire(timeout=0.1):
                for _ in range(4):
                    spin(0.002)
                    time.sleep(0.0002)

    with beside(prepare):
        run = Fit(Products(), loader(200, lambda batch: taken.release()), logger=False)
    assert share_of_gil(run) > 0.1


def poll_briefly(stop):
    while not stop:
        sum(range(5000))
        time.sleep(0.004)


def call_numpy_briefly(stop):
    values = numpy.ones(30_000)
    while not stop:
        numpy.sqrt(values, out=values)


class SyncingSgd(torch.optim.SGD):
    def __init__(self, parameters, syncs):
        super().__init__(parameters, lr=0.0)
        self.syncs = itertools.cycle(syncs)

    def step(self, closure=None):
        loss = super().step(closure)
        for _ in range(next(self.syncs)):
            Kernel.apply(0.002)
        return loss


class Syncing(Model):
    def loss(self, batch):
        for _ in range(4):
            Kernel.apply(0.004)
        return super().loss(batch)

    def configure_optimizers(self):
        return SyncingSgd(self.parameters(), self.syncs)


@pytest.mark.slow
@pytest.mark.parametrize("syncs", [(2,), (0, 1)], ids=["twice a step", "in some steps"])
@pytest.mark.parametrize("work", [hash_now_and_then, poll_briefly, call_numpy_briefly])
def test_a_steps_own_syncs_are_no_waits_for_the_gil(work, syncs):
    model = Syncing()
    model.syncs = syncs
    with beside(work):
        run = Fit(model, loader(120), logger=False)
    assert share_of_gil(run) < 0.05


def hash_in_turns_too(stop):
    hasher = threading.Thread(target=hash_now_and_then, args=(stop,), name="hasher")
    hasher.start()
    poll(stop)
    hasher.join()


@pytest.mark.slow
def test_of_two_busy_threads_the_one_with_the_gil_is_named():
    assert "'uploader'" in fit_beside(hash_in_turns_too, calls=3).finding("gil_contention").evidence


@pytest.mark.slow
@pytest.mark.parametrize("holds_the_gil", [True, False])
def test_a_stall_is_another_threads_only_if_that_one_held_the_gil(holds_the_gil):
    data = bytes(2**24)

    def save():
        until = time.monotonic() + 3
        while time.monotonic() < until:
            sum(range(1_000_000)) if holds_the_gil else hashlib.sha256(data)  # saving

    def start_saving():
        saver.start()
        time.sleep(0 if holds_the_gil else 3)

    saver = threading.Thread(target=save, name="saver")
    model = ManyCalls(at={30: start_saving})
    model.calls = 10
    run = Fit(model, loader(90), logger=False, monitor={"modules": False})
    saver.join()
    assert (share_of_gil(run) > 0.25) == holds_the_gil
    assert not holds_the_gil or run.finding("gil_contention").where[0].line == line_of(save, "saving")


@pytest.mark.slow
def test_a_busy_thread_that_lets_the_gil_go_is_not():
    # On a crowded machine it is now and then put off its core while it holds the GIL.
    assert share_of_gil(fit_beside(hash_without_the_gil)) < 0.2


@pytest.mark.slow
def test_a_loop_that_polls_for_a_busy_producers_batches_waits_for_data():
    ready = collections.deque()

    def produce(stop):
        while not stop:
            until = time.monotonic() + 0.05
            while time.monotonic() < until:
                hashlib.sha256(bytes(2**22))
            ready.append(None)

    def poll_for_batch(batch):
        while not ready:
            time.sleep(0.005)
        ready.clear()

    with beside(produce):
        run = Fit(Model(), loader(70, poll_for_batch), logger=False)
    assert run.summary.verdict == "input_bound"
    assert share_of_gil(run) < 0.2


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells.")
def test_a_reading_of_the_scheduler_does_not_wait_for_the_gil():
    usual_s = sys.getswitchinterval()
    asked = threading.Event()
    order = []
    other = threading.Thread(target=lambda: (asked.wait(), order.append("other thread")))
    other.start()
    sys.setswitchinterval(60)  # The GIL now changes hands only where it is let go.
    try:
        time.sleep(0.01)
        asked.set()
        readings = [host.scheduling() for _ in range(3000)]
        order.append("readings")
    finally:
        sys.setswitchinterval(usual_s)
        other.join()
    assert order == ["readings", "other thread"]
    assert readings[-1].running_s > 0


def test_a_busy_thread_has_its_call_paths():
    paths = fit_beside(hash_without_the_gil).summary.call_paths
    (callee,) = (
        call for call in paths if call.parent is not None and paths[call.parent].thread == "uploader"
    )
    assert callee.function == "hash_without_the_gil"
