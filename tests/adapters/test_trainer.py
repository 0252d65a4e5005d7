"""The Trainer's own parts: its profiler, its Tuner, its plugins and its copies."""

import contextlib
import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import (
    LambdaCallback,
    LearningRateFinder,
)
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from lightning.pytorch.profilers import PassThroughProfiler, SimpleProfiler
from lightning.pytorch.tuner import Tuner

from lightning_gpustats import GPUStatsMonitor, section
from lightning_gpustats._records import labels
from tests.helpers import (
    Fit,
    Model,
    about,
    host_work,
    loader,
    trainer_with,
)
from tests.topics.steps.expected import COMPUTE, assert_phases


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


def test_the_users_profiler_still_sees_every_action(gpu):
    profiler = SimpleProfiler()
    assert_phases(Fit(Model(**COMPUTE), profiler=profiler), **COMPUTE)
    assert len(profiler.recorded_durations["run_training_batch"]) == 20
    assert not profiler.current_actions


def test_the_users_own_profiler_actions_work_in_every_form(clock):
    class Profiling(Model):
        def loss(self, batch):
            profile = self.trainer.profiler.profile
            with profile(action_name="by keyword"), contextlib.ExitStack() as stack:
                assert stack.enter_context(profile("stacked")) == "stacked"
                return profile("decorated")(super().loss)(batch)

    assert_phases(Fit(Profiling(**COMPUTE)), **COMPUTE)


def test_the_users_own_profiler_action_compiles_as_without_us(clock):
    class Profiling(Model):
        def training_step(self, batch, batch_idx):
            with self.trainer.profiler.profile("mine"):
                return self.layer(batch).square().mean()

    def graphs_with(*callbacks):
        torch._dynamo.reset()
        graphs = []
        model = torch.compile(Profiling(), backend=lambda graph, _: graphs.append(graph) or graph.forward)
        trainer_with(*callbacks).fit(model, loader(5))
        return len(graphs)

    assert graphs_with(GPUStatsMonitor()) == graphs_with()


def test_a_listener_that_comes_after_us_hears_every_action(gpu):
    heard = []

    def listen(trainer, module):
        start = trainer.profiler.start
        trainer.profiler.start = lambda name: heard.append(name) or start(name)

    run = Fit(Model(**COMPUTE), None, LambdaCallback(on_train_start=listen))
    assert_phases(run, **COMPUTE)
    assert heard.count("run_training_batch") == 20


def test_the_tuner_is_not_seen(gpu, tmp_path, said):
    monitor, model = GPUStatsMonitor(), Model(**COMPUTE)
    model.lr = 0.1
    trainer = trainer_with(monitor)
    Tuner(trainer).lr_find(model, loader(), num_training=15, early_stop_threshold=None)
    assert monitor.summary is None
    assert not list(tmp_path.rglob("gpustats*.json"))
    trainer.fit(model, loader())
    assert monitor.summary.steps == monitor.summary.lineage.steps == trainer.global_step
    assert monitor.summary.ranks[0].step_ms == about(36)


def test_a_learning_rate_search_in_mid_run_is_warm_up(gpu):
    class EachEpoch(LearningRateFinder):
        def on_fit_start(self, *args):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    finder = EachEpoch(num_training_steps=12, early_stop_threshold=None, update_attr=False)
    summary = Fit(Model(**COMPUTE), loader(), finder, max_epochs=4).summary
    assert summary.ranks[0].step_ms == about(36)
    assert summary.budget_s["warmup"] == pytest.approx((3 + 12 + 3) * 0.036, abs=0.04)
    assert (summary.lineage.steps, summary.unsaved.never_saved) == (summary.steps, True)


@pytest.mark.parametrize(("renamed", "phase"), [("backward", "backward"), ("training_step", "forward")])
def test_time_behind_a_renamed_boundary_falls_into_other(clock, renamed, phase):
    class Renaming(SimpleProfiler):
        def profile(self, action_name):
            return super().profile(action_name.replace(f".{renamed}", ".something_new"))

    run = Fit(Model(**COMPUTE), profiler=Renaming())
    assert_phases(run, **{**COMPUTE, phase: 0, "other": COMPUTE[phase]})


def own_attributes(trainer):
    loop = trainer.fit_loop
    owners = (trainer, trainer.strategy, trainer.profiler, trainer.logger, loop, loop.epoch_loop)
    return [{k for k, v in vars(o).items() if callable(v)} for o in (*owners, loop.epoch_loop.val_loop)]


@pytest.mark.parametrize("fails", [False, True])
def test_all_that_was_wrapped_is_put_back(gpu, fails):
    model = Model(at={5: lambda: 1 / (not fails)})
    run = Fit(model, raises=ZeroDivisionError if fails else None)
    unmonitored = trainer_with()
    unmonitored.fit(Model(), loader())
    assert own_attributes(run.trainer) == own_attributes(unmonitored)


