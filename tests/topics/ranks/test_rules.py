"""Ranks that wait for each other. Forked ranks inherit the virtual clock, and align it where they meet."""

import socket
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from torch.autograd import Variable

from lightning_gpustats._records.labels import BACKWARD_WAIT
from lightning_gpustats._records.report import Rank
from lightning_gpustats._records.stacks import COLLECTIVE, COMMUNICATION_HOOK, METRIC, SYNC_DIST, Hotspot
from tests.helpers import Fit, Model, Rig, about, host_work, loader
from tests.judging import judge

FORK = {"strategy": "ddp_fork", "devices": 2}


SYNCS_BETWEEN_STEPS = hasattr(_TrainingEpochLoop, "_broadcast_sigterm_tensor")


def meet():
    """As a collective does: everyone leaves at the time at which the last one came."""
    latest = torch.tensor(Rig.clock.time, dtype=torch.float64)
    dist.all_reduce(latest, dist.ReduceOp.MAX)
    Rig.clock.time = latest.item()


class Uneven(Model):
    """`late` gives the rank that loses 60 ms at a step, and `where` the phase."""

    def __init__(self, where, late=lambda step: 1, syncs_buffers=False, ms=60):
        super().__init__(forward=30)
        self.meets_in_all_reduce = False
        self.where, self.late, self.syncs_buffers, self.late_ms = where, late, syncs_buffers, ms

    def stall(self, phase):
        host_work(self.late_ms * (phase == self.where and self.global_rank == self.late(self.global_step)))

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.stall("data")
        return batch

    def loss(self, batch):
        if self.syncs_buffers:
            meet()
        self.stall("forward")
        loss = super().loss(batch)
        loss.register_hook(lambda _: self.stall("backward") or host_work(30))
        if not self.meets_in_all_reduce:
            self.meets_in_all_reduce = True
            # After the monitor's own callback, and as DDP's does.
            self.layer.weight.register_hook(lambda _: Variable._execution_engine.queue_callback(meet))
        return loss

    def on_train_batch_end(self, *args):
        self.stall("other")


@pytest.fixture
def fit_uneven(clock, monkeypatch):
    if SYNCS_BETWEEN_STEPS:
        monkeypatch.setattr(_TrainingEpochLoop, "_broadcast_sigterm_tensor", lambda loop: meet())
    return lambda *args, **kwargs: Fit(
        Uneven(*args, **kwargs), loader(130), monitor={"modules": False}, **FORK
    )


@pytest.mark.parametrize(
    ("where", "syncs_buffers"),
    [("data", False), ("data", True), ("forward", False), ("backward", False), ("other", False)],
)
def test_a_straggler_is_named_and_the_healthy_rank_is_not_blamed(fit_uneven, where, syncs_buffers):
    run = fit_uneven(where, syncs_buffers=syncs_buffers)
    assert run.codes == ["straggler"]
    finding, (healthy, slow) = run.finding("straggler"), run.summary.ranks
    assert (finding.rank, finding.lost_s) == (1, pytest.approx(62 * 0.06, abs=0.07))
    more = "spent 3.8 s" if where == "other" else "spends 60.0 ms"
    assert f"Rank 1 (on host {socket.gethostname()}) {more} more in {where}" in finding.evidence
    assert healthy.phases_ms["data"] == slow.backward_wait_ms == about(0)
    assert run.series["time/rank_wait_ms"][49] == about(60 * (where == "other" and SYNCS_BETWEEN_STEPS))


def test_stalls_that_fall_on_the_ranks_in_turn(fit_uneven):
    finding = fit_uneven("data", late=lambda step: step % 4, ms=110).finding("uneven_ranks")
    assert "loaders stall in turn" in finding.evidence


def test_ranks_that_take_turns_in_backward(fit_uneven):
    run = fit_uneven("backward", late=lambda step: step % 2)
    assert (run.codes, run.finding("uneven_ranks").rank) == (["uneven_ranks"], None)

    def verdict_where_each_rank_had(**starved):
        ranks = tuple(replace(rank, **starved) for rank in run.summary.ranks)
        return judge(replace(run.summary, ranks=ranks)).verdict

    assert verdict_where_each_rank_had(starved_s=2.0).endswith("waited 4.0 s for a free core")
    assert verdict_where_each_rank_had(transport_starved_s=2.0) == "uneven_ranks"


def test_even_ranks_with_a_cheap_reduction_in_every_step_are_healthy(clock):
    class Reducing(Model):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("reduced", loss, sync_dist=True)
            return loss

    assert Fit(Reducing(forward=50), loader(130), **FORK).summary.verdict == "no bottleneck found"


