"""The monitor keeps nothing alive: no frame, no CUDA event, no patch. tests/on_off has the broad search."""

import gc
import itertools
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lightning_gpustats import watch
from lightning_gpustats._private_api import stack_copy
from lightning_gpustats._util.patch import FunctionWrapper
from tests.helpers import Fit, Model, loader, python

SAMPLED_WHILE_FREEING = """if True:
    import sys, threading, time, weakref
    from lightning_gpustats._private_api import stack_copy
    if sys.argv[1] == "audited":
        # It lets other threads run.
        sys.addaudithook(lambda event, arguments: event == "time.sleep" or time.sleep(0))
    sys.setswitchinterval(1e-5)
    class Local: pass
    def work():
        first, second = Local(), Local()
        references = weakref.ref(first), weakref.ref(second)
        time.sleep(0)
        del first
        return references[0]() is not None, references[1]
    def look(watched=threading.get_ident()):
        for _ in range(3000):
            functions.update(frame.function for frame in stack_copy.of_thread(watched))
    functions, late = set(), 0
    (thread := threading.Thread(target=look)).start()
    while thread.is_alive():
        outlived_del, reference = work()
        late += outlived_del or reference() is not None
    print(late, "work" in functions)
"""


@pytest.mark.parametrize("hooks", ["plain", "audited"])
def test_a_sampled_functions_variables_are_freed_at_del_and_on_return(hooks):
    assert python("-c", SAMPLED_WHILE_FREEING, hooks).stdout == "0 True\n"


def test_an_error_in_the_middle_of_a_copy_leaves_the_collector_as_it_was():
    before, held = (gc.isenabled(), gc.get_threshold()), ["a frame"]
    with pytest.raises(ZeroDivisionError):
        stack_copy._run_without_bytecode([lambda: 1 / 0], [held.clear])
    assert (gc.isenabled(), gc.get_threshold(), held) == (*before, [])


@pytest.mark.slow
def test_a_loop_that_is_only_ever_seen_at_its_jump_back_has_a_line():
    def spin(turns):
        for turn in turns:
            if turn:
                total = turn  # noqa: F841

    turns = [1] * 30_000_000
    thread = threading.Thread(target=spin, args=(turns,))
    thread.start()
    numbers = set()
    while thread.is_alive():
        numbers.update(
            frame.number for frame in stack_copy.of_thread(thread.ident) if frame.function == "spin"
        )
    assert numbers
    assert numbers <= set(range(spin.__code__.co_firstlineno, spin.__code__.co_firstlineno + 4))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_patches_come_off_in_any_order(order):
    class Owner:
        def method(self):
            return []

    def adding(number):
        return lambda method, owner: [*method(owner), number]

    original, left = Owner.method, [0, 1, 2]
    patches = [FunctionWrapper(Owner, "method", adding(number)) for number in left]
    for number in order:
        patches[number].remove()
        left.remove(number)
        assert Owner().method() == left
    assert Owner.method is original


def test_a_patch_that_another_library_has_wrapped_passes_calls_on_and_holds_nothing():
    class Owner:
        def method(self):
            return "the original"

    def wrapper(method, owner):
        return "ours"

    patch, reference = FunctionWrapper(Owner, "method", wrapper), weakref.ref(wrapper)
    ours = Owner.method
    Owner.method = lambda owner: f"{ours(owner)}, wrapped"
    patch.remove()
    del wrapper
    assert (Owner().method(), reference()) == ("the original, wrapped", None)


def test_two_threads_watch_at_once_and_each_counts_its_own_steps(clock):
    both_inside, first_has_left = threading.Barrier(2, timeout=60), threading.Event()

    def train(steps):
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with watch(report=False) as monitor:
            for index, batch in enumerate(monitor.batches(loader(2 * steps))):
                if index == 2:
                    both_inside.wait()
                if index == 8:
                    assert first_has_left.wait(60)
                model(batch).sum().backward()
                if index % 2:
                    optimizer.step()
        first_has_left.set()
        return monitor.summary.steps

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, [3, 10])) == [3, 10]


def test_a_finished_watch_leaves_its_logger_to_its_reference_count(clock):
    class Logger:
        def log_metrics(self, metrics, step):
            pass

    def train():
        logger = Logger()
        with watch(loggers=logger, log_every_n_steps=2) as monitor:
            assert sum(monitor.batches(range(6))) == 15
        return weakref.ref(logger)

    gc.disable()
    try:
        assert train()() is None
    finally:
        gc.enable()


@pytest.fixture
def events(gpu, monkeypatch):
    """The events that are alive. The collector is off, so garbage counts too."""
    alive, make = weakref.WeakSet(), torch.cuda.Event

    def make_and_note(**options):
        alive.add(event := make(**options))
        return event

    monkeypatch.setattr(torch.cuda, "Event", make_and_note)
    gc.disable()
    yield alive
    gc.enable()


def test_events_are_freed_as_a_run_ends(events):
    seen = []
    Fit(Model(forward=10, at={9: lambda: seen.append(len(events))}))
    with watch(device="cuda") as monitor:
        seen += [len(events) for _ in monitor.batches(loader(5))]
    assert min(seen) > 0 == len(events)


def test_after_a_cuda_error_no_event_is_freed(gpu, events):
    seen = []

    def fail():
        seen.append(len(events))
        gpu.broken = True
        raise RuntimeError("CUDA error: device-side assert triggered")

    Fit(Model(forward=10, at={9: fail}), raises=RuntimeError)
    gc.collect()
    assert len(events) == seen[0] > 0


@pytest.mark.skipif(sys.platform == "win32", reason="has no fork")
def test_a_forked_child_that_leaves_the_block_frees_no_event(events):
    with watch(device="cuda", report=False) as monitor:
        for _ in monitor.batches(range(5)):
            pass
        before = len(events)
        child = os.fork()
    if child == 0:
        del monitor
        gc.collect()
        os._exit(0 if len(events) == before > 0 else 1)
    assert os.waitpid(child, 0)[1] == 0
