"""Planted times on a modelled asynchronous GPU and a virtual clock."""

import pytest
import torch
from lightning.pytorch.callbacks import (
    LambdaCallback,
    ModelCheckpoint,
    TQDMProgressBar,
)
from lightning.pytorch.plugins.precision import MixedPrecision
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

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
    wait_for_device,
)
from tests.topics.steps.expected import COMPUTE, assert_phases

both_copies = pytest.mark.parametrize("pinned", [False, True], ids=["pageable", "pinned"])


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


@pytest.mark.slow
def test_a_rare_stall_in_one_phase_leaves_the_others_right_in_very_short_steps(clock):
    stalls = {step: lambda: host_work(20) for step in range(25, 300, 50)}
    run = Fit(
        Model(forward=0.5, backward=1, at=stalls),
        loader(300),
        log_every_n_steps=50,
        monitor={"modules": False},
    )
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
