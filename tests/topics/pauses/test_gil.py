"""Another busy thread, on the real clock."""

import collections
import contextlib
import hashlib
import itertools
import os
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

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


def hand_to_a_pool(pool):
    pool.submit(spin, 0.012)


def start_a_thread(pool):
    threading.Thread(target=spin, args=[0.012]).start()


def start_a_thread_for_one_turn(pool):
    threading.Thread(target=spin, args=[0.0045]).start()


def await_one_turn(pool):
    pool.submit(spin, 0.004).result()


def await_a_pool(pool):
    pool.submit(spin, 0.012).result()


def await_a_queue(pool):
    results = queue.SimpleQueue()
    pool.submit(lambda: results.put(spin(0.012)))
    results.get()


def poll_for_the_result(pool):
    result = pool.submit(spin, 0.012)
    while not result.done():
        time.sleep(0.001)


def join_two_branches(pool):
    branches = [threading.Thread(target=spin, args=[0.006]) for _ in range(2)]
    for branch in branches:
        branch.start()
    for branch in branches:
        branch.join()


def overlap_a_kernel(pool):
    pool.submit(spin, 0.012)
    Kernel.apply(0.025)


class HandingOver(Products):
    def loss(self, batch):
        self.hand_over()
        return super().loss(batch)


def fit_handing_over(hand_over, steps=250):
    model = HandingOver()
    with ThreadPoolExecutor(4) as pool:
        model.hand_over = lambda: hand_over(pool)
        return Fit(model, loader(steps), logger=False)


@pytest.mark.slow
@pytest.mark.parametrize("hand_over", [hand_to_a_pool, start_a_thread])
def test_work_that_begins_and_ends_inside_forward_is_seen(hand_over):
    finding = fit_handing_over(hand_over).finding("gil_contention")
    assert finding.where[0].function == "spin"


@pytest.mark.slow
@pytest.mark.parametrize(
    "hand_over",
    [await_a_pool, await_one_turn, await_a_queue, poll_for_the_result, overlap_a_kernel],
)
def test_a_thread_costs_nothing_while_training_has_no_use_for_the_gil(hand_over):
    assert share_of_gil(fit_handing_over(hand_over, steps=150)) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("hand_over", [await_a_pool, await_a_queue])
def test_a_wait_for_such_a_thread_is_work_outside_torch(hand_over):
    assert fit_handing_over(hand_over, steps=150).finding("host_work").where[0].function == hand_over.__name__


@pytest.mark.slow
def test_the_wait_for_a_new_threads_first_turn_is_one_for_the_gil():
    assert share_of_gil(fit_handing_over(start_a_thread_for_one_turn)) > 0.1  # The turn is 30% of the step.


class ArrayProducts(Model):
    def loss(self, batch):
        matrix = numpy.ones((64, 64))
        until = time.thread_time() + 0.01
        start_a_thread(None)
        while time.thread_time() < until:
            numpy.dot(matrix, matrix)
        return super().loss(batch)


@pytest.mark.slow
def test_so_is_one_after_a_call_of_numpy():
    assert share_of_gil(Fit(ArrayProducts(), loader(250), logger=False)) > 0.15


@pytest.mark.slow
def test_two_python_branches_that_are_joined_are_not_the_models_work():
    # Each holds the GIL as it starts, and is awaited after that.
    run = fit_handing_over(join_two_branches, steps=150)
    assert run.summary.verdict in ("host_work", "gil_contention")


def work_in_bursts(stop):
    while not stop:
        spin(0.06)
        time.sleep(0.09)


@pytest.mark.slow
def test_a_thread_that_works_in_bursts_is_seen():
    with beside(work_in_bursts):
        run = Fit(Products(), loader(250), logger=False)
    assert 0.15 < share_of_gil(run) < 0.5  # It is on a core for about 30% of the time.


class WideLayer(Model):
    def __init__(self):
        super().__init__()
        self.wide = torch.nn.Linear(512, 512)

    def loss(self, batch):
        return self.wide(torch.ones(1024, 512)).sum()


@pytest.fixture
def one_core():
    if sys.platform != "linux":
        pytest.skip("Only Linux tells of waits for a core.")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])  # The threads that start from here on inherit it.
    yield
    os.sched_setaffinity(0, cores)


@pytest.mark.slow
def test_a_run_that_shares_its_one_core_is_not_called_healthy(one_core):
    with beside(hash_without_the_gil):
        run = Fit(WideLayer(), loader(200), logger=False)
    assert run.summary.verdict.startswith("not enough to tell: training waited for a free core for")


@pytest.mark.slow
def test_a_holder_that_pushes_training_off_its_core_is_seen(one_core):
    with beside(poll_now_and_then):
        run = Fit(Products(), loader(200), logger=False)
    assert "no second core" in run.finding("gil_contention").advice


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
@pytest.mark.parametrize("syncs", [(1,), (2,), (0, 1)], ids=["once a step", "twice a step", "in some steps"])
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
def test_a_fetch_that_waits_for_the_gil_is_no_slow_loader():
    def fetch(batch):
        matrix = torch.ones(128, 128)
        until = time.thread_time() + 0.003
        while time.thread_time() < until:
            matrix.mm(matrix)

    with beside(poll_now_and_then):
        run = Fit(Model(), loader(300, fetch), logger=False)
    assert run.summary.verdict == "gil_contention"
    assert run.summary.rank_zero.gil_waits_s["data"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("holds_the_gil", [True, False])
def test_a_loop_that_polls_for_a_busy_producers_batches_waits_for_data(holds_the_gil):
    ready = collections.deque()

    def produce(stop):
        while not stop:
            until = time.monotonic() + 0.05
            while time.monotonic() < until:
                spin(0.005) if holds_the_gil else hashlib.sha256(bytes(2**22))
            ready.append(None)

    def poll_for_batch(batch):
        while not ready:
            time.sleep(0.005)
        ready.clear()

    with beside(produce):
        run = Fit(Model(), loader(70, poll_for_batch), logger=False)
    assert run.summary.verdict == "input_bound"
    assert holds_the_gil or share_of_gil(run) < 0.2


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
