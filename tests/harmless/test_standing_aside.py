"""Timing modules and searching for memory leave the user's program as it is. tests/on_off has more kinds."""

import inspect
import itertools
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

from lightning_gpustats import watch
from lightning_gpustats._private_api import access
from lightning_gpustats._util.frame_locals import variables_of
from lightning_gpustats._util.patch import Patch
from tests.helpers import Fit, Model, loader


class WithPart(Model):
    def __init__(self, part):
        super().__init__()
        self.part = part

    def loss(self, batch):
        return super().loss(batch) + self.part(torch.ones(1, 4)).sum()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert",
    [lambda part: torch.jit.script(part), lambda part: torch.jit.trace(part, torch.ones(1, 4))],
    ids=["script", "trace"],
)
def test_a_torchscript_part_is_one_row(clock, convert):
    summary = Fit(WithPart(convert(nn.Sequential(nn.Linear(4, 4)))), loader(6)).summary
    assert [row.name for row in summary.modules if row.name.startswith("part")] == ["part"]
    assert summary.settings["parameters"] == Fit(Model(), loader(6)).summary.settings["parameters"] + 20


@pytest.mark.contained_error
def test_a_gap_of_one_run_is_not_one_of_the_next():
    access.lost["the model's parts"] = time.monotonic()
    assert "the model's parts" in Fit(Model(), loader(2)).summary.not_measured
    assert "the model's parts" not in Fit(Model(), loader(2)).summary.not_measured


@pytest.mark.parametrize("compiles_backward", [False, True])
def test_a_model_that_compiles_inside_the_block_is_found(compiles_backward):
    torch.compiler.reset()
    model = torch.compile(nn.Linear(4, 4), backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    compiler = partial(torch.compile, backend="aot_eager", fullgraph=True)
    autograd = torch._dynamo.compiled_autograd
    enable = getattr(autograd, "_enable", None) or autograd.enable
    with watch() as monitor:
        for batch in monitor.batches([torch.ones(2, 4)] * 5):
            loss = model(batch).sum()
            with enable(compiler) if compiles_backward else torch.enable_grad():
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.compiler.reset()
    assert monitor.summary.settings["parameters"] == 20


def test_reading_a_frames_variables_leaves_a_dict_that_was_handed_out():
    def handing_out(rate=0.1):
        values = inspect.getargvalues(inspect.currentframe()).locals
        before = dict(values)
        variables_of(inspect.currentframe())
        return before["rate"], values["rate"], type(values) is dict and "before" in values

    def keeping(rate=0.1):
        return [variables_of(inspect.currentframe())["rate"], variables_of(inspect.currentframe())["rate"]]

    assert (handing_out(), keeping()) == ((0.1, 0.1, False), [0.1, 0.1])


def test_a_stateful_loader_shows_through_batches_to_a_static_check():
    class Stateful(list):
        def state_dict(self):
            return {"rows": len(self)}

    with watch() as monitor:
        stateful, plain = monitor.batches(Stateful([1])), monitor.batches([1])
    assert inspect.getattr_static(stateful, "state_dict")() == {"rows": 1}
    assert inspect.getattr_static(plain, "state_dict", None) is None


def test_another_thread_may_call_a_module_the_moment_that_a_stand_in_is_in_place(monkeypatch):
    layer = torch.nn.Identity()
    answers = []
    put = Patch._put

    def put_and_let_another_thread_run(patch, value):
        put(patch, value)
        with ThreadPoolExecutor(1) as other:
            answers.append(other.submit(layer, "given").exception())

    monkeypatch.setattr(Patch, "_put", put_and_let_another_thread_run)
    assert Fit(Model(), loader(30)).summary.steps == 30
    assert set(answers) == {None}


def test_another_threads_stack_gains_no_frame_while_modules_are_timed():
    class Nested(nn.Module):
        def forward(self, levels):
            return self(levels - 1) if levels else len(list(traceback.walk_stack(None)))

    class Asking(Model):
        def loss(self, batch):
            with ThreadPoolExecutor(1) as other:
                depths.add(other.submit(Nested(), 100).result())
            return super().loss(batch)

    depths = set()
    summary = Fit(Asking(forward=100), loader(150)).summary
    assert summary.module_steps
    assert len(depths) == 1


def test_torchs_method_can_be_wrapped_and_put_back_in_a_timed_batch(clock):
    class Spying(Model):
        def loss(self, batch):
            found = nn.Module._call_impl
            nn.Module._call_impl = lambda module, *args: found(module, *args)
            assert nn.Identity()(1) == 1
            nn.Module._call_impl = found
            assert vars(nn.Module)["_call_impl"](nn.Identity(), 2) == 2
            return super().loss(batch)

    torchs_own = nn.Module._call_impl
    assert Fit(Spying(), loader(6)).summary.modules
    assert nn.Module._call_impl is torchs_own


def test_modules_that_go_untimed_for_compiling_are_said_to():
    torchs_own = nn.Module._call_impl
    widths = itertools.count(2)

    class Recompiling(WithPart):
        def loss(self, batch):
            is_timed = nn.Module._call_impl is not torchs_own
            return Model.loss(self, batch) + self.part(torch.ones(next(widths) if is_timed else 1)).sum()

    torch.compiler.reset()
    torch._dynamo.utils.clear_compilation_metrics()  # Those of earlier tests name other functions.
    part = torch.compile(nn.ReLU(), backend="eager", dynamic=False)
    with torch._dynamo.config.patch(cache_size_limit=64):
        summary = Fit(Recompiling(part), loader(150)).summary
    torch.compiler.reset()
    assert summary.modules == ()
    assert "time by module (code was being compiled)" in summary.not_measured