def test_a_wait_for_rank_zeros_loader_takes_nothing_from_its_forward(fit_uneven):
    run = fit_uneven("data", late=lambda step: 0, syncs_buffers=True, ms=8).summary
    late, waiting = run.ranks
    wait_s = waiting.seconds["forward"] - late.seconds["forward"]
    sampled = replace(waiting, hotspots=(Hotspot("forward", COLLECTIVE, seconds=wait_s, samples=100),))
    account = judge(replace(run, ranks=(late, sampled))).account
    assert account.share(account.useful_s) == pytest.approx(60 / 68, abs=0.02)


def test_the_luck_of_a_few_samples_makes_no_straggler(fit_uneven):
    even = fit_uneven("nowhere").summary

    def judged(burst_s, *waiting_shares):
        def sampled(rank, share):
            seconds = rank.seconds["forward"]
            parts = {COLLECTIVE: share, "": 1 - share}
            spots = [
                Hotspot("forward", activity, seconds=part * seconds, samples=round(part * 400))
                for activity, part in parts.items()
            ]
            return replace(rank, hotspots=tuple(spots), burst_s=burst_s)

        ranks = tuple(map(sampled, even.ranks, waiting_shares))
        return judge(replace(even, ranks=ranks))

    def losses(*arguments):
        return {loss.code for loss in judged(*arguments).account.losses}

    # Forward takes 1.9 s, so that is 15 bursts, or 500.
    assert "straggler" not in losses(0.125, 0.30, 0.50)
    assert "straggler" in losses(0.004, 0.30, 0.50)
    assert "straggler" in losses(0.125, 0.0, 0.80)
    # What may be luck is no health either, whichever rank has waited.
    assert judged(0.5, 0.0, 0.50).verdict.startswith("not enough to tell")
    assert judged(0.5, 0.50, 0.0).verdict.startswith("not enough to tell")


@pytest.mark.parametrize("each", [1, 16])
@pytest.mark.slow
def test_accumulating_cures_a_slow_network(clock, each):
    class Distant(Model):
        def on_train_start(self):
            self.layer.weight.register_hook(lambda _: Variable._execution_engine.queue_callback(self.reduce))

        def reduce(self):
            host_work(40 * self.trainer.strategy.model.require_backward_grad_sync)

    run = Fit(Distant(forward=20), loader(400), accumulate_grad_batches=each, **FORK)
    assert run.codes == ["communication_bound"] * (each == 1)


@pytest.mark.parametrize(
    ("hook_s", "verdict"),
    [
        ((1.5, 1.5), "communication_bound"),
        ((1.5, 0.0), "not enough to tell: 1.5 s of rank 0's time in DDP's communication hook"),
        ((0.1, 0.1), "no bottleneck found"),
    ],
)
def test_only_what_every_rank_spends_in_the_communication_hook_is_communication(fit_uneven, hook_s, verdict):
    summary = fit_uneven("nowhere").summary
    spots = [Hotspot("backward", COMMUNICATION_HOOK, "train.py", 7, "send", span, 100) for span in hook_s]
    ranks = tuple(replace(rank, hotspots=(spot,)) for rank, spot in zip(summary.ranks, spots, strict=True))
    assert judge(replace(summary, ranks=ranks)).verdict.startswith(verdict)


def with_a_missing_rank(summary):
    return replace(summary, missing_ranks=(2,))


def with_a_rank_without_figures(summary):
    return replace(summary, ranks=(*summary.ranks, Rank(2)))


def with_a_rank_without_samples(summary):
    """As where its host did nothing but wait for its own stuck GPU."""
    return replace(summary, ranks=(summary.ranks[0], replace(summary.ranks[1], hotspots=())))


@pytest.mark.parametrize(
    ("label", "activity", "code"),
    [
        ("rank_wait", SYNC_DIST, "metrics_heavy"),
        ("forward", f"{METRIC}accuracy.update()", "metrics_heavy"),
        ("backward", COMMUNICATION_HOOK, "communication_bound"),
    ],
)
def test_a_reduction_is_blamed_only_where_every_rank_was_seen_in_it(fit_uneven, label, activity, code):
    summary = fit_uneven("nowhere").summary
    spot = Hotspot(label, activity, "train.py", 7, "reduce", 1.5, 100)
    ranks = tuple(
        replace(rank, hotspots=(spot,), seconds={label: 1.5} | rank.seconds) for rank in summary.ranks
    )
    all_seen = replace(summary, ranks=ranks)
    assert judge(all_seen).verdict == code
    one_seen = with_a_rank_without_samples(all_seen)
    assert judge(one_seen).verdict.startswith("not enough to tell: 1.5 s of rank 0's time in")
    for changed in (with_a_missing_rank, with_a_rank_without_figures):
        assert judge(changed(all_seen)).verdict == "not enough to tell: 1 rank sent no figures"


