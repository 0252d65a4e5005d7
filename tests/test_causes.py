"""Causes that hide inside a phase, each beside the nearest healthy run."""

import gc
import os
import re
import signal
import time
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torchmetrics import MeanMetric
from torchmetrics.classification import BinaryAveragePrecision

from lightning_gpustats._records.stacks import Hotspot
from tests.helpers import Fit, Model, SlowDisk, host_work, loader, wait_for_device
from tests.judging import judge
from tests.planted import assert_names

HEALTHY = "no bottleneck found"


@pytest.fixture
def slow_collector(clock):
    """On the virtual clock a full collection takes 60 ms. In truth it finds little to walk."""

    def take_time(phase, info):
        host_work(60 * (phase == "stop" and info["generation"] == 2))

    thresholds = gc.get_threshold()
    gc.freeze()
    gc.collect()  # Python goes by the heap's size at the last full collection.
    gc.callbacks.append(take_time)
    yield
    gc.callbacks.remove(take_time)
    gc.set_threshold(*thresholds)
    gc.unfreeze()


class Tidy(Callback):
    def __init__(self, every):
        self.every = every

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step % self.every == 0:
            gc.collect()  # collecting


@pytest.mark.parametrize("every", [1, 20])
def test_explicit_garbage_collection_replaces_the_callback_that_holds_it(slow_collector, every):
    run = Fit(Model(forward=100), loader(103), Tidy(every))
    assert run.codes == ["garbage_collection"] * (every == 1)
    if every == 1:
        finding = run.finding("garbage_collection")
        assert (finding.lost_s, finding.phase) == (pytest.approx(6, abs=0.13), "other")
        assert "full garbage collections in 6." in finding.evidence or "in 5.9 s" in finding.evidence
        assert "Remove that call" in finding.advice


@pytest.mark.parametrize("callbacks", [[], [lambda phase, info: None]], ids=["alone", "under a gc callback"])
def test_the_line_that_collects(callbacks):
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

    handler, others = signal.signal(signal.SIGALRM, ring), gc.callbacks[:]
    gc.callbacks.clear()  # Hypothesis has one that would lose it.
    try:
        assert Fit(Model(at={5: collect}), raises=TimeoutError).summary.steps == 5
        assert gc.callbacks == []
    finally:
        gc.callbacks[:] = others
        signal.signal(signal.SIGALRM, handler)


@pytest.mark.contained_error
def test_a_rule_that_raises_spares_the_others(clock, monkeypatch):
    monkeypatch.setattr("lightning_gpustats._topics.accounting.not_hidden_by_gpu", None)
    run = Fit(Model(forward=10), loader(60, 100))
    assert (run.codes, run.summary.not_measured[-1]) == (["input_bound"], "some findings")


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
    assert Fit(model, loader(103)).codes == ["garbage_collection"] * planted


def fit_compiled(argument, batches=120, **options):
    """`argument` gives the second input of a compiled function, from the step."""

    def slow_compiler(graph, inputs):
        time.sleep(0.05)
        return graph.forward

    def blend(loss, weight):
        return (loss * weight).mean()

    torch._dynamo.reset()
    compiled = torch.compile(blend, backend=slow_compiler, dynamic=False)

    class Blending(Model):
        def loss(self, batch):
            return compiled(super().loss(batch), argument(self.global_step))

    return Fit(Blending(**options), loader(batches))


