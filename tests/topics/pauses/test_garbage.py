"""Garbage collection, each kind beside the nearest healthy run."""

import gc
import signal
from dataclasses import replace

import pytest
from lightning.pytorch.callbacks import Callback

from lightning_gpustats._records.stacks import Hotspot
from tests.helpers import Fit, Model, host_work, loader
from tests.judging import judge
from tests.planted import assert_names


@pytest.fixture
def slow_collector(clock):
    """On the virtual clock a full collection takes 60 ms. In truth it finds little to walk."""

    def take_time(phase, info):
        host_work(60 * (phase == "stop" and info["generation"] == 2))

    thresholds = gc.get_threshold()
    gc.collect()  # Python goes by the heap's size at the last full collection.
    gc.callbacks.append(take_time)
    yield
    gc.callbacks.remove(take_time)
    gc.set_threshold(*thresholds)


class Tidy(Callback):
    def __init__(self, every):
        self.every = every

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step % self.every == 0:
            gc.collect()  # collecting


@pytest.mark.parametrize("every", [1, 20])
def test_explicit_garbage_collection_replaces_the_callback_that_holds_it(slow_collector, every):
    run = Fit(Model(forward=100), loader(103), Tidy(every), monitor={"modules": False})
    assert run.codes == ["garbage_collection"] * (every == 1)
    if every == 1:
        finding = run.finding("garbage_collection")
        assert (finding.lost_s, finding.phase) == (pytest.approx(6, abs=0.13), "other")
        assert "full garbage collections in 6." in finding.evidence or "in 5.9 s" in finding.evidence
        assert "Remove that call" in finding.advice


@pytest.mark.parametrize("callbacks", [[], [lambda phase, info: None]], ids=["alone", "under a gc callback"])
@pytest.mark.slow
def test_the_line_that_collects(callbacks):
    gc.unfreeze()  # So that a collection has all of torch to walk.
    others, gc.callbacks[:] = gc.callbacks[:], callbacks
    try:
        run = Fit(Model(forward=10), loader(54), Tidy(10))
    finally:
        gc.callbacks[:] = others
    assert_names(run.finding("garbage_collection").where, Tidy, "collecting")


def test_an_alarm_during_a_collection_is_not_lost():
    def ring(number, frame):
        raise TimeoutError

    def collect():
        gc.collect()  # So that the next has no finalizer to run, which would lose it too.
        signal.setitimer(signal.ITIMER_REAL, 0.005)
        gc.collect()

    gc.unfreeze()  # So that a collection lasts until the alarm.
    handler, others = signal.signal(signal.SIGALRM, ring), gc.callbacks[:]
    gc.callbacks.clear()  # Hypothesis has one that would lose it.
    try:
        assert Fit(Model(at={5: collect}), raises=TimeoutError).summary.steps == 5
        assert gc.callbacks == []
    finally:
        gc.callbacks[:] = others
        signal.signal(signal.SIGALRM, handler)


def test_automatic_full_collections(slow_collector):
    kept = []

    def allocate():
        gc.freeze()  # Otherwise Python puts a full collection off until the heap has grown by a quarter.
        gc.set_threshold(50, 2, 2)
        kept[:] = [[number] for number in range(2000)]

    finding = Fit(Model(forward=100, at=dict.fromkeys(range(60), allocate)), loader(60)).finding(
        "garbage_collection"
    )
    assert finding.where == ()
    assert "gc.freeze()" in finding.advice


@pytest.mark.parametrize("other_ms", [0, 1000])
def test_a_stall_that_is_one_collection_says_so(clock, request, other_ms):
    class Garbage:
        def __del__(self):
            host_work(500)

    def collect():
        cycle = Garbage()
        cycle.itself = cycle
        del cycle
        gc.collect()
        host_work(other_ms)

    gc.disable()  # An automatic one would make two.
    request.addfinalizer(gc.enable)
    finding = Fit(Model(forward=10, at={30: collect}), loader(60)).finding("stalls")
    assert ("garbage collection" in finding.evidence) == ("gc.freeze()" in finding.advice) == (not other_ms)


def test_the_line_that_sets_off_an_automatic_collection_is_not_blamed(clock):
    run = Fit(Model(forward=10, at={30: lambda: host_work(500)}), loader(60)).summary
    line = Hotspot("forward", "", "train.py", 7, "training_step", 0.5, 20)
    collection = Hotspot("forward", "automatic", seconds=0.5, samples=1)
    for collections, places in ((), 1), ((collection,), 0):
        rank = replace(run.rank_zero, stall_hotspots=(line,), collections=collections)
        assert len(judge(replace(run, ranks=(rank,))).findings[0].where) == places


@pytest.mark.parametrize(("util", "planted"), [(98, False), (30, True)])
def test_a_collection_while_a_busy_gpu_works_costs_nothing(gpu, slow_collector, driver, util, planted):
    driver.set_card(0, util=util)
    model = Model(forward=100 - 70 * planted, at=dict.fromkeys(range(103), gc.collect), pinned=not planted)
    assert Fit(model, loader(103)).codes[:1] == ["garbage_collection"] * planted
