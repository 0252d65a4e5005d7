"""Time goes to its phase, a batch's size is right or not given, and the budget adds up."""

import multiprocessing
import random
import sys
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import Precision
from lightning.pytorch.profilers import PassThroughProfiler, SimpleProfiler
from torch.utils.data import DataLoader

from lightning_gpustats._core.clocks import CudaClock, HostClock
from lightning_gpustats._core.ledger import Ledger
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._core.totals import by_line
from lightning_gpustats._records import labels
from lightning_gpustats._util import host
from lightning_gpustats._util.clock import Deadline
from tests.helpers import Fit, Model, about, host_work, loader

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


@pytest.mark.skipif(sys.platform == "win32", reason="has no forkserver")
def test_cpu_time_counts_workers_that_a_fork_server_started(clock):
    def burn():
        code = "import time\nwhile time.process_time() < 0.5: pass"
        worker = multiprocessing.get_context("forkserver").Process(target=exec, args=(code, {}))
        worker.start()
        worker.join()

    try:
        run = Fit(Model(forward=2000, at={6: burn}), loader(10))
    finally:
        from multiprocessing.forkserver import _forkserver

        _forkserver._stop()
    assert run.series["host/cpu_pct"][9] / 100 * host.usable_cores() * 10 >= 0.48


def test_a_closure_under_manual_optimization(gpu):
    class WithClosure(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().step(closure=lambda: self.manual_backward(self.loss(batch)))

    measured = Fit(WithClosure(forward=30, backward=50, optimizer=10)).summary.rank_zero.phases_ms
    assert [measured[name] for name in labels.COMPUTE] == [about(30), about(50), about(10)]


def test_casting_the_batch_on_the_host_is_data_time(clock):
    class Casting(Precision):
        def convert_input(self, data):
            host_work(40)
            return data

    measured = Fit(Model(forward=10), plugins=Casting()).summary.rank_zero.phases_ms
    assert (measured["data"], measured["other"]) == (about(40), about(0))


@pytest.mark.parametrize("profiler", [SimpleProfiler, PassThroughProfiler])
@pytest.mark.parametrize("hook", ["on_train_start", "on_train_batch_start", "on_train_batch_end"])
def test_a_profiler_replaced_in_mid_run_is_followed(clock, profiler, hook):
    def replace(trainer, *_):
        if trainer.global_step in (0, 7):
            trainer.profiler = profiler()

    run = Fit(Model(forward=10), loader(20, ms=50), LambdaCallback(**{hook: replace}))
    assert run.series["time/data_ms"] == dict.fromkeys([4, 9, 14, 19], about(50))
    assert not {"start", "stop", "profile"} & vars(run.trainer.profiler).keys()


LABELS = [*labels.BUDGET, labels.RESTART, labels.BACKWARD_WAIT, labels.OWN_CALLS, "other/Timer", None]


@pytest.mark.parametrize("on_device", [False, True])
def test_the_budget_adds_up_for_any_script(clock, cuda, on_device):
    for seed in range(150):
        choose, began = random.Random(seed), clock.now()
        tape = Tape(CudaClock(torch.device("cuda")) if on_device else HostClock())
        ledger = Ledger(tape)
        tape.on_read = ledger.fold
        clock.sleep(choose.random())
        ledger.begin_loop()
        tape.start()
        for _ in range(choose.randrange(200)):
            moves = [
                (tape.enter, choose.choice(LABELS), choose.choice("abc")),
                (tape.leave, choose.choice("abc")),
                (tape.leave, choose.choice("abc")),
                (tape.end_batch, choose.choice([None, tape.steps])),
                (clock.sleep, choose.random()),
                (cuda.launch, choose.random()),
                (setattr, cuda, "capturing", choose.random() < 0.1),
                (partial(tape.bracket, "a section", opens=choose.random() < 0.5),),
                (tape.read,),
                (choose.choice([tape.skip_step, cuda.wait]),),
            ]
            move, *arguments = choose.choice(moves)
            move(*arguments)
            assert sum(ledger.seconds().values()) <= clock.now() - began + 1e-6, seed
        cuda.capturing = False
        if choose.random() < 0.5:
            cuda.wait()
        ledger.close(Deadline(0))
        budget = by_line(ledger.seconds(), labels.BUDGET)
        assert sum(budget.values()) == pytest.approx(clock.now() - began), seed
        assert min(budget.values()) >= 0, seed