def test_a_function_that_recompiles_to_the_limit(clock):
    finding = fit_compiled(lambda step: 0.9 - step // 10 / 100, forward=100).finding("recompiling")
    assert "compiled blend again 7 times, then met its limit" in finding.evidence
    assert (finding.step, finding.where[0].function) == (10, "blend")
    assert "0.8" not in finding.evidence
    if torch.__version__ >= "2.7":
        assert "weight changed" in finding.evidence
        assert "as a tensor" in finding.advice


def test_the_cure_and_a_short_last_batch_are_no_recompiling(clock):
    run = fit_compiled(lambda step: torch.full((1 + (step == 119),), 0.9 - step / 1000), forward=100)
    assert run.summary.verdict == HEALTHY
    assert sum(point.events.get("recompile", 0) for point in run.summary.timeline) == 1


class Costly(MeanMetric):
    seconds = 0.0

    def compute(self):
        time.sleep(self.seconds)  # computing
        return super().compute()


class Scored(Model):
    def __init__(self, seconds):
        super().__init__(forward=10)
        self.score = Costly()
        self.score.seconds = seconds

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.score.update(loss.detach())
        self.log("score", self.score, on_step=False, on_epoch=True)
        return loss


@pytest.mark.parametrize(("seconds", "bar"), [(0.4, True), (0.4, False), (0.0, True)])
def test_a_slow_metric_is_named_and_not_whoever_asked_for_it(seconds, bar):
    run = Fit(Scored(seconds), loader(20), max_epochs=4, enable_progress_bar=bar, enable_checkpointing=True)
    assert ("metrics_heavy" in run.codes) == bool(seconds)
    if seconds:
        assert run.codes == ["metrics_heavy"]
        assert "score.compute()" in run.finding("metrics_heavy").evidence
        assert_names(run.finding("metrics_heavy").where, Costly, "computing")
        assert "thresholds" not in run.finding("metrics_heavy").advice  # It has no such argument.


@pytest.mark.parametrize(
    ("slow", "options", "advised"),
    [
        ("compute", {}, "thresholds"),
        ("compute", {"thresholds": 10}, None),
        ("update", {}, "validate_args"),
        ("update", {"validate_args": False}, None),
    ],
)
def test_a_metrics_cheaper_argument_is_advised_only_where_it_is_not_set(slow, options, advised):
    class Area(BinaryAveragePrecision):
        def update(self, *arguments):
            time.sleep(0.01 * (slow == "update"))
            super().update(*arguments)

        def compute(self):
            time.sleep(0.01 * (slow == "compute"))
            return super().compute()

    class Scoring(Model):
        def training_step(self, batch, batch_idx):
            self.area.update(torch.rand(2), torch.tensor([0, 1]))
            self.area.compute()
            return super().training_step(batch, batch_idx)

    model = Scoring()
    model.area = Area(**options)
    finding = Fit(model, loader(80)).finding("metrics_heavy")
    assert f"area.{slow}()" in finding.evidence
    assert re.findall(r"(\w+)=", finding.advice) == ([advised] if advised else [])


class Syncing(Model):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        for name in "abc":
            self.log(name, loss, on_step=self.on_step, on_epoch=not self.on_step, sync_dist=True)  # reducing
        return loss


@pytest.mark.parametrize("on_step", [True, False])
def test_a_reduction_in_every_step(monkeypatch, on_step):
    reduce = torch.distributed.all_reduce
    monkeypatch.setattr(
        torch.distributed, "all_reduce", lambda *a, **kw: time.sleep(0.004) or reduce(*a, **kw)
    )
    model = Syncing(forward=10)
    model.on_step = on_step
    run = Fit(model, loader(120), strategy="ddp_fork", devices=2)
    assert ("metrics_heavy" in run.codes) == on_step
    if on_step:
        assert "sync_dist=True" in run.finding("metrics_heavy").evidence
        assert_names(run.finding("metrics_heavy").where, Syncing, "reducing")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"detect_anomaly": True}, "Anomaly"),
        ({"profiler": "advanced"}, "cProfile"),
        ({}, "CUDA_LAUNCH_BLOCKING"),
    ],
)
def test_debug_mode_replaces_the_advice_to_raise_the_batch_size(gpu, driver, options, words):
    driver.set_card(0, util=10)
    os.environ["CUDA_LAUNCH_BLOCKING"] = "0" if options else "1"
    run = Fit(Model(forward=100), loader(70), **options)
    assert run.codes == ["debug_mode"]
    assert words in run.finding("debug_mode").evidence


@pytest.mark.parametrize(("last", "planted"), [(199, True), (8, False)])
def test_a_profiler_that_is_left_on(clock, last, planted):
    profiler = torch.profiler.profile()
    run = Fit(Model(forward=100, at={2: profiler.start, last: profiler.stop}), loader(200))
    assert run.codes == ["debug_mode"] * planted


def test_launch_blocking_means_nothing_on_the_cpu(clock):
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    assert Fit(Model(forward=100), loader(60)).codes == []


class Remote(CSVLogger):
    def save(self):
        wait_for_device()
        host_work(500)


class LoggingEpochs(Model):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss


def test_a_logger_that_is_slow_at_each_short_epochs_end(clock):
    def fit(batches):
        options = {"max_epochs": 120 // batches, "logger": Remote("logs"), "log_every_n_steps": 50}
        return Fit(LoggingEpochs(forward=100), loader(batches), **options)

    advice = fit(6).finding("callback_heavy").advice
    assert advice.startswith("Make epochs longer")
    assert "log_every_n_steps" not in advice
    assert fit(60).codes == []


@pytest.mark.parametrize(("accumulate", "planted"), [(16, True), (1, False)])
def test_batches_count_as_evidence(clock, accumulate, planted):
    run = Fit(Model(forward=10), loader(40 * accumulate, 13), accumulate_grad_batches=accumulate)
    assert run.codes == ["input_bound"] * planted
    assert run.summary.verdict.startswith("not enough") != planted


def test_only_saving_counts_as_a_checkpoint(clock):
    class Deliberating(ModelCheckpoint):
        def on_train_epoch_end(self, *args):
            host_work(2000)
            super().on_train_epoch_end(*args)

    run = Fit(Model(forward=100), loader(20), Deliberating("saved"), max_epochs=4)
    assert run.codes == ["callback_heavy"]
    assert run.summary.budget_s["checkpoint"] == 0


def test_advice_does_not_propose_what_is_set(clock):
    class StillSlow(AsyncCheckpointIO):
        save_checkpoint = remove_checkpoint = staticmethod(lambda *args, **kwargs: host_work(400))

    def advice(plugin):
        saver = ModelCheckpoint("saved", every_n_train_steps=5)
        return Fit(Model(forward=100), loader(60), saver, plugins=[plugin]).finding("checkpoint_heavy").advice

    assert "AsyncCheckpointIO" in advice(SlowDisk())
    assert "AsyncCheckpointIO" not in advice(StillSlow())
