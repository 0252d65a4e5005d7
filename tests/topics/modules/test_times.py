"""Each part's time is what was planted, however the model is put together."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from lightning_gpustats import watch
from lightning_gpustats._core import sharding
from lightning_gpustats._outputs import comparison_text, page
from lightning_gpustats._topics.modules import collect
from tests.helpers import Fit, host_work, loader
from tests.sample_reports import compare
from tests.topics.modules.models import Block, Holder, Part, Planted, times


def fit(step, batches=8, monitor=None, options=None, **parts):
    return Fit(Holder(step, **parts), loader(batches), monitor=monitor, **(options or {})).summary


def language_model(head_ms=6):
    blocks = nn.Sequential(*(Block() for _ in range(4)))
    parts = {"tokens": Part(1), "blocks": blocks, "head": Part(head_ms)}
    return fit(
        lambda model, batch: Planted.apply(model.head(model.blocks(model.tokens(batch))), 2, 3), 80, **parts
    )


@pytest.mark.parametrize("device", ["clock", "gpu"])
def test_repeated_blocks_are_folded_and_what_lies_outside_has_a_row(request, device):
    request.getfixturevalue(device)
    summary = language_model()
    assert times(summary) == {
        "blocks.*.mlp": (8, 16),
        "head": (6, 12),
        "blocks.*.attention": (4, 8),
        "": (2, 3),
        "tokens": (1, 2),
    }
    assert list(times(summary)) == [row.name for row in summary.modules][:5]
    first, outside = summary.modules[0], summary.modules[3]
    assert (first.type, first.count, first.parameters, outside.operation) == (
        "Part",
        4,
        16,
        "PlantedBackward",
    )
    assert (summary.module_steps, summary.rank_zero.steady_steps, summary.findings) == (3, 80 - 3 - 3, ())
    assert "Model      blocks.*.mlp 39% (4), head 29%," in str(summary)


def test_the_page_and_a_comparison_show_it(clock):
    a, b = language_model(), language_model(head_ms=9)
    assert "blocks.*.attention" in page.render(a)
    lines = comparison_text.render(compare(a, b)).splitlines()
    assert lines[[line.startswith("inside the model") for line in lines].index(True) + 1].split() == [
        "head",
        "18.0",
        "ms",
        "27.0",
        "ms",
        "+9.0",
        "ms",
    ]


def test_one_slow_block_is_not_folded_away(clock):
    blocks = nn.Sequential(Part(1), Part(1), Part(9), Part(1))
    assert times(fit(lambda model, batch: model.blocks(batch), blocks=blocks))["blocks.2"] == (9, 18)


class InPlaceWithDict(Part):
    def forward(self, values):
        return {"hidden": super().forward(values).relu_(), "note": None}


SHAPES = {
    "called twice": (lambda model, batch: model.b(model.a(model.a(batch))), {"a": (6, 12), "b": (5, 10)}),
    "side by side": (lambda model, batch: model.a(batch) * model.b(batch), {"a": (3, 6), "b": (5, 10)}),
    "without gradients": (
        lambda model, batch: model.b(torch.no_grad()(model.a)(batch)),
        {"a": (3, 0), "b": (5, 10)},
    ),
    "checkpointed": (
        lambda model, batch: checkpoint(lambda x: model.b(model.a(x)), batch, use_reentrant=False),
        {"a": (3, 3 + 6), "b": (5, 5 + 10)},
    ),
    "checkpointed, reentrant": (
        lambda model, batch: checkpoint(
            lambda x: model.b(model.a(x)), batch.requires_grad_(), use_reentrant=True
        ),
        {"a": (3, 3 + 6), "b": (5, 5 + 10)},
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_ways_to_call_them(request, shape):
    # The stand-in's tensors are the CPU's, which checkpointing's comparison of devices notices.
    request.getfixturevalue("clock" if shape == "checkpointed" else "gpu")
    step, expected = SHAPES[shape]
    assert times(fit(step, a=Part(3), b=Part(5))) == expected


def test_shared_weights_a_frozen_part_and_a_dict_changed_in_place(gpu):
    parts = {"frozen": Part(2).requires_grad_(False), "a": InPlaceWithDict(3), "b": Part(5)}
    parts["b"].weight = parts["a"].weight
    summary = fit(lambda model, batch: model.b(model.a(model.frozen(batch))["hidden"].add(1)), **parts)
    assert times(summary) == {"frozen": (2, 0), "a": (3, 6), "b": (5, 10)}


def test_accumulation_gives_the_whole_step(gpu):
    summary = fit(lambda model, batch: model.a(batch), 24, options={"accumulate_grad_batches": 4}, a=Part(3))
    assert times(summary) == {"a": (12, 24)}


@pytest.mark.parametrize("device", ["clock", "gpu"])
@pytest.mark.parametrize(("period", "accumulation"), [(2, 2), (2, 3), (2, 5), (2, 7), (8, 8)])
def test_modules_that_take_turns_within_a_step(request, device, period, accumulation):
    def step(model, batch):
        is_last = (model.trainer.fit_loop.epoch_loop.batch_idx + 1) % period == 0
        return model.b(batch) if is_last else model.a(batch)

    request.getfixturevalue(device)
    options = {"accumulate_grad_batches": accumulation}
    summary = fit(step, 60 * accumulation, options=options, a=Part(3), b=Part(5))
    calls_of_b = accumulation / period
    forward_ms = {row.name: row.forward_ms for row in summary.modules if row.name}
    assert forward_ms == pytest.approx({"a": 3 * (accumulation - calls_of_b), "b": 5 * calls_of_b}, rel=0.02)


def forward_ms_with_turns(is_turn_of_b, accumulation, steps, idle_calls=0):
    def step(model, batch):
        is_b = is_turn_of_b(model.trainer.fit_loop.epoch_loop.batch_idx)
        return (model.b if is_b else model.a)(model.idle(batch))

    idle = nn.Sequential(*(nn.Identity() for _ in range(idle_calls)))
    options = {"accumulate_grad_batches": accumulation}
    summary = fit(step, steps * accumulation, options=options, a=Part(300), b=Part(500), idle=idle)
    return {row.name: row.forward_ms for row in summary.modules if row.name in ("a", "b")}


@pytest.mark.parametrize(("accumulation", "turns_of_b"), [(16, 8), (16, 4), (64, 48)])
def test_a_task_that_comes_late_in_a_long_step(clock, accumulation, turns_of_b):
    turns_of_a = accumulation - turns_of_b
    forward_ms = forward_ms_with_turns(lambda index: index % accumulation >= turns_of_a, accumulation, 22)
    assert forward_ms == pytest.approx({"a": 300 * turns_of_a, "b": 500 * turns_of_b}, rel=0.1)


def test_tasks_that_take_a_whole_step_each(clock):
    assert forward_ms_with_turns(lambda index: index // 4 % 2, 4, 40) == pytest.approx({"a": 600, "b": 1000})


def test_turns_in_a_model_that_can_afford_one_batch_at_a_time(clock):
    forward_ms = forward_ms_with_turns(lambda index: index % 2, 2, 80, idle_calls=410)
    assert forward_ms == pytest.approx({"a": 300, "b": 500}, rel=0.2)


@pytest.mark.parametrize("place", [0, 5, 11])
def test_one_batch_of_sixteen_that_has_another_task(clock, place):
    forward_ms = forward_ms_with_turns(lambda index: index % 16 == place, 16, 22)
    assert forward_ms == pytest.approx({"a": 300 * 15, "b": 500}, rel=0.02)


@pytest.mark.parametrize(("accumulation", "steps"), [(32, 12), (64, 16)])
def test_timed_steps_leave_enough_others_for_a_verdict(clock, accumulation, steps):
    options = {"accumulate_grad_batches": accumulation}
    summary = fit(lambda model, batch: model.a(batch), steps * accumulation, options=options, a=Part(3))
    assert summary.verdict == "no bottleneck found"
    assert summary.module_steps > 0


@pytest.mark.parametrize("length", [64, 128, 512])
def test_a_long_batch_counts_and_a_pause_does_not(clock, length):
    def plant(layer, inputs):
        host_work(16 if is_fourth() else 2)

    def is_fourth():
        return model.trainer.fit_loop.epoch_loop.batch_idx % 4 == 0

    def step(model, batch):
        return model.text(torch.ones(length if is_fourth() else 64, 8))

    model = Holder(step, text=nn.Linear(8, 8))
    model.text.register_forward_pre_hook(plant)
    summary = Fit(model, loader(120), accumulate_grad_batches=4).summary
    assert times(summary) == {"text": (22 if length > 64 else 8, 0)}


@pytest.mark.parametrize(("batches", "calls"), [(1, 2100), pytest.param(2100, 1, marks=pytest.mark.slow)])
def test_a_long_validation_before_a_timed_batch(clock, batches, calls):
    class Validated(Holder):
        def validation_step(self, batch, batch_idx):
            for _ in range(calls):
                self.idle(batch)

    model = Validated(lambda model, batch: model.a(batch), a=Part(3), idle=nn.Identity())
    model.val_dataloader = lambda: loader(batches)
    assert times(Fit(model, loader(3), val_check_interval=2).summary) == {"a": (3, 6)}


def test_modules_that_take_turns_within_a_step_of_a_plain_loop(clock):
    model = nn.ModuleDict({"a": Part(3), "b": Part(5)})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with watch() as monitor:
        for index, batch in enumerate(monitor.batches(loader(240))):
            model["b" if index % 2 else "a"](batch).sum().backward()
            if index % 2:
                optimizer.step()
    assert times(monitor.summary) == {"b": (5, 10), "a": (3, 6)}


def test_under_ddp_the_wait_for_other_ranks_is_no_parts(gpu):
    def step(model, batch):
        host_work(50 * model.global_rank)
        return model.b(model.a(batch))

    summary = fit(step, 16, options={"strategy": "ddp_fork", "devices": 2}, a=Part(3), b=Part(5))
    assert times(summary) == {"a": (3, 6), "b": (5, 10)}


def test_a_plain_loop_finds_its_model_and_a_teacher(clock):
    student, teacher = Block(3, 5), Part(2)
    optimizer = torch.optim.SGD(student.parameters(), lr=1e-4)
    with watch() as monitor:
        for batch in monitor.batches(loader(8)):
            with torch.no_grad():
                target = teacher(batch)
            (student(batch) - target).square().mean().backward()
            optimizer.step()
    assert times(monitor.summary) == {"attention": (3, 6), "mlp": (5, 10), "Part": (2, 0)}
    assert monitor.summary.settings["parameters"] == 8


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, values):
        return self.second(self.first(values).tanh())


@pytest.mark.parametrize("how", ["torch.compile", "module.compile", "a function"])
def test_a_compiled_region_is_one_row_and_is_compiled_once(clock, how):
    def slow_backend(graph, inputs):
        return lambda *values: host_work(7) or graph.forward(*values)

    torch.compiler.reset()
    torch._dynamo.utils.clear_compilation_metrics()  # Those of earlier tests name other functions.
    body = Body()
    run_body = body
    if how == "torch.compile":
        run_body = body = torch.compile(body, backend=slow_backend)
    elif how == "module.compile":
        body.compile(backend=slow_backend)
    else:
        run_body = torch.compile(lambda batch: body(batch), backend=slow_backend)
    summary = fit(lambda model, batch: model.head(run_body(batch)), 75, body=body, head=Part(1))
    assert counters["stats"]["unique_graphs"] == 1
    if how == "a function":
        assert (summary.modules, "time by module" in summary.not_measured[-1]) == ((), True)
    else:
        assert times(summary) == {"body": (7, 0), "head": (1, 2)}


def test_a_copy_made_in_a_timed_step_holds_nothing_of_ours_and_no_hook_is_added(clock):
    def step(model, batch):
        copies.append(pickle.dumps(copy.deepcopy(model.a)))
        assert not (model.a._forward_hooks or nn.modules.module._global_forward_hooks)
        return model.a(batch)

    copies = []
    before = nn.Module._call_impl
    assert times(fit(step, a=Part(3))) == {"a": (3, 6)}
    assert (any(b"gpustats" in each for each in copies), nn.Module._call_impl) == (False, before)


def test_code_that_was_compiled_and_then_dropped_is_no_obstacle(clock):
    torch.compile(lambda value: value + 1, backend="eager")(torch.ones(1))
    torch.compiler.reset()
    assert times(fit(lambda model, batch: model.a(batch), a=Part(3))) == {"a": (3, 6)}


def test_it_can_be_turned_off(clock):
    summary = fit(lambda model, batch: model.a(batch), 80, monitor={"modules": False}, a=Part(3))
    assert (summary.modules, summary.rank_zero.steady_steps) == ((), 77)


def test_a_sharded_model_has_no_rows_and_the_report_says_why(clock):
    sharded = type("FSDPPart", (type("FSDPModule", (), {}), Part), {})(3)
    summary = fit(lambda model, batch: model.a(batch), a=sharded)
    assert (summary.modules, "the model is sharded" in summary.not_measured[-1]) == ((), True)


def test_the_parts_never_outlast_the_step_where_the_timed_steps_were_slower(clock):
    def step(model, batch):
        hidden = model.first(batch)
        is_timed = torch.nn.Module._call_impl is not untimed_call
        return model.second(model.first(hidden) if is_timed else hidden)

    untimed_call = torch.nn.Module._call_impl
    summary = fit(step, 80, first=Part(10), second=Part(10))
    phases_ms = summary.rank_zero.phases_ms
    assert sum(part.forward_ms for part in summary.modules) == pytest.approx(phases_ms["forward"], rel=0.001)
    assert sum(part.backward_ms for part in summary.modules) == pytest.approx(
        phases_ms["backward"], rel=0.001
    )
    assert phases_ms["forward"] == pytest.approx(20)


@pytest.mark.parametrize(("step_ms", "timed_steps"), [(100, 1), (5000, 3)])
def test_many_modules_are_timed_again_only_in_a_long_run(clock, step_ms, timed_steps):
    layers = nn.Sequential(*(nn.Identity() for _ in range(500)))
    summary = fit(
        lambda model, batch: model.part(model.layers(batch)), 80, layers=layers, part=Part(step_ms / 3)
    )
    assert summary.module_steps == timed_steps


@pytest.mark.parametrize("period", [2, 3, 5])
@pytest.mark.parametrize("turn", [0, 1])
def test_modules_that_take_turns_add_up_to_the_mean_step(clock, period, turn):
    def step(model, batch):
        head = model.big if model.global_step % period == turn else model.small
        return head(model.trunk(batch))

    summary = fit(step, 200, trunk=Part(2), small=Part(2), big=Part(10 * period))
    assert summary.modules[0].name == "big"
    assert summary.modules[0].forward_ms == pytest.approx(10, rel=0.3)


def test_rows_that_miss_most_of_the_mean_step_are_left_out(clock):
    def step(model, batch):
        return model.big(model.trunk(batch)) if model.global_step >= 100 else model.trunk(batch)

    summary = fit(step, 200, trunk=Part(2), big=Part(20))
    assert summary.modules == ()
    assert "time by module (the timed steps were not like the others)" in summary.not_measured


def test_a_loop_that_fetches_between_forward_and_backward(clock):
    model = nn.Sequential(Part(3), Part(20))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch() as monitor:
        batches = iter(monitor.batches([torch.ones(2, 2)] * 101))
        batch = next(batches)
        for _ in range(100):
            loss = model(batch).sum()
            batch = next(batches)
            (loss / 2).backward()
            optimizer.step()
    assert (times(monitor.summary)["0"], times(monitor.summary)["1"]) == ((3, 6), (20, 40))


def test_the_monitors_own_work_is_no_stall(clock, monkeypatch):
    def slowly(function):
        return lambda *arguments: host_work(500) or function(*arguments)

    monkeypatch.setattr(collect, "Parts", slowly(collect.Parts))
    monkeypatch.setattr(sharding, "count_weights", slowly(sharding.count_weights))
    rank = fit(lambda model, batch: model.part(batch), 200, part=Part(2)).rank_zero
    assert (rank.step_ms, rank.stalls) == (pytest.approx(6), ())


def test_a_model_that_is_one_module_has_its_own_backward_and_one_batch_of_it(clock):
    class Lone(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(2))

        def forward(self, batch):
            scaled = batch * self.weight
            scaled.grad_fn.register_hook(lambda *gradients: clock.sleep(0.02))
            return scaled

    model = Lone()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch() as monitor:
        for batch in monitor.batches(loader(10)):
            model(batch).sum().backward()
            optimizer.step()
    row = monitor.summary.modules[0]
    assert (row.name, row.backward_ms, row.inner_calls) == ("Lone", pytest.approx(20), 1)
