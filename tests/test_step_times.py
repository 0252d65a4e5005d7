"""Planted times on a modelled asynchronous GPU and a virtual clock."""

import contextlib
import copy
import pickle
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import (
    Callback,
    LambdaCallback,
    LearningRateFinder,
    ModelCheckpoint,
    TQDMProgressBar,
)
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from lightning.pytorch.profilers import SimpleProfiler
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from lightning_gpustats import GPUStatsMonitor, section
from lightning_gpustats._core.clocks import MAX_EVENTS
from tests.helpers import (
    BATCH_SIZE,
    Fit,
    Model,
    Rows,
    SlowDisk,
    TwoOptimizers,
    about,
    device_work,
    host_work,
    loader,
    trainer_with,
    wait_for_device,
)

COMPUTE = {"forward": 10, "backward": 20, "optimizer": 6}
PHASES = ("data", "transfer", "forward", "backward", "optimizer", "other")
both_copies = pytest.mark.parametrize("pinned", [False, True], ids=["pageable", "pinned"])


def assert_phases(run, since_x=8, **expected):
    """At every point from `since_x` on, and they add up; so does the budget."""
    series = run.series
    points = [x for x in series["time/step_ms"] if x >= since_x]
    assert points
    for x in points:
        measured = {phase: series[f"time/{phase}_ms"][x] for phase in PHASES}
        assert measured == {phase: about(expected.get(phase, 0)) for phase in PHASES}, x
        assert sum(measured.values()) == pytest.approx(series["time/step_ms"][x])
    assert sum(run.summary.budget_s.values()) == pytest.approx(run.summary.wall_s)


@both_copies
@pytest.mark.parametrize(
    ("load_ms", "data_ms"), [(0, 0), (30, 0), (60, 24)], ids=["none", "hidden", "exposed"]
)
def test_only_loading_that_the_gpu_waits_for_is_data_time(gpu, clock, pinned, load_ms, data_ms):
    began = clock.time
    run = Fit(Model(**COMPUTE, pinned=pinned), loader(40, load_ms))
    assert_phases(run, data=data_ms, **COMPUTE)
    assert run.series["time/samples_per_s"][39] == pytest.approx(BATCH_SIZE * 1000 / (36 + data_ms))
    assert run.summary.wall_s == pytest.approx(clock.time - began)


@both_copies
def test_a_stall_on_every_fourth_batch(gpu, pinned):
    stalls = loader(40, lambda batch: 200 * (batch % 4 == 3))
    run = Fit(Model(**COMPUTE, pinned=pinned), stalls, log_every_n_steps=8)
    # With a pinned copy all four steps are queued when the stall begins. Otherwise only the last one is.
    assert_phases(run, data=(200 - 36 * (4 if pinned else 1)) / 4, **COMPUTE)


@both_copies
def test_a_slow_copy(gpu, pinned):
    assert_phases(Fit(Model(**COMPUTE, transfer=25, pinned=pinned)), transfer=25, **COMPUTE)


@both_copies
@pytest.mark.parametrize("accumulate", [1, 2])
def test_mid_epoch_validation_stays_out_of_the_step(gpu, pinned, accumulate):
    class SlowToStart(DataLoader):
        def __iter__(self):
            wait_for_device()
            host_work(100)
            return super().__iter__()

    model = Model(**COMPUTE, validation=50, pinned=pinned)
    validation = SlowToStart(Rows(4, 0), BATCH_SIZE)
    run = Fit(model, loader(42), val=validation, val_check_interval=7, accumulate_grad_batches=accumulate)
    assert_phases(run, forward=10 * accumulate, backward=20 * accumulate, optimizer=6)
    assert run.summary.budget_s["validation"] == pytest.approx(6 * 0.3)


@both_copies
def test_step_checkpoints_stay_out_of_the_step(gpu, pinned):
    saver = ModelCheckpoint("saved", every_n_train_steps=6)
    run = Fit(Model(**COMPUTE, pinned=pinned), loader(30), saver, plugins=[SlowDisk()])
    assert_phases(run, **COMPUTE)
    assert run.summary.budget_s["checkpoint"] == pytest.approx(5 * 0.4 + 4 * 0.1)


