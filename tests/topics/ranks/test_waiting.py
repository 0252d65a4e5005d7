"""Who waits for whom, on two real ranks over gloo and the real clock."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torchmetrics import MeanMetric

from lightning_gpustats import GPUStatsMonitor
from tests.core.test_ranks import free_port
from tests.helpers import ROOT, Fit, Model, host_work, loader, python, torch_work, trainer_with
from tests.planted import assert_names

pytestmark = pytest.mark.slow

FORK = {"strategy": "ddp_fork", "devices": 2}
RANKS_CODES = {"straggler", "communication_bound", "uneven_ranks"}


class Late(Model):
    """`late` gives the rank that loses 40 ms in backward, from the step."""

    def __init__(self, late=lambda step: None):
        super().__init__(forward=10)
        self.late = late

    def loss(self, batch):
        loss = super().loss(batch)
        # Even a sleep of no length gives the core up, which on a busy machine is work outside torch.
        if self.global_rank == self.late(self.global_step):
            loss.register_hook(lambda _: time.sleep(0.04))
        return loss


def test_a_rank_that_is_slow_in_backward_alone(free_cores):
    run = Fit(Late(lambda step: 1), loader(120), **FORK)
    finding, (healthy, slow) = run.finding("straggler"), run.summary.ranks
    assert (finding.rank, finding.phase) == (1, "backward")
    assert healthy.backward_wait_ms > slow.backward_wait_ms + 10
    assert 10 < run.series["time/backward_wait_ms"][49] <= run.series["time/backward_ms"][49]
    assert not [gap for gap in run.summary.not_measured if "backward" in gap]


def test_ranks_that_take_turns_before_a_reduction_are_uneven(free_cores):
    class Reducing(Model):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            host_work(40 * (batch_idx % 2 == self.global_rank))
            self.log("reduced", loss, sync_dist=True)
            return loss

    # So many steps that the waits of only every other one are kept.
    summary = Fit(Reducing(forward=10), loader(200), **FORK).summary
    assert summary.verdict == "uneven_ranks"
    assert summary.findings[0].lost_s == pytest.approx(100 * 0.02, rel=0.3)


def test_ranks_that_take_turns_before_an_epochs_reduction_get_no_blame_for_it(free_cores):
    class Reducing(Model):
        def on_train_epoch_end(self):
            host_work(400 * (self.current_epoch % 2 == self.global_rank))
            self.log("reduced", 1.0, sync_dist=True)

    summary = Fit(Reducing(forward=10), loader(10), max_epochs=12, **FORK).summary
    assert "metrics_heavy" not in [loss.code for loss in summary.account.losses]
    assert summary.account.unexplained_s > 1


class Scoring(Model):
    """The ranks meet in a metric. `late` gives the one that loses 40 ms before it, from the step."""

    def __init__(self, late):
        super().__init__(forward=10)
        self.late = late
        self.mean = MeanMetric(dist_sync_on_step=True)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        host_work(40 * (self.global_rank == self.late(batch_idx)))
        self.mean(loss.detach())
        return loss


def test_a_metric_in_which_ranks_wait_for_each_other_is_not_blamed(free_cores):
    summary = Fit(Scoring(lambda step: step % 2), loader(160), **FORK).summary
    assert summary.verdict.startswith("not enough to tell: the ranks run collectives inside forward")
    # A calm run of this length gets under 100 samples, which could miss the wait.
    assert all(sum(spot.samples for spot in rank.hotspots) > 200 for rank in summary.ranks)
    assert all(0.04 < rank.burst_s < 0.6 for rank in summary.ranks)


@pytest.mark.parametrize("late_rank", [0, 1])
def test_a_rank_that_the_other_waits_for_in_a_metric_is_a_straggler(free_cores, late_rank):
    finding = Fit(Scoring(lambda step: late_rank), loader(160), **FORK).finding("straggler")
    assert (finding.rank, finding.lost_s) == (late_rank, pytest.approx(76 * 0.04, rel=0.3))


@pytest.mark.parametrize("late_rank", [0, 1])
def test_a_wait_for_an_asynchronous_collective_is_no_work(free_cores, late_rank):
    class Reducing(Model):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            torch_work(40 * (self.global_rank == late_rank))
            dist.all_reduce(torch.ones(1), async_op=True).wait()
            return loss

    finding = Fit(Reducing(forward=10), loader(160), **FORK).finding("straggler")
    assert (finding.rank, finding.lost_s) == (late_rank, pytest.approx(76 * 0.04, rel=0.3))


def far(group, bucket, delay_s=0.04):
    """On a thread of its own: a future that is already done would call back inside this rank's backward."""
    arrival = torch.futures.Future()
    allreduce_hook(group, bucket).then(
        lambda done: threading.Timer(delay_s, arrival.set_result, [done.value()]).start()
    )
    return arrival


