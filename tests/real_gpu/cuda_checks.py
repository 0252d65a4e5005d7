"""The ways in which CUDA is harsh, as checks that both a real card and the stand-in must pass.

Where a card fails one, mend the check and the stand-in together.

No check times anything, so a busy machine cannot fail one. A call has waited if brief work before it is done
when it returns, and has not if very long work is still running. Each call is first made once on an idle
device, since loading a kernel or getting pinned memory may wait too.
"""

import faulthandler
import multiprocessing
import os
import resource
import signal
import tempfile
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.helpers import wait_until
from tests.real_gpu.card import LIMIT_S, PASSED, Child, stderr_in

BRIEF_S = 0.03
VERY_LONG_S = 60
ABORTED = f"exit code {-signal.SIGABRT}"
CHECKS = {}
NEEDING_TWO_CARDS = set()
NEEDING_COMPUTED_VALUES = set()


def check(function):
    CHECKS[function.__name__] = function
    return function


def check_on_two_cards(function):
    NEEDING_TWO_CARDS.add(function.__name__)
    return check(function)


def check_with_computed_values(function):
    NEEDING_COMPUTED_VALUES.add(function.__name__)
    return check(function)


def freed_in_a_child(objects):
    """How a forked child ends that frees these objects."""

    def free():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with stderr_in(os.devnull):
            objects.clear()

    return Child(free).outcome()


def assert_all_wait(card, calls):
    for name, call in calls.items():
        call()
        mark = card.mark_after(BRIEF_S)
        call()
        assert mark.query(), f"{name} did not wait"


def assert_none_waits(card, calls):
    card.work(0)
    for call in calls.values():
        call()
    torch.cuda.synchronize()
    mark = card.mark_after(VERY_LONG_S)
    for name, call in calls.items():
        call()
        assert not mark.query(), f"{name} waited"


@check
def an_event_belongs_to_the_device_that_first_recorded_it(card):
    event = torch.cuda.Event()
    assert event.device is None
    event.record()
    assert event.device == torch.device("cuda", 0)


@check_on_two_cards
def recording_an_event_makes_a_context(card):
    torch.cuda.set_device(1)
    card.mark_after(0)
    assert not card.has_context(0)
    torch.cuda.Event().record(torch.cuda.current_stream(0))
    assert card.has_context(0)


@check_on_two_cards
def events_of_two_devices_do_not_mix(card):
    first = card.mark_after(0)
    with torch.cuda.device(1):
        second = card.mark_after(0)
    first.synchronize()
    second.synchronize()
    with pytest.raises(RuntimeError):
        first.elapsed_time(second)
    with pytest.raises(RuntimeError):  # Its words differ between releases of torch.
        first.record(torch.cuda.current_stream(1))


@check_on_two_cards
def each_device_has_its_own_timeline(card):
    card.mark_after(0).synchronize()
    with torch.cuda.device(1):
        busy = card.mark_after(VERY_LONG_S)
    card.mark_after(0).synchronize()
    assert not busy.query()


@check
def a_recorded_event_ends_a_forked_child_that_frees_it(card):
    assert freed_in_a_child([card.mark_after(0)]) == ABORTED
    assert freed_in_a_child([torch.cuda.Event()]) == PASSED


@check
def a_non_blocking_copy_to_the_host_ends_a_forked_child_that_frees_it(card):
    values = torch.ones(4, device="cuda")
    copies = [values.to("cpu", non_blocking=True)]
    torch.cuda.synchronize()
    assert freed_in_a_child(copies) == ABORTED
    assert freed_in_a_child([values.cpu()]) == PASSED


@check_with_computed_values
def after_an_error_each_recorded_event_warns_as_it_is_freed(card):
    events = [card.mark_after(0) for _ in range(5)]
    events.append(torch.cuda.Event())
    with pytest.raises(RuntimeError, match="device-side assert"):
        card.trip_an_assert()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "stderr")
        with stderr_in(log):
            events.clear()
        assert log.read_text().count("~CUDAEvent") == 5


@check
def reads_wait_for_the_stream(card):
    values = torch.arange(4, device="cuda") * 2
    total = values.sum()
    mask = values > 2
    calls = {
        "item": total.item,
        "a truth test": lambda: bool(total),
        "float": lambda: float(total),
        "formatting": lambda: f"{total}",
        "tolist": values.tolist,
        "nonzero": values.nonzero,
        "unique": lambda: torch.unique(values),
        "a boolean mask": lambda: values[mask],
        "cpu": values.cpu,
    }
    assert_all_wait(card, calls)