@both_copies
def test_a_slow_start_is_warm_up(gpu, pinned):
    model = Model(**COMPUTE, validation=300, pinned=pinned, at={0: lambda: host_work(2000)})
    # Generators, since Lightning waits for the GPU when it checks a loader's length.
    data = (batch for batch in loader(20, lambda batch: 1000 * (batch == 0)))
    validation = (batch for batch in loader(1))
    run = Fit(model, data, val=validation, num_sanity_val_steps=1, check_val_every_n_epoch=2)
    assert_phases(run, since_x=0, **COMPUTE)
    # The sanity check hides behind the first fetch.
    assert run.summary.budget_s["warmup"] == pytest.approx(3 + 3 * 0.036)
    assert run.summary.budget_s["validation"] == 0
    # Lightning takes a generator's first batch before the loop begins, so that is no part of the step.
    assert run.summary.ranks[0].first_step_ms == about(2036)


@both_copies
def test_under_accumulation_a_step_is_all_its_batches(gpu, pinned):
    run = Fit(Model(**COMPUTE, pinned=pinned), loader(60), accumulate_grad_batches=3)
    assert_phases(run, forward=30, backward=60, optimizer=6)
    assert run.series["time/samples_per_s"][19] == pytest.approx(3 * BATCH_SIZE * 1000 / 96)


@both_copies
def test_a_progress_bar_that_waits_for_the_gpu_costs_nothing(gpu, pinned):
    class Waiting(TQDMProgressBar):
        def get_metrics(self, *args):
            wait_for_device()  # The .item() of prog_bar=True.
            return super().get_metrics(*args)

    run = Fit(Model(**COMPUTE, pinned=pinned), loader(20, 8), Waiting(), enable_progress_bar=True)
    assert_phases(run, data=8, **COMPUTE)
    assert run.summary.ranks[0].other_s["Waiting"] == pytest.approx(0)


def test_a_rare_stall_in_one_phase_leaves_the_others_right_in_very_short_steps(clock):
    stalls = {step: lambda: host_work(20) for step in range(25, 300, 50)}
    run = Fit(Model(forward=0.5, backward=1, at=stalls), loader(300), log_every_n_steps=50)
    assert list(run.series["time/backward_ms"].values()) == pytest.approx([1] * 6)
    assert run.series["time/forward_ms"][99] == pytest.approx(0.5 + 20 / 50)


def test_on_the_cpu_the_hosts_clock_is_used(clock):
    run = Fit(Model(**COMPUTE, transfer=4), loader(20, 30))
    assert_phases(run, data=30, transfer=4, **COMPUTE)
    assert run.summary.clock == "host"


def test_the_hooks_around_the_copy(clock):
    class Hooked(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            host_work(15)
            return batch

        def on_after_batch_transfer(self, batch, dataloader_idx):
            host_work(25)
            return batch

    assert_phases(Fit(Hooked(forward=10, transfer=5)), data=15, transfer=5, forward=35)


def test_other_keeps_the_names_of_callbacks_and_hooks(gpu):
    class Hooked(Model):
        def on_before_optimizer_step(self, optimizer):
            device_work(5)

    averaging = LambdaCallback(on_after_backward=lambda *_: device_work(12))
    run = Fit(Hooked(**COMPUTE, pinned=True), loader(23), averaging)
    assert_phases(run, other=17, **COMPUTE)
    named = {name: seconds for name, seconds in run.summary.ranks[0].other_s.items() if seconds}
    assert named == pytest.approx(
        {"LambdaCallback": 20 * 0.012, "Hooked.on_before_optimizer_step": 20 * 0.005}
    )


def test_restarting_the_loader_is_data_time_shown_on_its_own(clock):
    class Restarting(DataLoader):
        def __iter__(self):
            host_work(300)
            return super().__iter__()

    data = Restarting(Rows(10, lambda batch: 200 if batch == 0 else 5), BATCH_SIZE)
    summary = Fit(Model(forward=10), data, max_epochs=4).summary
    assert summary.ranks[0].restart_s == pytest.approx(3 * 0.5)
    assert summary.budget_s["data"] == pytest.approx(3 * 0.5 + (4 * 9 - 2) * 0.005)


def test_manual_optimization_with_two_optimizers(gpu):
    assert_phases(Fit(TwoOptimizers(**COMPUTE)), forward=20, backward=40, optimizer=12)


def test_lbfgs_counts_every_call_of_the_closure(gpu):
    class WithLbfgs(Model):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 1e-3, 3, 9, tolerance_grad=0, tolerance_change=0)

    assert_phases(Fit(WithLbfgs(forward=10, backward=20)), forward=30, backward=60)


@pytest.mark.parametrize("scaled", [False, True])
def test_mixed_precision(clock, scaled):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2))
    options = {"plugins": [plugin]} if scaled else {"precision": "bf16-mixed"}
    assert_phases(Fit(Model(**COMPUTE), **options), **COMPUTE)


