"""The host runs ahead of the GPU."""

import time

import pytest
import torch

from lightning_gpustats import watch
from tests.planted import assert_names
from tests.real_gpu.programs import Layer, Planted, fit, gpu_work, rows


def stick(model):
    gpu_work(3000 * (model.global_step == 10))


def read_the_loss(model):
    model.loss.item()  # reading


def fill_the_queue(model):
    for _ in range(2000 * (model.global_step == 10)):
        gpu_work(0.001)


@pytest.mark.parametrize("after", [None, read_the_loss, fill_the_queue])
def test_a_stuck_kernel_is_told_of_in_the_step_and_phase_that_the_gpu_has_reached(after, said):
    run = fit(Planted(Layer(2, 2), stick, after), rows(200), monitor={"hang_after_s": 1.5})
    (hang,) = run.summary.past_hangs
    (group,) = hang.groups
    assert (hang.step, group.phase, group.doing) == (10, "forward", "its GPU is stuck")
    assert "its GPU is stuck" in said[0]
    finding = run.finding("stalls")
    assert (finding.step, finding.where, "The GPU was busy" in finding.evidence) == (10, (), True)


def sleep_once(model):
    time.sleep(3 * (model.global_step == 10))  # stuck


def test_a_stuck_host_is_not_taken_for_a_stuck_gpu():
    run = fit(Planted(Layer(2, 2), sleep_once), rows(60), monitor={"hang_after_s": 1.5})
    (group,) = run.summary.past_hangs[0].groups
    assert group.doing == ""
    assert_names(run.finding("stalls").where, sleep_once, "stuck")


def replay(monitor, steps):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gpu_work(30)
    for _ in monitor.batches(range(steps)):
        graph.replay()


def test_a_wait_for_many_queued_steps_is_no_hang():
    gpu_work(0.001)
    with watch(device="cuda", hang_after_s=1.2) as monitor:
        replay(monitor, 100)
        torch.cuda.synchronize()
    summary = monitor.summary
    assert (summary.past_hangs, summary.rank_zero.queued_steps) == ((), 0)
    assert summary.wall_s > 2.5


def test_steps_that_are_still_queued_at_the_end_are_said_to_be_missing():
    gpu_work(0.001)
    with watch(device="cuda") as monitor:
        replay(monitor, 100)
    summary = monitor.summary
    queued = summary.rank_zero.queued_steps
    assert queued > 50
    assert f"{100 - queued} steps in" in str(summary)
    assert f"the last {queued} steps (still queued on the GPU at the end)" in summary.not_measured
