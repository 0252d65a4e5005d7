"""Under `watch`, forward is the work that a backward follows, wherever in the loop it lies."""

import gc

import pytest
import torch

from lightning_gpustats import watch
from tests.adapters.own_loop import Net, Training, phases
from tests.helpers import about, device_work, host_work, loader, wait_for_device

USUAL = {"forward": 20, "backward": 40, "optimizer": 10}
REAL_FREEZE_COUNT = gc.get_freeze_count


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_fetch_between_forward_and_backward(gpu, accumulate):
    training = Training()
    with watch() as monitor:
        batches = iter(monitor.batches(loader(200)))
        batch = next(batches)
        for _ in range(20):
            for _ in range(accumulate):
                loss = training.model(batch)
                batch = next(batches)
                loss.backward()
            training.optimizer.step()
            wait_for_device()
    assert monitor.summary.steps == 20
    # A step ends at a fetch, so the last one lacks a forward.
    expected = {"forward": about(20 * accumulate), "backward": 40 * accumulate, "optimizer": 10}
    assert phases(monitor) == expected


def train_on_sums(training, batches, summed):
    losses = []
    for batch in batches:
        losses.append(training.model(batch))
        if len(losses) == summed:
            torch.stack(losses).sum().backward()
            training.optimizer.step()
            losses.clear()
            wait_for_device()


