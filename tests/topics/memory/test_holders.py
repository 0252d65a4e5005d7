"""The holder of growing memory is named wherever Python keeps it, and none is guessed."""

import functools
import itertools
import sys
import types
import weakref
from collections import deque

import pytest
import torch

from lightning_gpustats import watch
from lightning_gpustats._topics.memory import heap
from tests.helpers import Fit, Model, host_work, loader
from tests.topics.memory.keeping import MIB, Keeping, block

HISTORY = []


@pytest.fixture(autouse=True)
def empty_history():
    yield
    HISTORY.clear()


def loop(after_step=lambda loss: None, batches=None):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch() as monitor:
        for _ in itertools.islice(monitor.batches(loader(70) if batches is None else batches), 70):
            host_work(10)
            loss = model(torch.ones(2)).sum()
            loss.backward()
            optimizer.step()
            after_step(loss)
    return monitor.summary


def growth(summary):
    (finding,) = [finding for finding in summary.findings if finding.code == "memory_growth"]
    return finding


def test_a_local_whose_items_hold_a_graph(clock):
    def epoch():
        history = []
        weight = torch.ones(1, requires_grad=True)
        vars(epoch)  # Unlike a bare vars(), this hands out no locals.
        return loop(lambda loss: history.append({"smooth": (weight * block(6)).mean()}))

    finding = growth(epoch())
    assert "history (a local of epoch() in test_holders.py)" in finding.evidence
    assert "has grown to 70 dicts, which still hold their graph" in finding.evidence
    assert finding.advice.startswith("Put .item() or .detach() values in history.")


def test_a_global_of_views_that_keep_their_whole_tensors(clock):
    finding = growth(loop(lambda loss: HISTORY.append(block(6)[:2])))
    assert (
        "The list HISTORY (a global of test_holders.py) has grown to 70 tensors, with no graph"
        in finding.evidence
    )
    assert finding.advice.startswith("Call .clone() on what goes into HISTORY")


def test_the_count_is_the_latest_though_the_last_items_are_light(clock):
    finding = growth(loop(lambda loss: HISTORY.append(block(6) if len(HISTORY) < 66 else torch.ones(1))))
    assert "has grown to 70 tensors" in finding.evidence


def test_a_closure(clock):
    def make_recorder():
        seen = {}
        return lambda loss: seen.setdefault(len(seen), block(6).numpy())

    evidence = growth(loop(make_recorder())).evidence
    assert "The dict seen (in the closure of" in evidence
    assert "70 arrays" in evidence


def test_the_cache_of_itertools_cycle(clock):
    finding = growth(loop(batches=itertools.cycle(block(6) for _ in range(1000))))
    assert "The itertools.cycle in the variable batches" in finding.evidence
    assert "yield from loader" in finding.advice


def test_a_functions_cache(clock):
    @functools.cache
    def decode(index):
        return block(6)

    finding = growth(loop(lambda loss: decode(decode.cache_info().currsize)))
    assert "The cache of the function decode" in finding.evidence
    assert "maxsize" in finding.advice


@pytest.mark.slow
def test_a_tensor_that_is_joined_again_and_again(clock):
    def join(model):
        # Not from malloc, where it could fit into what earlier tests have reserved and freed.
        longer = block(model.joined.nbytes // MIB + 6)
        model.joined = torch.cat([model.joined, block(6)], out=longer)

    model = Keeping(join)
    model.joined = torch.ones(0)
    assert "module.joined keeps growing" in Fit(model, loader(60)).finding("memory_growth").evidence


def test_a_hook_that_is_registered_in_every_step(clock):
    def register(model):
        target = block(6)
        model.layer.register_forward_hook(lambda *_: target is None or None)

    finding = Fit(Keeping(register), loader(60)).finding("memory_growth")
    assert "module.layer._forward_hooks" in finding.evidence
    assert ".remove()" in finding.advice


@pytest.mark.slow
def test_a_librarys_own_registry(clock, monkeypatch):
    library = types.ModuleType("plotting")
    library.__file__ = "/somewhere/site-packages/plotting.py"
    source = "class Figure: pass\nclass Registry: open = {}\n"
    exec(source, vars(library))
    monkeypatch.setitem(sys.modules, "plotting", library)
    del library

    def plot(loss):
        figure = sys.modules["plotting"].Figure()
        figure.canvas = block(8)
        sys.modules["plotting"].Registry.open[id(figure)] = figure

    finding = growth(loop(plot))
    assert "Registry.open (in plotting) has grown to" in finding.evidence
    assert "Figure objects" in finding.evidence


@pytest.mark.slow
def test_with_no_holder_none_is_suggested(clock, leak):
    losses = []
    finding = growth(loop(lambda loss: (leak(6), losses.append(loss.item()))))
    assert "No Python object was seen to grow with it" in finding.evidence
    assert ".item()" not in finding.advice


def test_a_run_whose_memory_does_not_climb_is_never_searched(clock, monkeypatch):
    monkeypatch.setattr(heap, "Walk", None)
    kept = []
    run = Fit(Model(forward=100, at={20: lambda: kept.append(block(300))}), loader(60))
    assert (run.codes, run.summary.not_measured) == ([], ("GPU readings (training on the CPU)",))


def test_a_bounded_deque_gets_no_warning_at_any_moment(clock):
    def keep(model):
        model.recent.append(block(6))
        if model.global_step % 10 == 9:
            codes.extend(finding.code for finding in model.trainer.callbacks[0].summary.findings)

    codes = []
    model = Keeping(keep)
    model.recent = deque(maxlen=70)
    assert (Fit(model, loader(80)).codes, codes) == ([], [])


def test_the_search_runs_none_of_the_users_code_and_keeps_nothing_alive(clock):
    class Trapped(list):
        def __getattribute__(self, name):
            raise AssertionError(name)

        __len__ = __iter__ = __eq__ = __hash__ = __reversed__ = __sizeof__ = __getattribute__

    class Spying(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError(args)

    def with_locals():
        handed_out = locals()
        later = loop(keep)
        return handed_out, later

    kept = Trapped()
    outlived = []

    def keep(loss):
        list.append(kept, (Trapped([1]), block(6).as_subclass(Spying)))

    def step_with_a_temporary():
        model = torch.nn.Linear(2, 1)
        with watch() as monitor:
            for _ in monitor.batches(range(40)):
                temporary = torch.ones(1)
                reference = weakref.ref(temporary)
                HISTORY.append(block(6))
                with monitor.phase("validation"):
                    model(torch.ones(2))
                del temporary
                outlived.append(reference() is not None)

    handed_out, summary = with_locals()
    assert ("later" not in handed_out, "keep" in handed_out) == (True, True)
    assert "kept" in growth(summary).evidence
    step_with_a_temporary()
    assert not any(outlived)