@check
def pageable_copies_wait_for_the_stream(card):
    large = torch.empty(2**24 if card.is_real else 1)  # The driver stages a small one, and returns.
    target = large.to("cuda")
    calls = {
        "to": lambda: torch.ones(1).to("cuda"),
        "a large non_blocking copy": lambda: large.to("cuda", non_blocking=True),
        "copy_": lambda: target.copy_(large),
        "torch.tensor": lambda: torch.tensor(1.0, device=target.device),
    }
    assert_all_wait(card, calls)


@check
def operators_pinned_copies_and_reads_on_the_host_do_not_wait(card):
    layer = torch.nn.Linear(2, 2).to("cuda")
    optimizer = torch.optim.Adam(layer.parameters())
    pinned = torch.ones(2).pin_memory()
    values = pinned.to("cuda")
    calls = {
        "a pinned copy": lambda: pinned.to("cuda", non_blocking=True),
        "a move to where it is": lambda: values.to(layer.weight.device),
        "forward and backward": lambda: layer(values).sum().backward(),
        "Adam's step count": optimizer.step,
        "the DataLoader's seed": lambda: list(DataLoader(range(4), shuffle=True)),
        "a host tensor's item": lambda: (torch.ones(2) * 2).sum().item(),
    }
    assert_none_waits(card, calls)


@check
def a_hundred_launches_fit_in_the_queue(card):
    assert_none_waits(card, {"launching": lambda: [card.work(0) for _ in range(100)]})


@check
def a_full_queue_blocks_the_host(card):
    mark = card.mark_after(0.3)
    for _ in range(5000):
        card.work(0)
    assert mark.query()


@check
def backward_runs_on_another_thread_while_the_caller_blocks(card):
    seen = []

    def look(gradient):
        seen.append((threading.get_ident() == caller, torch.is_grad_enabled()))

    caller = threading.get_ident()
    weight = torch.ones(1, device="cuda", requires_grad=True)
    for create_graph in (False, True):
        hidden = weight * 2
        hidden.register_hook(look)
        torch.autograd.grad(hidden.sum(), weight, create_graph=create_graph)
    assert seen == [(False, False), (False, True)]


@check
def an_error_in_backward_reaches_the_caller(card):
    hidden = torch.ones(1, device="cuda", requires_grad=True) * 2
    hidden.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        hidden.sum().backward()


@check
def utilization_follows_the_work(card):
    card.mark_after(0).synchronize()
    wait_until(lambda: card.utilization() <= 10)
    mark = card.mark_after(VERY_LONG_S)
    wait_until(lambda: card.utilization() >= 75)
    assert not mark.query()


def connected_ranks():
    """A tensor of ones, once NCCL's first collective, which blocks while it connects, is over."""
    values = torch.full((1,), 0.5, device="cuda")
    dist.all_reduce(values)
    assert values.item() == 1
    return values


@check_on_two_cards
def a_collective_returns_at_once_and_keeps_the_card_busy(card):
    has_looked = multiprocessing.get_context("fork").Event()

    def on_rank(rank):
        card.work(0)
        values = connected_ranks()
        if rank == 0:
            wait_until(lambda: card.utilization() <= 10)
            dist.all_reduce(values)
            mark = card.mark_after(0)
            wait_until(lambda: card.utilization() >= 75)
            assert not mark.query()
            has_looked.set()
        else:
            assert has_looked.wait(LIMIT_S / 2)
            dist.all_reduce(values)
        assert values.item() == 2
        dist.barrier()

    card.on_two_ranks(on_rank)


@check_on_two_cards
def a_collective_waits_for_the_slowest_ranks_device(card):
    slow_rank_goes_on = multiprocessing.get_context("fork").Event()
    has_looked = multiprocessing.get_context("fork").Event()

    def on_rank(rank):
        card.work(0)
        values = connected_ranks()
        card.work(VERY_LONG_S * rank)
        dist.all_reduce(values)
        mark = card.mark_after(0)
        if rank == 0:
            assert slow_rank_goes_on.wait(LIMIT_S / 2)
            wait_until(lambda: card.utilization() >= 75)
            assert not mark.query()
            has_looked.set()
        else:
            slow_rank_goes_on.set()
            assert has_looked.wait(LIMIT_S / 2)

    card.on_two_ranks(on_rank)
