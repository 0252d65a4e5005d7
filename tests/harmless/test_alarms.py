"""What the user's signal handler raises comes out of `fit`, wherever in our code the signal lands."""

import gc
import os
import signal
import sys
import threading
from collections import Counter
from functools import partial
from itertools import dropwhile

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader

from lightning_gpustats import GPUStatsMonitor, section, watch
from lightning_gpustats._adapters.loop import hooks
from lightning_gpustats._adapters.loop.tracker import Tracker
from lightning_gpustats._core.ledger import Ledger
from lightning_gpustats._core.tape import Tape
from lightning_gpustats._outputs import files
from lightning_gpustats._outputs.saver import Saver
from lightning_gpustats._topics.gpu.driver.poller import GpuPoller
from lightning_gpustats._topics.verdict import Judge
from tests.helpers import ROOT, Fit, Model, device_work, loader, trainer_with, wait_until

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="needs SIGALRM")
PACKAGE = str(ROOT / "lightning_gpustats") + os.sep


class WithSections(Model):
    def loss(self, batch):
        with section("host"), section("device", clock="device"):
            return super().loss(batch)


def fit_traced(on_call):
    """Calls `on_call(code)` as each function of ours begins on the training thread."""

    def trace(frame, event, argument):
        code = frame.f_code  # Python itself ignores an error in a finalizer, as it closes a generator.
        if code.co_filename.startswith(PACKAGE) and code.co_name not in ("<genexpr>", "_collect"):
            on_call(code)

    loggers = [CSVLogger("csv"), TensorBoardLogger("tb")]
    trainer = trainer_with(GPUStatsMonitor(), ModelCheckpoint("saved"), logger=loggers, log_every_n_steps=3)
    model, before = WithSections(forward=400), sys.gettrace()
    sys.settrace(trace)
    try:
        trainer.fit(model, loader(6), loader(1))
    finally:
        sys.settrace(before)


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("gpustats")]


@pytest.fixture
def alarm():
    def on_alarm(number, frame):
        raise TimeoutError("the user's")

    before = signal.signal(signal.SIGALRM, on_alarm)
    yield lambda: signal.raise_signal(signal.SIGALRM)
    signal.signal(signal.SIGALRM, before)


def assert_comes_out(alarm, code, at_call):
    calls = []

    def on_call(called):
        if called is code:
            calls.append(called)
            if len(calls) == at_call:
                alarm()

    try:
        fit_traced(on_call)
    except TimeoutError as error:
        assert str(error) == "the user's"
    else:
        assert len(calls) < at_call, f"swallowed in {code}"  # A few functions run only in a first fit.


@pytest.mark.slow
def test_an_alarm_in_any_file_of_ours(gpu, alarm):
    calls = []
    fit_traced(calls.append)
    names = [code.co_name for code in calls]
    start, end = names.index("begin_loop"), names.index("teardown")
    last_in_file = {code.co_filename: n for n, code in enumerate(calls[:end]) if n >= start}
    assert len(last_in_file) > 15
    for n in last_in_file.values():
        assert_comes_out(alarm, calls[n], sum(code is calls[n] for code in calls[: n + 1]))
        wait_until(lambda: not our_threads())


@pytest.mark.parametrize("function", [GpuPoller.wait, Ledger.close, Judge.__call__, Saver.finish])
def test_an_alarm_while_the_run_ends_leaves_no_thread_and_a_final_report(gpu, alarm, capsys, function):
    state = []

    def on_call(code):
        if code.co_name == "teardown":
            state.append("ending")
        elif code is function.__code__ and state == ["ending"]:
            state.append("rung")
            alarm()

    with pytest.raises(TimeoutError, match="the user's"):
        fit_traced(on_call)
    wait_until(lambda: not our_threads())
    assert files.read("csv").status in ("finished", "failed")
    assert capsys.readouterr().out.count("gpustats.json") == 1