def test_a_slow_network(free_cores):
    class Distant(Late):
        def on_train_start(self):
            self.trainer.strategy.model.register_comm_hook(None, far)

    finding = Fit(Distant(), loader(120), **FORK).finding("communication_bound")
    assert "Set accumulate_grad_batches=4 (now 1)" in finding.advice


class Hooked(Late):
    """Optimizes by hand, and sends its gradients through a hook that holds backward up."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def send(self, group, bucket):
        time.sleep(0.04)  # holding up
        return allreduce_hook(group, bucket)

    def on_train_start(self):
        self.trainer.strategy.model.register_comm_hook(None, self.send)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


def test_a_communication_hook_that_holds_every_rank_up(free_cores):
    run = Fit(Hooked(), loader(160), **FORK)
    finding = run.finding("communication_bound")
    assert "host_work" not in run.codes
    assert_names(finding.where, Hooked, "holding up")
    assert finding.advice.startswith(
        "Accumulate gradients over more batches, under no_sync(). Or make the hook"
    )


def test_a_quick_communication_hook_is_not_taken_for_a_slow_hook_of_the_same_name(free_cores):
    class Anonymous(Late):
        def __init__(self):
            super().__init__(lambda step: self.global_rank)

        def on_train_start(self):
            self.trainer.strategy.model.register_comm_hook(None, lambda group, bucket: far(group, bucket, 0))

    assert Fit(Anonymous(), loader(160), **FORK).summary.verdict == "host_work"


@pytest.mark.parametrize("is_sending_slow", [True, False])
def test_hooks_under_one_decorator_are_told_apart(free_cores, is_sending_slow):
    @torch.no_grad()
    def send(group, bucket):
        time.sleep(0.04 * is_sending_slow)
        return allreduce_hook(group, bucket)

    @torch.no_grad()
    def look_at(gradient):
        time.sleep(0.04 * (not is_sending_slow))

    class Decorated(Late):
        def on_train_start(self):
            self.trainer.strategy.model.register_comm_hook(None, send)
            self.layer.weight.register_hook(look_at)

    verdict = Fit(Decorated(), loader(160), **FORK).summary.verdict
    assert verdict == ("communication_bound" if is_sending_slow else "host_work")


def test_even_ranks_on_a_loaded_machine():
    def burn():
        while True:
            pass

    burners = [torch.multiprocessing.get_context("fork").Process(target=burn, daemon=True) for _ in range(3)]
    try:
        for burner in burners:
            burner.start()
        run = Fit(Late(), loader(160), enable_progress_bar=True, enable_checkpointing=True, **FORK)
    finally:
        for burner in burners:
            burner.kill()
            burner.join()
    assert RANKS_CODES.isdisjoint(run.codes)


class SlowOnOne(Callback):
    def __init__(self, where):
        self.where = where

    def pause(self, trainer, where):
        time.sleep(0.5 * (trainer.global_rank == 1 and where == self.where))  # pausing

    def on_validation_batch_start(self, trainer, *args):
        self.pause(trainer, "validation")

    def on_train_epoch_end(self, trainer, module):
        self.pause(trainer, "other")


@pytest.mark.parametrize("phase", ["validation", "other"])
def test_a_rank_that_is_slow_between_epochs_is_not_taken_for_a_slow_checkpoint(free_cores, phase):
    run = Fit(
        Late(), loader(30), SlowOnOne(phase), val=loader(2), max_epochs=4, enable_checkpointing=True, **FORK
    )
    finding = run.finding("straggler")
    assert (finding.rank, finding.phase) == (1, phase)
    assert "checkpoint_heavy" not in run.codes
    assert assert_names(finding.where, SlowOnOne, "pausing").rank == 1


def test_a_rank_that_is_still_predicting_when_rank_zero_ends(free_cores, capfd):
    class Predicting(Model):
        def predict_step(self, batch, batch_idx):
            time.sleep(0.02 + 0.04 * self.global_rank)

    monitor = GPUStatsMonitor()
    trainer_with(monitor, **FORK).predict(Predicting(), loader(140), return_predictions=False)
    assert ("straggler", 1) in [(finding.code, finding.rank) for finding in monitor.summary.findings]
    assert "frame #" not in capfd.readouterr().err


class Deep(Model):
    def __init__(self, compiled):
        super().__init__()
        torch.manual_seed(0)
        self.inner, self.spare = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        self.bend = torch.compile(torch.sin, backend="aot_eager") if compiled else torch.sin

    def loss(self, batch):
        hidden = self.bend(self.inner(batch + self.global_rank))
        return super().loss(hidden if self.leaves_one_out else self.spare(hidden))


@pytest.mark.parametrize(
    "how",
    [
        "plain",
        "no_sync",
        "static_graph",
        "find_unused_parameters",
        pytest.param("compiled", marks=pytest.mark.slow),
    ],
)
def test_the_weights_are_bit_identical(how):
    def weights(*callbacks):
        model = Deep(how == "compiled")
        model.leaves_one_out = how == "find_unused_parameters"
        strategy = DDPStrategy(
            start_method="fork", **{how: True} if how.startswith(("static", "find")) else {}
        )
        options = {"devices": 2, "accumulate_grad_batches": 2 if how == "no_sync" else 1}
        trainer_with(*callbacks, strategy=strategy, **options).fit(model, loader(24))
        return torch.cat([weight.flatten() for weight in model.parameters()])

    monitor = GPUStatsMonitor()
    assert torch.equal(weights(monitor), weights())
    assert monitor.summary.ranks[0].backward_wait_ms > 0


def test_fsdp2_hides_the_wait_and_that_is_said():
    fsdp = pytest.importorskip("torch.distributed.fsdp")
    if not hasattr(fsdp, "fully_shard"):
        pytest.skip("this torch has no FSDP2")

    class Sharding(DDPStrategy):
        def configure_ddp(self):
            fsdp.fully_shard(self.model.layer, mesh=dist.init_device_mesh("cpu", (2,)))

    class Sharded(Late):
        def on_fit_end(self):
            self.layer = torch.nn.Linear(2, 1)  # Whole weights, for the parent to take back.

    run = Fit(Sharded(), loader(120), strategy=Sharding(start_method="fork"), devices=2)
    assert (run.summary.ranks[0].backward_wait_ms, len(run.summary.ranks)) == (None, 2)
    assert "time/backward_wait_ms" not in run.series
    assert "a rank slow in backward (all-reduce hides it)" in run.summary.not_measured


def test_a_rank_that_failed_before_its_setup_is_heard_after_torchrun_restarts():
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--monitor-interval=0.1",
    ]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    result = python(*torchrun, *address, ROOT / "tests/topics/ranks/restart_script.py", env={**os.environ})
    assert "attempt 1 heard [0, 1], missing ()" in result.stdout
