"""The budget adds up, and the pool of events stays bounded and out of CUDA's way."""

import random
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import (
    Callback,
    LambdaCallback,
)

from lightning_gpustats._core.clocks import CudaClock, HostClock
from lightning_gpustats._core.events import MAX_EVENTS
from lightning_gpustats._core.ledger import Ledger
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._core.totals import by_line
from lightning_gpustats._records import labels
from lightning_gpustats._util.clock import Deadline
from tests.helpers import Fit, Model, loader
from tests.topics.steps.expected import COMPUTE, assert_phases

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


def test_nothing_is_recorded_or_queried_during_graph_capture(gpu, said):
    capture = LambdaCallback(
        on_train_batch_start=lambda trainer, *_: setattr(gpu, "capturing", trainer.global_step in (9, 10))
    )
    run = Fit(Model(**COMPUTE), loader(30), capture)
    assert_phases(run, **COMPUTE)
    assert run.summary.steps == 30
    assert len([line for line in said if "graph capture" in line]) == 1


@pytest.mark.slow
def test_the_pool_of_events_is_bounded_and_reused(gpu):
    gpu.queue_slots = 10_000  # Or the full queue would hold the host back before the pool runs out.
    Fit(Model(**COMPUTE), loader(300), monitor={"modules": False})
    assert gpu.events_made < 100
    gpu.events_made = 0
    far_ahead = Fit(Model(**COMPUTE, pinned=True), loader(600), monitor={"modules": False})
    assert gpu.events_made == MAX_EVENTS
    assert_phases(far_ahead, **COMPUTE)


def test_many_callbacks_in_short_steps_do_not_drain_the_pool(gpu, said):
    hooks = ("on_train_batch_start", "on_before_backward", "on_after_backward", "on_train_batch_end")
    callbacks = [type(f"C{n}", (Callback,), dict.fromkeys(hooks, lambda *_: None))() for n in range(11)]
    run = Fit(Model(forward=3), loader(150), *callbacks, log_every_n_steps=100)
    assert (gpu.events_made < MAX_EVENTS / 2, said) == (True, [])
    assert_phases(run, forward=3)


def test_after_a_cuda_error_the_users_exception_comes_out(gpu):
    def device_side_assert():
        gpu.broken = True
        raise RuntimeError("the user's")

    run = Fit(Model(**COMPUTE, at={9: device_side_assert}), raises=RuntimeError)
    assert str(run.error) == "the user's"
    assert run.saved["status"] == "failed"
