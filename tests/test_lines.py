"""Findings name the line. Stacks are sampled in real time, so these tests run on the real clock."""

import ctypes
import gc
import multiprocessing
import random
import sys
import threading
import time

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._core.sampling.line_times import LineTimes, Spot
from lightning_gpustats._topics.stacks.long_calls import LongCalls
from lightning_gpustats._topics.steps import rules
from lightning_gpustats._util import frames
from tests import helpers
from tests.helpers import Fit, Model, Rows, loader, trainer_with, wait_for_device
from tests.planted import Images, assert_names, line_of

AS_USERS_RUN = {"enable_progress_bar": True, "enable_checkpointing": True, "log_every_n_steps": 50}


class ShortPythonLine(Rows):
    def __getitem__(self, row):
        began = time.perf_counter()
        while time.perf_counter() - began < 0.002: pass  # noqa: E701  # fmt: skip  # slow
        middle, sample = time.perf_counter(), torch.ones(2, 2)
        for _ in range(60):
            sample = sample @ sample / 2
        self.slow_s, self.all_s = self.slow_s + middle - began, self.all_s + time.perf_counter() - began
        return sample[0]


def test_a_python_line_of_2_ms_is_not_lost_behind_the_torch_calls_after_it():
    data = ShortPythonLine(200, 0)
    data.slow_s = data.all_s = 0.0
    interval, state = sys.getswitchinterval(), random.getstate()
    finding = Fit(Model(), DataLoader(data, 4), log_every_n_steps=50).finding("input_bound")
    place = assert_names(finding.where, ShortPythonLine, "slow")
    assert place.share == pytest.approx(data.slow_s / data.all_s, abs=0.15)
    assert (finding.phase, place.function, place.rank, place.workers) == ("data", "__getitem__", 0, 0)
    assert (sys.getswitchinterval(), random.getstate()) == (interval, state)


@pytest.mark.slow
def test_a_long_call_that_holds_the_gil_is_not_lost_to_the_line_after_it():
    hold, intervals = ctypes.PyDLL(None).usleep, []

    def load(batch):
        if batch % 3 == 0:
            hold(90_000)  # holding
            intervals.append(sys.getswitchinterval())
            began = time.perf_counter()
            while time.perf_counter() - began < 0.02: pass  # noqa: E701  # fmt: skip

    finding = Fit(Model(), loader(120, load), **AS_USERS_RUN).finding("input_bound")
    assert assert_names(finding.where, load, "holding").share == pytest.approx(90 / 110, abs=0.15)
    assert set(intervals[-10:]) == {sys.getswitchinterval()}


def test_a_late_look_at_a_line_that_gives_up_the_gil_goes_to_the_one_that_holds_it():
    holders = LongCalls()
    parsing, sorting, looping = (("", ("data.py", number, "load")) for number in range(3))
    for _ in range(10):
        assert holders.credit(looping, 1) == looping
    assert holders.credit(looping, 12) == looping  # No line is known to hold it yet.
    assert [holders.credit(parsing, 12) for _ in range(3)] == [parsing] * 3
    assert [holders.credit(spot, 12) for spot in (looping, sorting)] == [parsing, sorting]


def test_a_frame_that_stands_at_no_line_gets_the_one_before():
    frame = sys._getframe()
    assert frames.line_before(frame.f_code, frame.f_lasti) == frame.f_lineno


