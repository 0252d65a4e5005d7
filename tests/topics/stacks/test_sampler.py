"""The sampler's own thread on the real clock, and its bookkeeping."""

import contextlib
import ctypes
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_gpustats._core.sampling import bursts
from lightning_gpustats._core.sampling.line_times import LineTimes, Spot
from lightning_gpustats._core.sampling.long_calls import MOST_RIVALS, LongCalls, Look
from lightning_gpustats._records.labels import PHASES
from lightning_gpustats._topics import phrases
from lightning_gpustats._topics.stacks.lines import LineCollector
from lightning_gpustats._util import frames
from tests import helpers
from tests.helpers import Fit, Model, Rows, host_work, loader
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


@pytest.mark.slow
def test_a_python_line_of_2_ms_is_not_lost_behind_the_torch_calls_after_it():
    data = ShortPythonLine(600, 0)
    data.slow_s = data.all_s = 0.0
    interval, state = sys.getswitchinterval(), random.getstate()
    finding = Fit(Model(), DataLoader(data, 4), log_every_n_steps=50).finding("input_bound")
    place = assert_names(finding.where, ShortPythonLine, "slow")
    true_share = data.slow_s / data.all_s
    # A look that waits for a core can meet a later call. That one must then say "or just before".
    assert true_share / 2 < place.share < true_share + 0.15
    if sys.platform == "linux":
        or_just_before = sum(each.share for each in finding.where[1:] if each.is_approximate)
        assert place.share + or_just_before > true_share - 0.15
    assert (finding.phase, place.function, place.rank, place.workers) == ("data", "__getitem__", 0, 0)
    assert (sys.getswitchinterval(), random.getstate()) == (interval, state)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells that a look has waited for the GIL")
@pytest.mark.parametrize("is_torchs", [True, False])
def test_a_call_is_not_firmly_blamed_for_the_brief_python_before_it(is_torchs):
    class Brief(Rows):
        def __getitem__(self, row):
            began = time.perf_counter()
            while time.perf_counter() - began < 0.00008: pass  # noqa: E701  # fmt: skip  # slow
            return torch.ones(2) if is_torchs else os.stat(".") and sample  # innocent

    sample = torch.ones(2)
    finding = Fit(Model(), DataLoader(Brief(20_000, 0), 200), log_every_n_steps=50).finding("input_bound")
    (innocent,) = (place for place in finding.where if place.line == line_of(Brief, "innocent"))
    assert innocent.is_approximate


@pytest.mark.slow
def test_a_long_call_of_torch_is_blamed_firmly():
    matrix = torch.rand(400, 400)

    class Multiplying(Rows):
        def __getitem__(self, row):
            return torch.mm(matrix, matrix)[0, :2]  # slow

    finding = Fit(Model(), DataLoader(Multiplying(800, 0), 8), log_every_n_steps=50).finding("input_bound")
    assert not assert_names(finding.where, Multiplying, "slow").is_approximate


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
    assert_names(finding.where, load, "holding")
    assert set(intervals[-10:]) == {sys.getswitchinterval()}


@contextlib.contextmanager
def threads_that_wake(count):
    def poll():
        while not is_done.wait(0.005):
            pass

    is_done = threading.Event()
    with ThreadPoolExecutor(count + 1) as pool:
        for _ in range(count):
            pool.submit(poll)
        try:
            yield
        finally:
            is_done.set()


@pytest.mark.parametrize(
    ("rivals", "trusted"),
    [(0, [True, True, True]), (2, [False, False, True]), (MOST_RIVALS + 1, [False, False, False])],
)
def test_a_late_look_needs_confirming_where_other_threads_woke(rivals, trusted):
    is_done = threading.Event()
    parked = threading.Thread(target=is_done.wait, daemon=True)
    parked.start()
    time.sleep(0.05)
    calls = LongCalls(threading.get_ident())
    stack = [frames.Frame("data.py", 7, "load", "data")]
    answers = []
    with threads_that_wake(rivals):
        for at in range(3):
            calls.note_prompt()
            time.sleep(0.1)
            look = calls.note_late(Look(at, stack), time.monotonic() - 0.1, may_have_lost_the_gil=False)
            answers.append(not look.may_have_missed)
    is_done.set()
    assert answers == trusted


def test_a_thread_that_has_ended_meanwhile_was_a_rival():
    timer = threading.Timer(0.05, int)
    timer.start()
    calls = LongCalls(threading.get_ident())
    timer.join()
    assert calls.note_late(Look(0, []), time.monotonic(), may_have_lost_the_gil=False).may_have_missed


def test_the_first_of_our_threads_to_wake_late_looks_for_the_others():
    sampler = bursts.Bursts(threading.get_ident(), None, None, None)
    assert sampler.look_if_first(time.monotonic() + 60) is None
    due_at = time.monotonic() - 1
    first = sampler.look_if_first(due_at)
    assert sampler.look_if_first(due_at) is None
    assert sampler._look_at(due_at, has_long_calls=False) is first


