"""The stand-in for CUDA: the checks that a card must pass too, and exact times on the virtual clock."""

import contextvars
import gc
import multiprocessing
import sys
import threading
import traceback
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import BATCH_SIZE, Fit, Model, about, loader
from tests.real_gpu.card import PASSED, Card, Child
from tests.real_gpu.cuda_checks import CHECKS
from tests.sim.cuda import MACHINE, FakeCuda
from tests.sim.timeline import QUEUE_SLOTS


@pytest.mark.parametrize("name", CHECKS)
def test_it_passes_the_checks_for_a_real_card(live_gpu, name):
    outcome = Child(CHECKS[name], Card(live_gpu)).outcome()  # Several leave CUDA broken or busy.
    assert outcome == PASSED, outcome


def test_a_child_tells_of_an_error_that_did_not_come():
    def expect_in_vain():
        with pytest.raises(RuntimeError):
            pass

    assert "DID NOT RAISE" in Child(expect_in_vain).outcome()


def test_events_are_counted_while_they_live(cuda):
    events = [torch.cuda.Event(), Card(cuda).mark_after(0)]
    assert cuda.events_alive == 2
    events.clear()
    assert (cuda.events_alive, cuda.events_made) == (0, 2)


def test_undoing_the_patches_leaves_nothing_that_could_harm_a_later_test():
    threads = threading.enumerate()
    with pytest.MonkeyPatch.context() as patches:
        events = [Card(FakeCuda().install(patches.setattr)).mark_after(0)]
        torch.ones(1, device="cuda", requires_grad=True).backward()
    assert Child(events.clear).outcome() == PASSED
    assert MACHINE.gpu is None
    assert set(threading.enumerate()) <= set(threads)
    assert not torch._C._is_torch_function_mode_enabled()


def test_a_read_waits_for_its_own_device_alone(cuda, clock):
    total = torch.nn.Linear(2, 1).to("cuda:1")(torch.ones(2, device="cuda:1")).detach()
    began = clock.now()
    cuda.launch(5, device=0)
    cuda.launch(2, device=1)
    total.item()
    assert clock.now() - began == 2


def test_a_weights_gradient_is_on_its_device(cuda, clock):
    layer = torch.nn.Linear(2, 1).to("cuda")
    layer(torch.ones(2, device="cuda")).backward()
    cuda.launch(1)
    layer.weight.grad.norm().item()
    assert clock.now() == cuda.busy_until


def test_numpy_takes_only_what_is_on_the_host(cuda):
    values = torch.ones(2).cuda()
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        values.numpy()
    assert values.cpu().numpy().tolist() == [1, 1]


def test_a_copy_that_is_read_before_it_has_arrived_is_noted(cuda):
    values = torch.ones(1, device="cuda")
    cuda.launch(1)
    copy = values.to("cpu", non_blocking=True)
    copy.item()
    assert cuda.forbidden_calls.pop() == "a copy was read before it had arrived"
    cuda.wait()
    assert copy.item() == 1


def test_a_wait_looks_as_if_it_were_inside_torch(cuda, clock, monkeypatch):
    def look(seconds):
        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        outside_torch.extend(
            frame.f_code for frame in callers if not frame.f_globals["__name__"].startswith("torch.")
        )

    outside_torch = []
    values = torch.ones(1, device="cuda")
    monkeypatch.setattr(clock, "sleep", look)
    cuda.launch(1)
    values.item()
    assert outside_torch[0].co_filename == __file__


def test_a_progress_bars_loss_exposes_a_loader_that_the_gpu_would_hide(gpu):
    class Showing(Model):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("loss", loss, prog_bar=True, batch_size=BATCH_SIZE)
            return loss

    hidden = Fit(Model(forward=100), loader(20, 30))
    exposed = Fit(Showing(forward=100), loader(20, 30))
    assert hidden.summary.rank_zero.phases_ms["data"] == about(0)
    assert exposed.summary.rank_zero.phases_ms["data"] == about(30)


