"""Time is the model's own work only where that was seen."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.helpers import (
    Fit,
    Model,
    SlowBackward,
    device_work,
    host_work,
    loader,
    torch_work,
    wait_for_device,
)
from tests.planted import assert_names


def log_gradient(*gradients):
    torch_work(30)  # logging


def with_a_custom_function(loss):
    return SlowBackward.apply(loss, 30)


def with_a_tensors_hook(loss):
    loss.register_hook(log_gradient)
    return loss


def with_a_librarys_hook(loss):
    source = compile("lambda gradient: log_gradient(gradient)", "/site-packages/logger/watch.py", "eval")
    loss.register_hook(eval(source, {"__name__": "logger.watch", "log_gradient": log_gradient}))
    return loss


def with_a_modules_hook(loss):
    layer = torch.nn.Tanh()
    layer.register_full_backward_hook(log_gradient)
    return layer(loss)


class Wrapped(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
        torch_work(30)
        with torch._C._DisableTorchDispatch():
            return operator(*arguments, **keywords or {})


def with_a_tensor_subclass(loss):
    return loss * torch.Tensor._make_subclass(Wrapped, torch.ones(()))


def with_recomputation(loss):
    return checkpoint(lambda value: torch_work(30) or value.exp(), loss, use_reentrant=False)


def fit_through(wrap):
    class Wrapping(Model):
        def loss(self, batch):
            torch_work(20)
            return wrap(super().loss(batch))

    return Fit(Wrapping(), loader(60)).summary


@pytest.mark.parametrize("wrap", [with_a_tensors_hook, with_a_librarys_hook, with_a_modules_hook])
def test_a_gradient_hook_that_uses_torch_is_not_called_the_models_work(sampled, wrap):
    summary = fit_through(wrap)
    assert summary.verdict.startswith("not enough to tell: operations in backward's hooks took 60%")
    assert_names(summary.seen_where, log_gradient, "logging")


@pytest.mark.parametrize("wrap", [with_a_custom_function, with_a_tensor_subclass, with_recomputation])
def test_other_python_inside_backward_is(sampled, wrap):
    assert fit_through(wrap).verdict == "no bottleneck found"


def with_compressed_activations(loss):
    def unpack(saved):
        torch_work(30)
        return saved.float()

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, unpack):
        return loss * loss


def with_an_optimizer_in_backward(loss):
    class Updating(torch.optim.SGD):
        def step(self):
            torch_work(30)

    weight = torch.ones((), requires_grad=True)
    optimizer = Updating([weight], lr=0.1)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    return loss * weight


@pytest.mark.parametrize("wrap", [with_compressed_activations, with_an_optimizer_in_backward])
def test_a_hook_that_does_the_models_work_is_no_loss(sampled, wrap):
    summary = fit_through(wrap)
    assert summary.steps == 60
    assert (summary.findings, summary.account.losses) == ((), ())


def fit_without_readings(forward, steps=60):
    class Launching(Model):
        def loss(self, batch):
            forward()
            return super().loss(batch)

    return Fit(Launching(backward=6, optimizer=2), loader(steps), log_every_n_steps=50).summary


def test_a_phase_that_ends_with_a_long_kernel_may_have_idled_before_it(cuda):
    def forward():
        for _ in range(20):
            device_work(0.1)
            wait_for_device()
            host_work(1)
        device_work(4)

    assert fit_without_readings(forward).verdict.startswith("not enough to tell: the GPU may have idled")


def test_work_that_is_queued_well_ahead_needs_no_readings(cuda):
    def forward():
        for _ in range(20):
            device_work(1)
            host_work(0.1)

    assert fit_without_readings(forward).verdict == "no bottleneck found"


def test_the_first_steps_do_not_vouch_for_the_later_ones(cuda):
    steps = itertools.count()

    def forward():
        if next(steps) < 250:
            device_work(20)
        else:
            wait_for_device()
            host_work(18)
            device_work(2)

    assert fit_without_readings(forward, steps=600).verdict != "no bottleneck found"