@pytest.mark.slow
def test_rare_stalls_that_hold_the_gil_are_not_blamed_on_the_next_line():
    hold = ctypes.PyDLL(None).usleep

    def load(batch):
        if batch % 40 == 39:
            hold(600_000)  # holding
        time.sleep(0.002)

    run = Fit(Model(forward=10), loader(250, load), **AS_USERS_RUN)
    assert_names(run.finding("stalls").where, load, "holding")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_an_operator_that_holds_the_gil_is_not_firmly_blamed_on_the_next_call(workers):
    class Searching(Rows):
        def __getitem__(self, row):
            is_bad = -1 in self.bad_rows  # searching
            return torch.full((2,), float(is_bad))

    data = Searching(80, 0)
    data.bad_rows = list(range(3_000_000))
    first = Fit(Model(), DataLoader(data, num_workers=workers)).finding("input_bound").where[0]
    assert first.line == line_of(Searching, "searching") or "or just before" in phrases.place(first)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_line_that_gives_the_gil_up_is_named_firmly(workers):
    class Reading(Rows):
        def __getitem__(self, row):
            time.sleep(0.03)  # reading
            return torch.zeros(2)

    first = Fit(Model(), DataLoader(Reading(80, 0), num_workers=workers)).finding("input_bound").where[0]
    assert first.line == line_of(Reading, "reading")
    assert "or just before" not in phrases.place(first)


@pytest.mark.slow
def test_among_many_threads_the_line_after_a_long_call_is_not_blamed_for_it():
    hold = ctypes.PyDLL(None).usleep

    def convert():
        return torch.ones(64, 64) @ torch.ones(64, 64)

    def load(batch):
        hold(70_000)
        convert()

    with threads_that_wake(24):
        where = Fit(Model(), loader(70, load), **AS_USERS_RUN).finding("input_bound").where
    assert sum(place.share for place in where if place.function == "convert") < 0.2


def test_a_program_that_saves_and_restores_the_switch_interval_gets_its_own_back():
    usual_s = sys.getswitchinterval()
    with bursts._short_interval:
        saved_s = sys.getswitchinterval()
        sys.setswitchinterval(0.125)
    with bursts._short_interval:
        pass
    assert sys.getswitchinterval() == pytest.approx(0.125)
    sys.setswitchinterval(saved_s)
    bursts.put_interval_back()
    assert saved_s < usual_s == sys.getswitchinterval()


def test_a_frame_that_stands_at_no_line_gets_the_one_before():
    frame = sys._getframe()
    assert frames.line_before(frame.f_code, frame.f_lasti) == frame.f_lineno


class Launching(Model):
    def loss(self, batch):
        host_work(30)  # on the host
        return super().loss(batch)


def test_without_stacks_nothing_is_sampled_and_loaders_are_left_alone():
    seen, iterate = set(), DataLoader.__iter__

    def look():
        seen.update((DataLoader.__iter__, sys.getswitchinterval(), *(t.name for t in threading.enumerate())))

    run = Fit(Model(at=dict.fromkeys(range(60), look)), DataLoader(Images(60, 8)), monitor={"stacks": False})
    assert (run.summary.rank_zero.hotspots, run.summary.rank_zero.loaders) == ((), ())
    assert {each for each in seen if not isinstance(each, str)} == {iterate, sys.getswitchinterval()}
    assert "gpustats-stacks" not in seen


@pytest.mark.slow
def test_a_tracer_is_no_obstacle():
    def trace(frame, event, argument):
        return trace if frame.f_code.co_filename == __file__ else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        summary = Fit(Launching(), loader(55)).summary
    finally:
        sys.settrace(before)
    seen = {spot.line for spot in summary.rank_zero.hotspots if spot.file.endswith("helpers.py")}
    assert line_of(host_work, "asleep") in seen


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


@pytest.mark.parametrize(("busy_pct", "period_s"), [(90, 0.2), (100, 0.6)])
def test_a_calm_run_is_sampled_less_once_its_gpu_has_no_time_to_spare(
    gpu, driver, monkeypatch, busy_pct, period_s
):
    driver.set_card(0, busy_util=busy_pct)
    periods_s = []
    samplers = []
    monkeypatch.setattr(LineCollector, "start", lambda collector: samplers.append(collector._sampler))
    monkeypatch.setattr(bursts.Bursts, "take_one", lambda _, seconds, **options: periods_s.append(seconds))

    def take_a_burst():
        samplers[0]._samples.update(dict.fromkeys(PHASES, 1000))
        samplers[0]._take_burst()

    Fit(Model(forward=100, at={100: take_a_burst}), loader(110))
    assert periods_s == [pytest.approx(period_s, rel=0.1)]


def test_the_end_of_a_probe_leaves_a_trial_its_switch_interval():
    sampler = bursts.Bursts(threading.get_ident(), None, None, None)
    sampler.keep_interval("trial", 60)
    sampler.keep_interval("probe", 0)
    assert sampler.keeps_interval
    sampler.keep_interval("trial", 0)
    assert not sampler.keeps_interval