def test_a_launch_into_a_full_queue_waits_for_one_slot(cuda, clock):
    began = clock.now()
    for _ in range(QUEUE_SLOTS):
        cuda.launch(1)
    assert clock.now() == began
    cuda.launch(1)
    assert clock.now() == began + 1


def test_backward_gets_the_callers_context_and_autocast_on_the_device_of_the_loss(cuda):
    variable = contextvars.ContextVar("variable")
    variable.set("the caller's")
    seen = []

    def look(gradient):
        seen.extend([variable.get(), torch.is_autocast_enabled("cpu"), torch.cuda.current_device()])

    loss = torch.ones((), device="cuda:2", requires_grad=True) * 2
    loss.register_hook(look)
    with torch.autocast("cpu"):
        loss.backward()
    assert seen == ["the caller's", True, 2]


def test_a_dispatch_mode_sees_backward(cuda):
    weight = torch.ones(4, 4, device="cuda", requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        (weight @ weight).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 4**3


def test_backward_may_call_backward(cuda):
    weight = torch.full((), 3.0, device="cuda", requires_grad=True)
    checkpoint(torch.square, weight, use_reentrant=True).backward()
    assert weight.grad.item() == 6


def test_backwards_thread_keeps_no_tensor_alive(cuda):
    loss = torch.ones((), device="cuda", requires_grad=True) * 2
    loss.backward()
    reference = weakref.ref(loss)
    gc.disable()
    try:
        del loss
        assert reference() is None
    finally:
        gc.enable()


def test_a_collective_ends_when_the_slowest_device_arrives(cuda, clock):
    def on_rank(rank):
        began = clock.now()
        values = torch.ones(1, device="cuda")
        for slow_rank in (0, 1):
            cuda.launch(3 if rank == slow_rank else 1)
            dist.all_reduce(values)
        assert clock.now() == began
        assert values.item() == 4
        assert clock.now() == began + 6
        dist.barrier()

    Card(cuda).on_two_ranks(on_rank)


def test_work_between_unfinished_collectives_keeps_its_place(live_gpu):
    has_queued_both = multiprocessing.get_context("fork").Event()

    def on_rank(rank):
        card = Card(live_gpu)
        first = torch.ones(1, device="cuda")
        second = torch.ones(1, device="cuda")
        dist.barrier()
        if rank == 1:
            assert has_queued_both.wait(60)
        dist.all_reduce(first)
        after_first = card.mark_after(0)
        card.work(100 * (rank == 0))
        dist.all_reduce(second)
        after_second = card.mark_after(0)
        if rank == 0:
            has_queued_both.set()
        live_gpu.timeline().settle(block=True)
        live_gpu.collectives.await_all_values()
        assert not after_second.query()
        after_first.query()
        assert after_second.at - after_first.at > 50

    Card(live_gpu).on_two_ranks(on_rank)


def test_under_ddp_the_quick_ranks_card_waits_and_reads_as_busy(gpu):
    class Uneven(Model):
        def loss(self, batch):
            gpu.launch(0.3 * self.global_rank)
            return super().loss(batch)

    run = Fit(Uneven(forward=100), loader(20), strategy="ddp_fork", devices=2)
    assert [rank.backward_wait_ms for rank in run.summary.ranks] == [about(300), about(0)]
    assert (run.values("gpu0/util_pct"), run.values("gpu1/util_pct")) == ({80}, {81})


@pytest.mark.parametrize(("idle_s", "percent"), [(0, 100), (1 / 12, 50), (1 / 6, 0)])
def test_utilization_is_the_busy_share_of_the_last_sixth_of_a_second(gpu, driver, clock, idle_s, percent):
    driver.set_card(0, busy_util=100)
    gpu.launch(1)
    gpu.wait()
    clock.sleep(idle_s)
    gpu.show_time_to_driver()
    assert Card(gpu).utilization() == percent


def test_a_scripted_or_unused_card_reads_its_constant(gpu, driver):
    driver.set_card(0, util=33)
    gpu.launch(1)
    assert Card(gpu).utilization() == 33
    with torch.cuda.device(2):
        assert Card(gpu).utilization() == 82