def test_nothing_of_ours_is_left_where_someone_wrapped_it_for_a_while(gpu):
    wrapping = contextlib.ExitStack()

    def wrap(trainer, module, batch, index):
        if index == 0:
            plugin = trainer.precision_plugin
            wrapping.enter_context(mock.patch.object(plugin, "convert_input", partial(plugin.convert_input)))

    run = Fit(
        None,
        loader(40),
        LambdaCallback(on_train_batch_start=wrap, on_train_epoch_end=lambda *_: wrapping.close()),
    )
    assert "convert_input" not in vars(run.trainer.precision_plugin)


class Copier(LambdaCallback):
    def __init__(self):
        self.copies = []

    def __getstate__(self):
        return {"copies": []}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 7:
            self.copies = [pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer)]


def test_the_trainer_can_be_copied_in_mid_run(clock):
    copier = Copier()
    run = Fit(Model(**COMPUTE), None, copier, profiler="simple")
    assert_phases(run, **COMPUTE)
    assert len(copier.copies) == 2
    for twin in copier.copies:
        assert twin.callbacks[0].summary is None
        with twin.profiler.profile("the twin's"):
            pass
        assert "the twin's" in twin.profiler.recorded_durations
    assert "the twin's" not in run.trainer.profiler.recorded_durations


@pytest.mark.slow
@pytest.mark.parametrize("manual", [False, True])
def test_torch_compile_gains_no_graph_break_and_compiling_is_warm_up(clock, manual, recwarn):
    from torch._dynamo.utils import counters

    class Compiled(Model):
        def training_step(self, batch, batch_idx):
            with section("inside"):
                loss = self.layer(batch).square().mean()
            if manual:
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

    class SlowBackward(Precision):
        @torch.compiler.disable
        def backward(self, *args, **kwargs):
            host_work(20)
            super().backward(*args, **kwargs)

    def slow_compiler(graph, inputs):
        host_work(5000)
        return graph.forward

    def breaks_and_graphs(*callbacks):
        torch._dynamo.reset()
        counters.clear()
        model = Compiled(transfer=10, optimizer=6)
        model.automatic_optimization = not manual
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.01)
        # The short last batch makes it compile again.
        trainer = trainer_with(*callbacks, max_epochs=2, plugins=[SlowBackward()])
        trainer.fit(torch.compile(model, backend=slow_compiler), loader(10.5))
        return sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"]

    monitor = GPUStatsMonitor()
    alone, monitored = breaks_and_graphs(), breaks_and_graphs(monitor)
    assert monitored == alone
    assert [str(each.message) for each in recwarn if "how to trace the builtin" in str(each.message)] == []
    assert alone[1] >= 2
    assert monitor.summary.ranks[0].step_ms == about(30)
    assert monitor.summary.ranks[0].phases_ms["backward"] == about(20)
    assert monitor.summary.budget_s["warmup"] > 10


@pytest.mark.slow
def test_dynamo_does_not_warn_of_the_real_clock_under_manual_optimization(recwarn):
    class Manual(Model):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.layer(batch).square().mean())
            self.optimizers().step()

    torch._dynamo.reset()
    model = Manual()
    model.automatic_optimization = False
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.01)
    monitor = GPUStatsMonitor()
    trainer_with(monitor).fit(torch.compile(model, backend="eager"), loader(10))
    assert [str(each.message) for each in recwarn if "perf_counter" in str(each.message)] == []
    assert monitor.summary.rank_zero.phases_ms["backward"] > 0


class Wrapping(torch.optim.Optimizer):
    """As Lookahead does, it never calls `super().__init__`, and so takes no hooks."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state, self.defaults = inner, inner.param_groups, {}, {}

    def step(self, closure):
        return self.inner.step(closure)


@pytest.mark.parametrize("how", ["a wrapping optimizer", "new optimizers", "a scaler"])
def test_a_closures_forward_is_found_whatever_steps_it(clock, how):
    class WithClosure(Model):
        automatic_optimization = False

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return Wrapping(optimizer) if how == "a wrapping optimizer" else optimizer

        def on_train_epoch_start(self):
            if how == "new optimizers":
                self.trainer.strategy.setup_optimizers(self.trainer)

        def training_step(self, batch, batch_idx):
            self.optimizers().step(closure=lambda: (self.manual_backward(self.loss(batch)), host_work(7)))

    scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2))
    run = Fit(WithClosure(forward=30, backward=50, optimizer=10), plugins=[scaling] * (how == "a scaler"))
    measured = run.summary.rank_zero.phases_ms
    assert [measured[name] for name in labels.COMPUTE] == pytest.approx([30, 50, 10])
    assert measured["other"] == pytest.approx(7)