@pytest.mark.parametrize("name", ["gpustats-poller", "gpustats-file", "gpustats-ticks"])
def test_an_alarm_while_a_thread_starts_leaves_none(gpu, alarm, monkeypatch, name):
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda new: start(new) or (new.name == name and alarm()))
    with pytest.raises(TimeoutError, match="the user's"):
        trainer_with(GPUStatsMonitor()).fit(Model(), loader())
    wait_until(lambda: not our_threads())


class Ringing:
    def __call__(self, number, frame):
        raise TimeoutError("the user's")


def ring_once(*arguments):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    raise TimeoutError("the user's")


def ring_with_text(text, number, frame):
    raise TimeoutError(text)


@pytest.mark.parametrize("handler", [Ringing(), ring_once, partial(ring_with_text, "the user's")], ids=type)
def test_any_kind_of_handler_is_told_from_an_error_of_ours(gpu, alarm, handler):
    signal.signal(signal.SIGALRM, handler)
    assert_comes_out(alarm, Tape.end_batch.__code__, 3)


@pytest.mark.contained_error
def test_a_logger_that_holds_its_callers_frame_is_no_signal_handler(clock, said):
    class Picky(CSVLogger):
        def log_metrics(self, metrics, step=None):
            self.check(metrics, sys._getframe())
            super().log_metrics(metrics, step)

        def check(self, metrics, caller):
            if any("/" in key for key in metrics):
                raise ValueError("no slashes in keys")

    run = Fit(logger=Picky("logs"))
    assert (run.summary.status, list(run.series["loss"])) == ("finished", [4, 9, 14, 19])
    assert sum("ValueError at" in line for line in said) == 1


@pytest.mark.slow
@pytest.mark.parametrize("front_end", ["trainer", "watch"])
def test_a_handler_may_read_the_summary_wherever_it_lands(gpu, front_end):
    """A tracer stands in for it, at an early and a later call of each function of ours."""
    options = {"log_every_n_steps": 2}
    monitor = GPUStatsMonitor(**options) if front_end == "trainer" else watch(device="cuda", **options)
    calls, summaries = Counter(), []

    def trace(frame, event, argument):
        if frame.f_code.co_filename.startswith(PACKAGE):
            calls[frame.f_code] += 1
            if calls[frame.f_code] in (1, 7):
                summaries.append(monitor.summary)

    data, before = loader(8, num_workers=1), sys.gettrace()
    optimizer = Model().configure_optimizers()
    sys.settrace(trace)
    try:
        if front_end == "trainer":
            trainer_with(monitor).fit(WithSections(forward=400), data)
        else:
            with monitor:
                for _ in monitor.batches(data):
                    device_work(400)
                    optimizer.step()
                    gpu.wait()
    finally:
        sys.settrace(before)
    assert None not in dropwhile(lambda summary: summary is None, summaries)
    assert (monitor.summary.steps, monitor.summary.rank_zero.step_ms) == (8, pytest.approx(400))


@pytest.mark.parametrize("function", [hooks.install, Tracker.finish, GpuPoller.stop, Judge.__call__])
def test_ctrl_c_as_a_watch_starts_or_ends_leaves_nothing_behind(gpu, function):
    before = DataLoader.__iter__, torch.nn.Module.train, gc.callbacks.copy(), sys.gettrace()
    is_armed = [function is hooks.install]

    def trace(frame, event, argument):
        if frame.f_code is function.__code__ and is_armed[0]:
            raise KeyboardInterrupt  # This also ends the tracing.

    sys.settrace(trace)
    try:
        with pytest.raises(KeyboardInterrupt), watch() as monitor:
            list(monitor.batches(range(5)))
            is_armed[0] = True
    finally:
        sys.settrace(before[-1])
    wait_until(lambda: not our_threads())
    assert (DataLoader.__iter__, torch.nn.Module.train, gc.callbacks, sys.gettrace()) == before