@pytest.mark.parametrize("device", ["clock", "gpu"])
@pytest.mark.parametrize(("summed", "epochs"), [(2, 1), (4, 1), (4, 30), (40, 1)])
def test_losses_that_are_summed_for_one_backward(request, device, summed, epochs):
    request.getfixturevalue(device)
    training = Training()
    data = loader(30 * summed // epochs)
    with watch() as monitor:
        for _ in range(epochs):
            train_on_sums(training, monitor.batches(data), summed)
    assert monitor.summary.steps == 30
    assert phases(monitor) == {"forward": 20 * summed, "backward": 40 * summed, "optimizer": 10}


def test_every_batch_of_a_sum_has_its_wait_for_data(clock):
    def slowly(batches):
        for batch in batches:
            host_work(50)
            yield batch

    with watch() as monitor:
        train_on_sums(Training(), monitor.batches(slowly(loader(280))), summed=4)
    assert phases(monitor) == {"data": 200, "forward": 80, "backward": 160, "optimizer": 10}
    assert [finding.code for finding in monitor.summary.findings] == ["input_bound"]


def test_an_unnamed_validation_with_gradients_is_not_part_of_a_sum(clock):
    training = Training()
    data = loader(20)
    with watch(modules=False) as monitor:
        for _ in range(6):
            train_on_sums(training, monitor.batches(data), summed=4)
            for batch in monitor.batches(loader(5)):
                training.model(batch)
    assert phases(monitor)["forward"] == 80


@pytest.mark.parametrize("is_same_loader", [True, False])
def test_an_evaluation_with_gradients_on_what_looks_like_the_training_data(clock, is_same_loader):
    def batches():
        return monitor.batches(data if is_same_loader else (batch for batch in data))

    training = Training()
    data = loader(20)
    with watch(modules=False) as monitor:
        for _ in range(6):
            train_on_sums(training, batches(), summed=4)
            training.model.eval()
            for batch in batches():
                training.model(batch)
            training.model.train()
    assert phases(monitor)["forward"] == 80


def test_a_sum_beside_a_teacher_that_is_put_in_eval_mode_for_each_batch(clock):
    def with_teacher(batches):
        for batch in batches:
            teacher.eval()
            yield batch

    teacher = torch.nn.Linear(1, 1)
    with watch(modules=False) as monitor:
        train_on_sums(Training(), with_teacher(monitor.batches(loader(120))), summed=4)
    assert phases(monitor)["forward"] == 80


def test_a_fetch_between_forward_and_backward_is_no_sum(clock):
    training = Training()
    with watch(modules=False) as monitor:
        batches = iter(monitor.batches(loader(200)))
        batch = next(batches)
        for step in range(60):
            loss = training.model(batch)
            batch = next(batches)
            loss.backward()
            training.optimizer.step()
            for _ in range(20 if step % 20 == 10 else 0):
                training.model(next(batches))
    assert phases(monitor)["forward"] < 22


def test_a_batch_whose_loss_is_dropped_is_not_forward(clock):
    training = Training()
    with watch(modules=False) as monitor:
        for index, batch in enumerate(monitor.batches(loader(60))):
            if index % 2:
                training.step(batch)
            else:
                training.model(batch)
    assert phases(monitor) == USUAL | {"other": 20}


SWITCHES = [torch.no_grad, torch.inference_mode, lambda: torch.set_grad_enabled(False)]


@pytest.mark.parametrize("switch", SWITCHES)
def test_an_unnamed_validation_without_gradients_is_not_forward(gpu, switch):
    training = Training()
    with watch(modules=False) as monitor:
        for step, batch in enumerate(monitor.batches(loader(63))):
            if step % 20 == 10:
                with switch():
                    device_work(600)
            training.step(batch)
    assert phases(monitor) == USUAL | {"other": 30}
    assert monitor.summary.findings == ()


@pytest.mark.parametrize(("every", "billed"), [(1, {"forward": 30}), (2, {"other": 10}), (3, {"other": 10})])
def test_work_without_gradients_is_forward_only_where_every_batch_has_it(gpu, every, billed):
    training = Training()
    with watch(modules=False) as monitor:
        for step, batch in enumerate(monitor.batches(loader(63))):
            if step % every == 0:
                with torch.no_grad():
                    device_work(10 * every)
            training.step(batch)
    assert phases(monitor) == USUAL | billed


def test_gradients_taken_by_autograd_grad_are_a_backward(gpu):
    model = Net()
    with watch() as monitor:
        for batch in monitor.batches(loader(10)):
            torch.autograd.grad(model(batch), list(model.parameters()))
            wait_for_device()
    assert (monitor.summary.steps, phases(monitor)) == (10, {"forward": 20, "backward": 40})


def test_a_gradient_penalty_is_part_of_forward(gpu):
    training = Training()
    with watch() as monitor:
        for batch in monitor.batches(loader(10)):
            torch.autograd.grad(training.model(batch), training.model.weight, create_graph=True)
            training.step(batch)
    assert phases(monitor) == USUAL | {"forward": 80}


@pytest.fixture
def freeze(monkeypatch):
    """As a user does it, where the monitor can tell. `fresh_heap` keeps its own freezing from the monitor."""
    monkeypatch.setattr(gc, "get_freeze_count", REAL_FREEZE_COUNT)
    return gc.freeze


def test_accumulation_is_found_after_gc_freeze(clock, freeze):
    training = Training()
    freeze()
    with watch() as monitor:
        for index, batch in enumerate(monitor.batches(loader(40))):
            training.model(batch).backward()
            if index % 4 == 3:
                training.optimizer.step()
    assert (monitor.summary.steps, phases(monitor)["backward"]) == (10, 160)


def test_updates_by_hand_are_steps_after_gc_freeze(clock, freeze):
    model = Net()
    freeze()
    with watch() as monitor:
        for batch in monitor.batches(loader(10)):
            model(batch).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.01 * weight.grad
    assert monitor.summary.steps == 10


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("through_data", [False, True])
def test_updates_by_hand_are_steps_beside_an_optimizer_that_is_never_used(clock, through_data, accumulate):
    training = Training()
    with watch() as monitor:
        for number, batch in enumerate(monitor.batches(loader(10 * accumulate)), 1):
            training.model(batch).backward()
            if number % accumulate:
                continue
            with torch.no_grad():
                for weight in training.model.parameters():
                    (weight.data if through_data else weight).sub_(0.01 * weight.grad)
            training.model.zero_grad()
    assert (monitor.summary.steps, phases(monitor)["backward"]) == (10, 40 * accumulate)


def test_a_weight_that_is_clamped_in_every_batch_makes_no_step(clock):
    training = Training()
    with watch() as monitor:
        for number, batch in enumerate(monitor.batches(loader(40)), 1):
            training.model(batch).backward()
            with torch.no_grad():
                training.model.bias.clamp_(-9, 9)
            if number % 4 == 0:
                training.optimizer.step()
    assert monitor.summary.steps == 10


def test_weights_can_still_be_swapped_before_the_first_step(clock, request):
    torch.__future__.set_swap_module_params_on_conversion(True)
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    training = Training()
    with watch(modules=False) as monitor:
        for batch in monitor.batches(loader(2)):
            training.model(batch).backward()
        training.model.double()
    assert training.model.weight.dtype == torch.float64


def test_replays_are_steps_where_the_graph_was_captured_inside_the_loop(gpu):
    training = Training()
    with watch() as monitor:
        for step, batch in enumerate(monitor.batches(loader(30))):
            if step < 4:
                gpu.capturing = step == 3
                training.model(batch).backward()
                training.optimizer.step()
                gpu.capturing = False
            if step >= 3:
                device_work(70)
        for _ in monitor.batches(loader(5)):
            pass
        wait_for_device()
    assert (monitor.summary.steps, monitor.summary.rank_zero.step_ms) == (30, about(70))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_can_still_compile_a_block_without_gradients(clock):
    def halve(values):
        with torch.no_grad():
            return values / 2

    with watch():
        assert torch.jit.script(halve)(torch.ones(1, requires_grad=True)).requires_grad is False
