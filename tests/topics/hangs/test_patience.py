"""No healthy run is aborted under the learnt limit. The watch's seconds are virtual, and its ticks ours."""

import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset

from lightning_gpustats._records import stacks
from lightning_gpustats._topics.hangs import abort, collect, grouping, signs_of_work, stillness
from lightning_gpustats._topics.hangs.standstill import Standstill
from tests.helpers import Fit, Model, loader, wait_until

TICK_S = 1.0
HOOKS = (
    *(
        "on_fit_start",
        "on_sanity_check_start",
        "on_train_start",
        "on_train_epoch_start",
        "on_train_epoch_end",
    ),
    *("on_train_batch_start", "on_train_batch_end", "on_before_optimizer_step", "on_train_end", "on_fit_end"),
    *("on_validation_start", "on_validation_epoch_end", "on_validation_end"),
)


@pytest.fixture
def watch(monkeypatch):
    """`pause(seconds)` blocks the training thread for so many of the watch's seconds."""
    state = SimpleNamespace(now=0.0, watch=None, aborted_at=[], cpu_share=0.0, cpu_s=0.0)
    tick = collect.HangWatch.tick

    def take_ticks(count):
        for _ in range(count):
            state.now += TICK_S
            state.cpu_s += TICK_S * state.cpu_share
            tick(state.watch)

    def pause(seconds):
        began = threading.Event()
        ticks = threading.Thread(target=lambda: (began.wait(), take_ticks(int(seconds / TICK_S))))
        ticks.start()
        began.set()
        ticks.join()

    for module in (collect, stillness):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: state.now))
    monkeypatch.setattr(stillness, "_LONGEST_STAKEOUT_S", 0.0)
    monkeypatch.setattr(signs_of_work, "read", lambda *_, **__: signs_of_work.UsageSoFar(state.cpu_s, {}, {}))
    monkeypatch.setattr(collect.HangWatch, "start", lambda self: setattr(state, "watch", self), raising=False)
    monkeypatch.setattr(collect.HangWatch, "tick", lambda self: None)
    monkeypatch.setattr(collect.HangWatch, "_abort", lambda self: state.aborted_at.append(state.now))
    monkeypatch.setattr(abort, "end_process", None)
    state.pause = pause
    return state


def pausing_callback(watch, pauses):
    """Each pause is a hook, the call of it from which on it pauses, and for how long."""

    def pausing(first_call, seconds):
        calls = iter(range(10**6))

        def hook(*arguments):
            if next(calls) % (first_call + 1) == first_call and next(allowed, None):
                watch.pause(seconds)

        allowed = iter([True] * 2)
        return hook

    return type("Pausing", (Callback,), {hook: pausing(*rest) for hook, *rest in pauses})()


@settings(max_examples=12)
@given(
    pauses=st.lists(
        st.tuples(st.sampled_from(HOOKS), st.sampled_from([0, 1, 2, 11]), st.sampled_from([70, 150])),
        min_size=2,
        max_size=4,
    ),
    fill_s=st.sampled_from([0, 65]),
)
def test_long_pauses_in_every_place(watch, said, pauses, fill_s):
    class Shuffled(IterableDataset):
        def __iter__(self):
            watch.pause(fill_s)
            yield from torch.ones(5, 4, 2)

    Fit(
        Model(),
        DataLoader(Shuffled(), None),
        pausing_callback(watch, pauses),
        ModelCheckpoint(),
        val=loader(1),
        monitor={"on_hang": "abort", "report": False, "stacks": False},
        max_epochs=3,
        num_sanity_val_steps=1,
        logger=False,
    )
    assert (watch.aborted_at, [line for line in said if "progress" in line]) == ([], [])


@pytest.mark.parametrize(("cpu_share", "aborted_at_s"), [(0.0, 61), (0.5, None)])
def test_a_step_that_stands_still_is_aborted_unless_it_computes(watch, said, cpu_share, aborted_at_s):
    watch.cpu_share = cpu_share
    run = Fit(Model(at={8: lambda: watch.pause(700)}), loader(10), monitor={"on_hang": "abort"})
    assert next(iter(watch.aborted_at), None) == aborted_at_s
    warning = next(line for line in said if "no progress" in line)
    assert ("10.0 min" in warning, "still computes" in warning) == (bool(cpu_share),) * 2
    assert [each.code for each in run.summary.warnings] == ["hang"]


def test_work_that_stops_is_aborted_a_minute_later(watch):
    def work_and_get_stuck():
        for watch.cpu_share, seconds in ((0.5, 300), (0.0, 200)):
            watch.pause(seconds)

    Fit(Model(at={8: work_and_get_stuck}), loader(10), monitor={"on_hang": "abort"})
    assert watch.aborted_at[0] == pytest.approx(365, abs=15)


def test_a_hook_that_never_ends_is_aborted_at_the_long_limit(watch):
    Fit(
        Model(), loader(10), pausing_callback(watch, [("on_train_end", 0, 620)]), monitor={"on_hang": "abort"}
    )
    assert watch.aborted_at[0] == 601


def read(other_ranks):
    return signs_of_work.read(threading.get_native_id(), other_ranks, with_native_threads=True)


@pytest.mark.parametrize(
    ("wakes", "is_on_network", "is_work"), [(90, True, True), (0, True, False), (90, False, False)]
)
def test_a_transfer_that_moves_is_a_sign_of_work(wakes, is_on_network, is_work):
    before, after = (signs_of_work.UsageSoFar(0.0, {}, {}, count) for count in (0, wakes))
    assert (
        signs_of_work.shows_work(before, after, 15.0, may_spin=True, is_on_network=is_on_network) == is_work
    )


@pytest.mark.parametrize(
    ("code", "is_work"),
    [("import time; time.sleep(60)", False), ("while True: pass", True)],
    ids=["asleep", "computing"],
)
def test_a_child_process_that_computes_is_a_sign_of_work(code, is_work):
    with subprocess.Popen(
        [sys.executable, "-Sc", f"print(flush=True)\n{code}"], stdout=subprocess.PIPE
    ) as child:
        try:
            child.stdout.readline()
            before = read(set())
            assert child.pid not in read({child.pid}).helpers_cpu_s
            time.sleep(0.3)

            def gained_s():
                return read(set()).helpers_cpu_s[child.pid] - before.helpers_cpu_s[child.pid]

            wait_until(lambda: (gained_s() > 0.1) == is_work)
        finally:
            child.kill()


@pytest.mark.parametrize(
    ("second", "is_hung"),
    [(("barrier", stacks.COLLECTIVE), True), (("all_reduce", stacks.COLLECTIVE), False), (("", ""), False)],
    ids=["another collective", "the same one", "the other rank is busy"],
)
def test_ranks_in_different_collectives_have_no_first_time(second, is_hung):
    ranks = {
        number: Standstill(61, 600, "warmup", activity, usual_limit_s=60, collective=name)
        for number, (name, activity) in enumerate([("all_reduce", stacks.COLLECTIVE), second])
    }
    assert grouping.is_hung(ranks, someone_moves=False, in_lockstep=True) == is_hung
