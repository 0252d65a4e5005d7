"""Finds backward, the optimizer, validations and saves, without marks in the user's loop."""

import functools
from typing import Any

import torch

from lightning_gpustats._adapters.hooks import (
    Args,
    Hooks,
    Keywords,
    builds_a_graph,
    closure_in,
    is_backward,
    is_own_step_hook,
)
from lightning_gpustats._adapters.loop.tracker import Tracker
from lightning_gpustats._private_api import tensors
from lightning_gpustats._private_api.access import Site

_GRADIENT_SWITCHES = (torch.no_grad, torch.inference_mode, torch.set_grad_enabled)


def install(hooks: Hooks) -> None:
    """Installs the hooks. The listener of `hooks` is a Tracker, or a LoopObserver with the same methods."""
    hooks.hear_optimizers(functools.partial(_begin_optimizer, hooks), _end_optimizer)
    # A step that the scaler skips calls no hook of the optimizer's.
    hooks.wrap(Site(torch.amp.GradScaler, "step"), _begin_scaled_step, _end_scaled_step)
    hooks.wrap(tensors.backward_site(), _begin_backward, _end_backward)
    hooks.wrap(Site(torch.nn.Module, "train"), before=_note_mode)
    for switch in _GRADIENT_SWITCHES:
        hooks.wrap(Site(switch, "__enter__"), before=_enter_switch)
        hooks.wrap(Site(switch, "__exit__"), after=_leave_switch)
    hooks.wrap(tensors.save_site(), after=_end_save)


def mark_as_phase(hooks: Hooks, site: Site, phase: str) -> None:
    hooks.wrap(site, lambda tracker, args, kwargs: tracker.begin_phase(phase), _end_phase)


def _begin_optimizer(hooks: Hooks, tracker: Tracker, args: Args, kwargs: Keywords) -> Any:
    """Gives the step's new arguments, or None. `args` begins with the optimizer."""
    tracker.begin_optimizer()
    closure = closure_in(args, kwargs)
    if closure is None:
        return None
    if not _does_only_torch_see_closure(args[0]):
        tracker.expect_closure()
        return None
    timed = hooks.around(
        lambda tracker, *_: tracker.begin_closure(), lambda tracker, *_: tracker.end_closure()
    )
    return args[:1], {"closure": functools.partial(timed, closure)}


def _does_only_torch_see_closure(optimizer: object) -> bool:
    """Tells whether this is torch's LBFGS, which works between its closure's calls, with no hook but ours."""
    step_hooks = tensors.step_hooks_of(optimizer) if type(optimizer) is torch.optim.LBFGS else None
    return step_hooks is not None and all(map(is_own_step_hook, step_hooks))


def _end_optimizer(tracker: Tracker, args: Args, kwargs: Keywords, has_returned: bool) -> None:
    tracker.end_optimizer(args[0])


def _begin_scaled_step(tracker: Tracker, args: Args, kwargs: Keywords) -> None:
    tracker.begin_optimizer()


def _end_scaled_step(tracker: Tracker, args: Args, kwargs: Keywords, has_returned: bool) -> None:
    tracker.end_optimizer(kwargs.get("optimizer") or args[1])


def _begin_backward(tracker: Tracker, args: Args, kwargs: Keywords) -> None:
    if is_backward(kwargs) or not builds_a_graph(args):
        tracker.begin_backward(args[0], fills_gradients=is_backward(kwargs))


def _end_backward(tracker: Tracker, args: Args, kwargs: Keywords, has_returned: bool) -> None:
    if is_backward(kwargs) or not builds_a_graph(args):
        tracker.end_backward()


def _note_mode(tracker: Tracker, args: Args, kwargs: Keywords) -> None:
    tracker.set_mode(is_training=kwargs.get("mode", all(args[1:])))


def _enter_switch(tracker: Tracker, args: Args, kwargs: Keywords) -> None:
    switch = args[0]
    if isinstance(switch, torch.set_grad_enabled):  # It has switched already, as it was made.
        turns_off = switch.prev and not switch.mode
    else:
        turns_off = torch.is_grad_enabled() and getattr(switch, "mode", True)
    if turns_off:
        tracker.begin_no_grad(id(switch))


def _leave_switch(tracker: Tracker, args: Args, kwargs: Keywords, has_returned: bool) -> None:
    tracker.end_no_grad(id(args[0]))


def _end_save(tracker: Tracker, args: Args, kwargs: Keywords, has_returned: bool) -> None:
    if has_returned:
        tracker.after_torch_save()


def _end_phase(tracker: Tracker, args: Args, kwargs: Keywords, has_returned: bool) -> None:
    tracker.end_phase(has_returned)
