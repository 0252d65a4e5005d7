"""Two ranks over NCCL, where a collective returns at once and a card that waits reads as busy."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

from lightning_gpustats import watch
from lightning_gpustats._outputs import files
from tests.helpers import python
from tests.planted import assert_names
from tests.real_gpu.card import backend
from tests.real_gpu.programs import Layer, Planted, fit, gpu_work, rows

pytestmark = pytest.mark.two_cards


def fit_on_two(model, steps, start_method="fork", **options):
    strategy = DDPStrategy(start_method=start_method, process_group_backend=backend())
    return fit(model, rows(2 * steps), strategy=strategy, devices=2, **options)


def found(summary):
    """The first, and any larger than the model's work. On a slow host, the framework adds small ones."""
    account = summary.account
    return [
        (finding.code, finding.rank)
        for finding in summary.findings
        if finding is summary.findings[0] or finding.lost_s > account.useful_s
    ]


def more_work_on_rank_one(model):
    gpu_work(20 * model.global_rank)


def log_for_all_ranks(model):
    model.log("loss", model.loss, sync_dist=True)


def reduce_by_hand(model):
    total = model.loss.detach().clone()
    dist.all_reduce(total)
    total.item()


@pytest.mark.parametrize("after", [None, log_for_all_ranks])
def test_equal_ranks_are_healthy(after):
    model = Planted(Layer(25, 50), after=after)
    assert fit_on_two(model, 70).summary.verdict == "no bottleneck found"


@pytest.mark.parametrize("is_host_busy", [False, True], ids=["free cores", "one core"])
@pytest.mark.parametrize("after", [None, log_for_all_ranks])
def test_a_rank_with_more_gpu_work_is_named(after, is_host_busy):
    if is_host_busy:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    summary = fit_on_two(Planted(before=more_work_on_rank_one, after=after), 90).summary
    assert found(summary) == [("straggler", 1)]
    assert summary.findings[0].phase == "forward"


def test_spawned_ranks():
    summary = fit_on_two(Planted(before=more_work_on_rank_one), 70, "spawn").summary
    assert (found(summary), len(summary.gpus)) == ([("straggler", 1)], 2)


def sleep_on_rank_one(model):
    time.sleep(3 * ((model.global_rank, model.global_step) == (1, 20)))  # stalling


@pytest.mark.parametrize("hang_after_s", [1.5, None], ids=["a hang", "shorter"])
@pytest.mark.parametrize("after", [None, log_for_all_ranks, reduce_by_hand])
def test_a_stall_is_blamed_on_the_rank_and_line_that_stalled(after, hang_after_s):
    model = Planted(Layer(3, 3), sleep_on_rank_one, after)
    summary = fit_on_two(model, 70, monitor={"hang_after_s": hang_after_s}).summary
    assert found(summary) == [("stalls", 1)]
    assert assert_names(summary.findings[0].where, sleep_on_rank_one, "stalling").rank == 1
    kernels_s = summary.rank_zero.steady_steps * 0.006
    assert summary.account.useful_s + summary.account.unexplained_s > kernels_s


def stick_on_rank_one(model):
    gpu_work(4000 * ((model.global_rank, model.global_step) == (1, 20)))


@pytest.mark.parametrize("after", [None, log_for_all_ranks])
def test_a_stuck_kernel_is_blamed_on_its_rank(after):
    model = Planted(Layer(3, 3), stick_on_rank_one, after)
    summary = fit_on_two(model, 70, monitor={"hang_after_s": 2}).summary
    (hang,) = summary.past_hangs
    doing = [(group.ranks, group.doing) for group in hang.groups]
    assert doing == [("1", "its GPU is stuck"), ("0", "waiting for other ranks")]
    assert (hang.step, hang.groups[0].phase, hang.odd_rank) == (20, "forward", 1)
    assert (found(summary), summary.findings[0].where) == ([("stalls", 1)], ())


def test_where_both_cards_are_busy_in_one_phase_no_rank_is_blamed():
    model = Planted(Layer(3, 3), stick_on_rank_one, reduce_by_hand)
    finding = fit_on_two(model, 70).finding("stalls")
    assert (finding.rank, finding.where) == (None, ())
    assert "nothing shows which of them stalled" in finding.evidence


def test_a_plain_loop_under_torchrun():
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29611",
    ]
    python("-m", *launcher, "-m", __name__, env=os.environ)
    assert found(files.read("logs")) == [("straggler", 1)]


def a_plain_loop():
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(Layer(10 + 20 * rank, 20).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    gpu_work(0.001)
    with watch(log_dir="logs") as monitor:
        for batch in monitor.batches(rows(70)):
            model(batch.cuda()).mean().backward()
            optimizer.step()
        torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    a_plain_loop()