@pytest.mark.parametrize(
    ("start", "persistent", "epochs"),
    [("fork", False, 2), ("fork", True, 2), ("spawn", True, 1), ("forkserver", False, 1)],
)
def test_lines_and_sections_inside_workers(capsys, start, persistent, epochs):
    options = {
        "num_workers": 1 + (start == "fork"),
        "multiprocessing_context": start,
        "persistent_workers": persistent,
    }
    data = DataLoader(Images(90 // epochs, 25 * options["num_workers"]), **options)
    run = Fit(Model(), data, max_epochs=epochs, **AS_USERS_RUN)
    finding = run.finding("input_bound")
    place = assert_names(finding.where, Images, "decode")
    assert (place.workers, finding.where[1].line) == (options["num_workers"], line_of(Images, "read"))
    assert place.share / (place.share + finding.where[1].share) == pytest.approx(0.8, abs=0.15)
    assert "raise num_workers" in finding.advice  # They sleep, so more of them than cores would help.
    assert f"planted.py:{place.line} in __getitem__ (in " in capsys.readouterr().out
    planted_ms = 20 * options["num_workers"]
    assert planted_ms <= run.series["section/decode_ms"][49] < 2 * planted_ms
    assert planted_ms <= run.summary.ranks[0].sections_ms["decode"] < 2 * planted_ms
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


def test_the_slow_one_of_several_loaders_is_named_with_its_own_settings():
    class OfTwo(Model):
        def loss(self, batch):
            return super().loss(batch["fast"])

    loaders = {"fast": loader(56, num_workers=2), "slow": DataLoader(Images(56, 60))}
    finding = Fit(OfTwo(), CombinedLoader(loaders)).finding("input_bound")
    assert finding.advice.startswith("The training loader (Images, 2 of 2) has num_workers=0")
    assert_names(finding.where, Images, "decode")


def slow_to_start(worker):
    time.sleep(0.3)  # starting


@pytest.mark.parametrize("persistent", [False, True])
def test_a_validation_that_restarts_its_workers(persistent):
    val = loader(2, num_workers=1, worker_init_fn=slow_to_start, persistent_workers=persistent)
    run = Fit(Model(forward=20), loader(20), val=val, max_epochs=5, num_sanity_val_steps=1)
    assert ("validation_heavy" in run.codes) != persistent
    if not persistent:
        finding = run.finding("validation_heavy")
        assert "validation loader (Rows) has num_workers=1, persistent_workers=False: set" in finding.advice
        assert_names(finding.where, slow_to_start, "starting")


class Threaded(Images):
    def __getitem__(self, index):
        torch.ones(400, 400).add_(1)
        return super().__getitem__(index)


@pytest.mark.parametrize("threads", [64, 1])
def test_workers_that_each_run_a_pool_of_threads(threads, monkeypatch):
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


class Reporter(Callback):
    def on_train_batch_end(self, *args):
        time.sleep(max(0.0, helpers.Rig.gpu.busy_until - time.perf_counter()))  # waits
        time.sleep(0.04)  # works


def test_on_a_gpu_the_line_that_only_waits_for_it_is_not_blamed_but_is_mentioned(live_gpu):
    finding = Fit(Model(forward=30, pinned=True), loader(60), Reporter()).finding("callback_heavy")
    assert assert_names(finding.where, Reporter, "works").share > 0.8
    assert (
        f"test_lines.py:{line_of(Reporter, 'waits')}, so this cannot hide behind compute" in finding.evidence
    )


@pytest.mark.parametrize("waits", [True, False])
def test_a_wait_for_the_gpu_that_exposes_the_loader(live_gpu, waits):
    class Logging(Model):
        def on_train_batch_end(self, *args):
            waits and wait_for_device()

    run = Fit(Logging(forward=25, pinned=not waits), DataLoader(Images(60, 15)))
    assert run.codes == ["input_bound"] * waits
    if waits:
        assert "cannot hide behind compute" in run.finding("input_bound").evidence
        assert_names(run.finding("input_bound").where, Images, "decode")


class Launching(Model):
    def loss(self, batch):
        time.sleep(0.03)  # on the host
        return super().loss(batch)


def test_an_idle_gpu_has_its_line(live_gpu, driver):
    driver.set_card(0, util=5)
    assert_names(Fit(Launching(), loader(75)).finding("gpu_underused").where, Launching, "on the host")


def test_a_healthy_run_on_the_cpu_says_which_lines_took_most(capsys):
    summary = Fit(Launching(), loader(60), **AS_USERS_RUN).summary
    assert (summary.verdict, summary.findings) == ("no bottleneck found", ())
    assert_names(summary.seen_where, Launching, "on the host")
    assert "no bottleneck found. Forward, backward and the optimizer fill" in capsys.readouterr().out


def test_a_healthy_run_on_a_gpu_says_that_it_was_the_limit(gpu):
    summary = Fit(Model(forward=100), loader(60)).summary
    assert summary.seen.startswith("The GPU was the limit: it was busy 80%")
    assert summary.seen_where == ()


def test_a_slow_checkpoint_has_its_line():
    class FarDisk(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            time.sleep(0.15)  # far
            super().save_checkpoint(*args, **kwargs)

    run = Fit(
        Model(forward=5), loader(60), ModelCheckpoint("saved", every_n_train_steps=10), plugins=[FarDisk()]
    )
    assert_names(run.finding("checkpoint_heavy").where, FarDisk, "far")


def test_a_slow_start_names_the_line_and_what_it_was_for(monkeypatch):
    class Verbose(CSVLogger):
        def log_hyperparams(self, params):
            time.sleep(2)  # writing

    monkeypatch.setattr(rules, "SLOW_START_S", 1.0)
    model = Model()
    model._log_hyperparams = True
    model.hparams["vocabulary"] = ["a"]
    model._hparams_initial = model.hparams
    finding = Fit(model, loader(60), logger=Verbose("logs")).finding("slow_start")
    assert_names(finding.where, Verbose, "writing")
    assert "save_hyperparameters(ignore=" in finding.advice


def test_without_stacks_nothing_is_sampled_and_loaders_are_left_alone():
    seen, iterate = set(), DataLoader.__iter__

    def look():
        seen.update((DataLoader.__iter__, sys.getswitchinterval(), *(t.name for t in threading.enumerate())))

    run = Fit(Model(at=dict.fromkeys(range(60), look)), DataLoader(Images(60, 8)), monitor={"stacks": False})
    assert run.finding("input_bound").where == ()
    assert {each for each in seen if not isinstance(each, str)} == {iterate, sys.getswitchinterval()}
    assert "gpustats-stacks" not in seen


def test_a_tracer_is_no_obstacle():
    def trace(frame, event, argument):
        return trace if frame.f_code.co_filename == __file__ else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        summary = Fit(Launching(), loader(55)).summary
    finally:
        sys.settrace(before)
    assert_names(summary.seen_where, Launching, "on the host")


def test_memory_is_bounded_however_many_lines_there_are():
    table = LineTimes()
    for number in range(5000):
        table.add(Spot("data", "", ("many.py", number, "f")), 0.01, 1)
    for _ in range(50):
        table.add(Spot("data", "", ("late.py", 1, "f")), 0.01, 1)
    assert len(table.amounts) <= 1000
    records = table.records(5)
    assert (records[0].file, records[1].file) == ("", "late.py")
    assert sum(spot.seconds for spot in records) == pytest.approx(50.5, abs=0.1)


def test_reading_another_threads_stack_is_safe_while_the_collector_lets_it_run():
    """Python 3.11 frees the frame that is being read. That may crash, so this has a process of its own."""
    script = """if True:
        import gc, sys, threading, time
        from lightning_gpustats._private_api import stack_copy
        gc.callbacks.append(lambda phase, info: time.sleep(0))
        gc.set_threshold(5)
        sys.setswitchinterval(5e-5)
        def look(watched=threading.get_ident()):
            for _ in range(300):
                assert stack_copy.of_thread(watched)
            print("done")
        def narrow(depth):
            return wide(depth - 1) if depth else 0.5
        def wide(depth, a=1.5, b=2.5, c=3.5):
            d = e = f = g = h = i = j = a
            return narrow(depth) + d
        def other(depth, a=1.5):
            b = c = d = e = f = g = h = i = j = k = m = n = a
            return other(depth - 1) + b if depth else 0.5
        (thread := threading.Thread(target=look)).start()
        while thread.is_alive():
            assert narrow(15) and other(20) and gc.isenabled()
    """
    assert helpers.python("-c", script).stdout == "done\n"


def test_work_in_the_training_process_is_not_cured_by_workers():
    class Augmenting(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            time.sleep(0.015)  # augmenting
            return batch

    finding = Fit(Augmenting(), loader(60)).finding("input_bound")
    assert_names(finding.where, Augmenting, "augmenting")
    assert "raise num_workers" not in finding.advice
