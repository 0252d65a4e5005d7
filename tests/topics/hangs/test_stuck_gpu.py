"""A hang is told from the GPU's side, since the host may have run many steps ahead."""

import pytest

from lightning_gpustats._topics.hangs import grouping
from lightning_gpustats._topics.hangs.standstill import BlockedGpu, Standstill
from tests.helpers import Fit, Model, device_work, host_work, loader, wait_for_device

WATCH = {"hang_after_s": 0.8}


@pytest.mark.parametrize("host_waits_in", [5, 9], ids=["the same phase", "a later step"])
def test_a_stuck_kernel(live_gpu, said, host_waits_in):
    def stick():
        device_work(2500)
        if host_waits_in == 5:
            wait_for_device()

    model = Model(pinned=True, at={9: wait_for_device, 5: stick})
    (hang,) = Fit(model, loader(12), monitor=WATCH).summary.past_hangs
    (group,) = hang.groups
    assert (hang.step, group.phase, group.doing) == (5, "forward", "its GPU is stuck")
    assert (group.place is not None) == (host_waits_in == 5)
    assert "its GPU is stuck" in said[0]


def test_a_stuck_host_beside_an_idle_gpu(live_gpu):
    summary = Fit(Model(forward=1, at={5: lambda: host_work(2000)}), loader(8), monitor=WATCH).summary
    was_busy = summary.rank_zero.gpu_was_busy  # A crowded machine may add other moments.
    assert (summary.past_hangs[0].groups[0].doing, was_busy["5 forward"]) == ("", False)


def test_a_wait_for_many_queued_steps_is_no_hang(live_gpu):
    model = Model(forward=50, pinned=True, at={50: wait_for_device})
    assert Fit(model, loader(52), monitor={"hang_after_s": 1.5}).summary.past_hangs == ()


def rank(gpu_label=None, gpu_order=(10, 0), collectives=100):
    gpu = BlockedGpu(gpu_label, gpu_order[0], gpu_order, is_where_host_is=False) if gpu_label else None
    return Standstill(70, 60, "backward", step=30, collectives=collectives, gpu=gpu)


@pytest.mark.parametrize(
    ("ranks", "stuck"),
    [
        pytest.param(
            [rank("backward/wait", (10, 2)), rank("forward")], ["1"], id="the other waits for gradients"
        ),
        pytest.param([rank("forward", (11, 0)), rank("optimizer", (10, 2))], ["1"], id="the other is ahead"),
        pytest.param([rank("forward"), rank("forward")], ["0-1"], id="both at one place"),
        pytest.param([rank("forward"), rank()], ["0"], id="the other has reached every collective"),
        pytest.param([rank("forward"), rank(collectives=99)], [], id="the other's host is late"),
        pytest.param(
            [rank("rank_wait", (11, 0)), rank("optimizer", collectives=99)], ["1"], id="its host fell behind"
        ),
        pytest.param([rank("forward", collectives=None), rank(collectives=None)], [], id="no counts"),
        pytest.param([rank("rank_wait"), rank("rank_wait")], [], id="both only wait"),
    ],
)
def test_whose_gpu_is_stuck(ranks, stuck):
    groups = grouping.as_hang(dict(enumerate(ranks))).groups
    assert [group.ranks for group in groups if group.doing == grouping.GPU_STUCK] == stuck


def test_a_gpu_that_waits_for_a_dead_rank_is_not_stuck():
    groups = grouping.as_hang({0: rank("forward")}, silent=[1]).groups
    assert [group.doing for group in groups] == [grouping.SILENT, grouping.WAITING]


@pytest.mark.parametrize(("world_size", "is_stuck"), [(1, True), (2, False)])
def test_a_rank_that_hears_no_other_cannot_tell(world_size, is_stuck):
    (group,) = grouping.as_hang_of_one(0, rank("forward"), world_size).groups
    assert (group.doing == grouping.GPU_STUCK) == is_stuck
