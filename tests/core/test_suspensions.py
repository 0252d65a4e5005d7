"""A job that was stopped and continued, on the real clock, in a process of its own."""

import ctypes
import os
import signal
import time

import pytest

from tests.helpers import Fit, Model, loader

PAUSE_S = 3


def suspend():
    if not os.fork():
        os.kill(os.getppid(), signal.SIGSTOP)
        time.sleep(PAUSE_S)
        os.kill(os.getppid(), signal.SIGCONT)
        os._exit(0)
    os.wait()


def hold_the_gil():
    ctypes.PyDLL(None).sleep(PAUSE_S)


def fit_that_pauses(pause, step=55):
    model = Model(forward=5, at={step: pause})
    return Fit(model, loader(60), monitor={"hang_after_s": PAUSE_S - 0.5}, strategy="ddp_fork")


@pytest.mark.slow
@pytest.mark.parametrize("step", [10, 55], ids=["before the first tick", "later"])
def test_a_suspension_is_no_stall_and_no_hang(step):
    Fit(Model(), loader(1))  # A process's first fit is still importing at the first tick.
    run = fit_that_pauses(suspend, step)
    own = run.summary.rank_zero
    assert ("stalls" in run.codes, run.summary.past_hangs, run.summary.steps) == (False, (), 60)
    assert own.suspended_s == pytest.approx(PAUSE_S, rel=0.3)
    assert own.step_max_ms < 1000 * PAUSE_S / 2
    assert "suspended for" in str(run.summary)


@pytest.mark.slow
def test_two_suspensions_in_one_phase_both_count():
    run = fit_that_pauses(lambda: (suspend(), time.sleep(0.7), suspend()))
    assert run.summary.rank_zero.suspended_s > 1.8 * PAUSE_S


@pytest.mark.slow
def test_a_suspension_before_the_loop_is_no_warm_up():
    class Suspended(Model):
        def on_fit_start(self):
            suspend()

    Fit(Model(), loader(1))
    summary = Fit(Suspended(forward=5), loader(60), strategy="ddp_fork").summary
    assert summary.rank_zero.suspended_s == pytest.approx(PAUSE_S, rel=0.3)
    assert summary.budget_s["warmup"] < PAUSE_S / 2
    assert sum(summary.budget_s.values()) == pytest.approx(summary.wall_s, abs=0.1)


@pytest.mark.slow
def test_a_call_that_holds_the_gil_is_a_stall_and_no_suspension():
    run = fit_that_pauses(hold_the_gil)
    assert ("stalls" in run.codes, run.summary.rank_zero.suspended_s) == (True, 0)