@pytest.mark.parametrize("label", ["forward", "other/Scorer", "validation"])
def test_a_reduction_whose_waits_are_not_known_by_step_is_unexplained(fit_uneven, label):
    summary = fit_uneven("nowhere").summary
    spot = Hotspot(label, SYNC_DIST, "train.py", 7, "reduce", 1.5, 100)
    ranks = [replace(rank, hotspots=(spot,), seconds={label: 1.5} | rank.seconds) for rank in summary.ranks]
    judged = judge(replace(summary, ranks=tuple(ranks)))
    assert judged.verdict.endswith("in self.log(sync_dist=True) may have been a wait for another rank")
    assert judged.account.unexplained_s == pytest.approx(1.5, abs=0.05)


def test_a_collection_in_the_same_phase_does_not_make_a_wait_own_work(fit_uneven):
    summary = fit_uneven("nowhere").summary
    waiting = replace(
        summary.rank_zero,
        hotspots=(Hotspot("forward", SYNC_DIST, "train.py", 7, "reduce", 0.8, 100),),
        collections=(Hotspot("forward", "explicit", seconds=0.8, samples=10),),
    )
    account = judge(replace(summary, ranks=(waiting, replace(summary.ranks[1], hotspots=())))).account
    assert (account.losses[0].code, account.losses[0].lost_s) == ("garbage_collection", pytest.approx(0.8))
    assert account.unexplained_s == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize("changed", [with_a_missing_rank, with_a_rank_without_figures])
@pytest.mark.parametrize("where", ["backward", "nowhere"])
def test_a_job_with_an_unheard_rank_is_neither_uneven_nor_healthy(fit_uneven, where, changed):
    summary = fit_uneven(where, late=lambda step: step % 2).summary
    assert judge(changed(summary)).verdict == "not enough to tell: 1 rank sent no figures"


@pytest.mark.parametrize("turns_show_in", ["rank_wait", BACKWARD_WAIT])
@pytest.mark.parametrize(("reducing_ms", "sending_ms"), [(0, 30), (30, 0), (20, 30)])
def test_reductions_gradients_and_turns_each_get_their_own_time(
    fit_uneven, turns_show_in, reducing_ms, sending_ms
):
    summary = fit_uneven("nowhere").summary
    to_s = summary.rank_zero.steady_steps / 1000
    mean_ms = {"rank_wait": reducing_ms, BACKWARD_WAIT: sending_ms}
    mean_ms[turns_show_in] += 20

    def waiting(rank):
        turns_ms = {step: 40 * (int(step) % 2 == rank.rank) for step in rank.waits_ms}
        in_rank_wait = turns_show_in == "rank_wait"
        return replace(
            rank,
            seconds=rank.seconds | {label: to_s * ms for label, ms in mean_ms.items()},
            phases_ms=rank.phases_ms | {"rank_wait": mean_ms["rank_wait"]},
            backward_wait_ms=mean_ms[BACKWARD_WAIT],
            waits_ms={step: reducing_ms + sending_ms + ms for step, ms in turns_ms.items()},
            rank_waits_ms={step: reducing_ms + in_rank_wait * ms for step, ms in turns_ms.items()},
            hotspots=(Hotspot("rank_wait", SYNC_DIST, "train.py", 7, "f", to_s * mean_ms["rank_wait"], 100),),
        )

    losses = judge(replace(summary, ranks=tuple(map(waiting, summary.ranks)))).account.losses
    expected_ms = {"metrics_heavy": reducing_ms, "communication_bound": sending_ms, "uneven_ranks": 20}
    lost_ms = dict.fromkeys(expected_ms, 0) | {loss.code: loss.lost_s / to_s for loss in losses}
    assert lost_ms == pytest.approx(expected_ms, abs=0.5)
    for loss in losses:
        if loss.code == "communication_bound":
            assert f"waits {sending_ms}.0 ms" in loss.evidence


def test_a_small_difference_is_no_straggler(fit_uneven):
    assert fit_uneven("data", ms=8).summary.verdict == "no bottleneck found"
