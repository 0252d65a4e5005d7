"""Phases and modules on several streams, and steps that are still queued. tests/real_gpu has more."""

import pytest
import torch

from lightning_gpustats import watch
from lightning_gpustats._core import run as run_module
from lightning_gpustats._core.clocks import MOST_STREAMS, CudaClock
from tests.helpers import Fit, Model, about, device_work, loader


class Working(torch.nn.PReLU):
    def __init__(self, ms):
        super().__init__()
        self.ms = ms

    def forward(self, values):
        device_work(self.ms)
        return values


class Distilling(Model):
    def __init__(self, gpu, teacher_ms, student_ms, *, is_joined=True):
        super().__init__(backward=10)
        self.gpu, self.is_joined = gpu, is_joined
        self.side = gpu.new_stream()
        self.teacher, self.student = Working(teacher_ms), Working(student_ms)

    def loss(self, batch):
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            self.teacher(batch)
        self.student(batch)
        if self.is_joined:
            main.wait_stream(self.side)
        loss = super().loss(batch)
        return loss if self.is_joined else self.joined_in_backward(loss, main)

    def joined_in_backward(self, loss, main):
        loss = loss * 1
        loss.register_hook(lambda _: main.wait_stream(self.side))
        return loss


@pytest.mark.parametrize("is_joined", [True, False])
@pytest.mark.parametrize(("teacher_ms", "student_ms"), [(80, 20), (50, 50), (20, 80)])
def test_modules_on_two_streams_share_the_forward_by_their_work(gpu, teacher_ms, student_ms, is_joined):
    summary = Fit(Distilling(gpu, teacher_ms, student_ms, is_joined=is_joined), loader(10)).summary
    longer_ms = max(teacher_ms, student_ms)
    phases_ms = summary.rank_zero.phases_ms
    assert (phases_ms["forward"], phases_ms["backward"]) == (about(longer_ms), about(10))
    forward_ms = {part.name: part.forward_ms for part in summary.modules}
    assert forward_ms["teacher"] == about(teacher_ms * longer_ms / 100)
    assert forward_ms["student"] == about(student_ms * longer_ms / 100)


def test_a_loop_that_makes_a_stream_for_each_step(gpu):
    layer = torch.nn.Linear(2, 1).to("cuda")
    with watch(modules=False) as monitor:
        for _ in monitor.batches(range(30)):
            side = gpu.new_stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                device_work(10)
                loss = layer(torch.ones(2, device="cuda")).sum()
                loss.register_hook(lambda _: device_work(20))
                loss.backward()
            torch.cuda.current_stream().wait_stream(side)
        gpu.wait()
    phases_ms = monitor.summary.rank_zero.phases_ms
    assert (phases_ms["forward"], phases_ms["backward"], phases_ms["other"]) == (
        about(10),
        about(20),
        about(0),
    )


def test_a_copy_in_the_background_costs_nothing(gpu):
    background = gpu.new_stream()
    with watch(device="cuda") as monitor:
        for index in monitor.batches(range(40)):
            with torch.cuda.stream(background), monitor.phase("transfer"):
                device_work(300 if index == 10 else 5)
            device_work(20)
        gpu.wait()
    rank = monitor.summary.rank_zero
    assert (rank.step_ms, rank.phases_ms["transfer"], rank.stalls) == (about(20), about(0), ())


def test_a_module_that_training_does_not_wait_for_makes_no_stall(gpu):
    class NeverJoined(Distilling):
        def joined_in_backward(self, loss, main):
            self.teacher.ms = 500 if self.global_step == 20 else 1
            return loss

    rank = Fit(NeverJoined(gpu, 1, 20, is_joined=False), loader(60)).summary.rank_zero
    assert (rank.step_ms, rank.stalls) == (about(30), ())


def test_only_a_few_streams_are_followed_and_none_of_another_library(cuda):
    clock = CudaClock(torch.device("cuda", 0))
    external = cuda.new_stream()
    external.stream_id = external.cuda_stream
    assert len(clock.stamp()) == 1
    with torch.cuda.stream(external):
        clock.stamp("data", "forward")
        assert len(clock.stamp("forward", "backward")) == 2
    assert len(clock.stamp()) == 1
    for _ in range(10):
        clock.follow(cuda.new_stream())
    assert len(clock.stamp("forward")) == MOST_STREAMS
    clock.close()


@pytest.mark.parametrize("is_awaited", [False, True])
def test_steps_that_are_still_queued_are_counted_or_said_to_be_missing(gpu, clock, monkeypatch, is_awaited):
    monkeypatch.setattr(run_module, "DEVICE_END_S", 0)
    with watch(device="cuda") as monitor:
        for _ in monitor.batches(range(100)):
            device_work(20)
        clock.sleep(2 if is_awaited else 0.21)
    text = " ".join(str(monitor.summary).split())
    if is_awaited:
        assert ("100 steps in 2.0 s" in text, "queued" in text) == (True, False)
    else:
        assert "10 steps in 210 ms, 90 more still queued" in text
        assert "the last 90 steps (still queued on the GPU at the end)" in monitor.summary.not_measured


def test_after_a_cuda_error_no_step_is_said_to_be_queued(gpu):
    def device_side_assert():
        gpu.broken = True
        raise RuntimeError("the user's")

    run = Fit(Model(forward=1, at={9: device_side_assert}), raises=RuntimeError)
    assert run.summary.rank_zero.queued_steps == 0