def test_a_step_that_returns_none(gpu):
    class Skipping(Model):
        def training_step(self, batch, batch_idx):
            self.loss(batch)

    assert_phases(Fit(Skipping(**COMPUTE)), forward=10, optimizer=6)


@pytest.mark.parametrize("fetches", [1, 2])
def test_dataloader_iter(clock, fetches):
    class Fetching(Model):
        def training_step(self, dataloader_iter):
            return sum(self.loss(next(dataloader_iter)[0]) for _ in range(fetches))

    run = Fit(Fetching(forward=10), loader(40, 30))
    assert_phases(run, data=30 * fetches, forward=10 * fetches)
    assert {round(rate) for rate in run.values("time/samples_per_s")} == ({100} if fetches == 1 else set())


def test_an_iterable_data_set(gpu):
    class Stream(IterableDataset):
        def __iter__(self):
            rows = Rows(99, 60)
            return (rows[row] for row in range(len(rows)))

    assert_phases(Fit(Model(**COMPUTE), DataLoader(Stream(), BATCH_SIZE), max_steps=30), data=24, **COMPUTE)


def test_combined_loaders_add_up(clock):
    class OfTwo(Model):
        def loss(self, batch):
            return super().loss(batch["a"])

    run = Fit(OfTwo(forward=10), CombinedLoader({"a": loader(20, 30), "b": DataLoader(Rows(40, 5), 8)}))
    assert_phases(run, data=40, forward=10)
    assert run.series["time/samples_per_s"][19] == pytest.approx((4 + 8) / 0.05)


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize(
    ("batch", "declared", "size"),
    [
        ({"ids": torch.zeros(6, 9), "mask": torch.zeros(6, 9)}, None, 6),
        (Pair(torch.zeros(6, 2), torch.zeros(6)), None, 6),
        (["a", "b", "c"], None, 3),
        ([[torch.zeros(3, 5, 5)] * 8, [{"boxes": torch.zeros(2, 4)}] * 8], 8, 8),
        ([torch.zeros(3, 2), torch.zeros(3)], 8, 3),
        (SimpleNamespace(num_graphs=5), None, 5),
        ([torch.zeros(70, 2), torch.zeros(2, 300)], None, None),
        (object(), 8, None),
        (torch.zeros(5, 8), 8, None),
        (type("Attributes", (dict,), {"__getattr__": dict.__getitem__})(), 8, None),
    ],
    ids=[
        "dict",
        "dataclass",
        "strings",
        "detection",
        "short",
        "graphs",
        "nodes and edges",
        "opaque",
        "time first",
        "odd",
    ],
)
def test_samples_per_second_come_from_the_real_batch(clock, batch, declared, size):
    class Batches:
        batch_size = declared

        def __iter__(self):
            return iter([batch] * 10)

    class Indifferent(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(torch.ones(1, 2))

    rates = Fit(Indifferent(forward=100), Batches()).series.get("time/samples_per_s", {})
    assert rates.get(9) == (size and pytest.approx(10 * size))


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
    assert summary.budget_s["warmup"] == pytest.approx((3 + 12) * 0.036, abs=0.04)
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


def test_nothing_is_recorded_or_queried_during_graph_capture(gpu, said):
    capture = LambdaCallback(
        on_train_batch_start=lambda trainer, *_: setattr(gpu, "capturing", trainer.global_step in (9, 10))
    )
    run = Fit(Model(**COMPUTE), loader(30), capture)
    assert_phases(run, **COMPUTE)
    assert run.summary.steps == 30
    assert len([line for line in said if "graph capture" in line]) == 1


def test_the_pool_of_events_is_bounded_and_reused(gpu):
    gpu.queue_slots = 10_000  # Or the full queue would hold the host back before the pool runs out.
    Fit(Model(**COMPUTE), loader(300))
    assert gpu.events_made < 100
    gpu.events_made = 0
    far_ahead = Fit(Model(**COMPUTE, pinned=True), loader(600))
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


@pytest.mark.parametrize("manual", [False, True])
def test_torch_compile_gains_no_graph_break_and_compiling_is_warm_up(clock, manual):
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
    assert alone[1] >= 2
    assert monitor.summary.ranks[0].step_ms == about(30)
    assert monitor.summary.ranks[0].phases_ms["backward"] == about(20)
    assert monitor.summary.budget_s["warmup"] > 10
