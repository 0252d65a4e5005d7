"""Starts to observe a loop under `lightning-gpustats run`, once the process is seen to train.

Every process that imports torch loads this, so it imports little. The signs are a backward, or a pass over
a DataLoader once an optimizer has been made.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from traceback import walk_stack
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader, get_worker_info

from lightning_gpustats._adapters import runs_of_process
from lightning_gpustats._private_api import dynamo, tensors, tracing
from lightning_gpustats._private_api.access import Site
from lightning_gpustats._util.notices import Notices
from lightning_gpustats._util.patch import Patch, SelfAwarePatch

_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer", "transformers.trainer")
_patches = ExitStack()
_starting = threading.Lock()


def arm() -> None:
    """Installs the stand-ins that wait for a loop's start.

    The stand-ins stay, since the program may train again, on another thread or in a fork.
    """
    disarm()
    if site := tensors.backward_site():
        _stand_in_front_of(site, lambda: True)
    _stand_in_front_of(Site(DataLoader, "__iter__"), _may_feed_training)


def disarm() -> None:
    _patches.close()


def _after_fork() -> None:
    global _starting
    _starting = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _stand_in_front_of(site: Site, is_a_sign: Callable[[], bool]) -> None:
    def stand_in_for(patch: Patch) -> Callable[..., Any]:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return patch.original(*args, **kwargs)
            # Another library's wrapper around this one must not be called twice.
            may_call_again = patch.is_outermost
            if not (_start_if(is_a_sign) and may_call_again):
                return patch.original(*args, **kwargs)
            return getattr(*site)(*args, **kwargs)  # Now through the run's own stand-in.

        dynamo.never_compile(stand_in.__code__)
        return stand_in

    dynamo.never_compile(_start_if.__code__)
    _patches.callback(SelfAwarePatch(*site, stand_in_for).remove)


def _start_if(is_a_sign: Callable[[], bool]) -> bool:
    """Tells whether it has started a run, which now hears the call."""
    if runs_of_process.under_way and not runs_of_process.has_moved_here():
        return False
    switch_compiler = dynamo.compiler_switch()
    if switch_compiler is None or not _starting.acquire(blocking=False):
        return False
    compiler = switch_compiler(None)
    has_started = False
    refusal = None
    try:
        with Notices().guard("starting the monitor"):
            if is_a_sign() and _is_a_loop_of_the_users():
                from lightning_gpustats._adapters.loop import everywhere

                refusal = everywhere.start()
                has_started = True
    finally:
        switch_compiler(compiler)
        _starting.release()
    if refusal:
        raise refusal
    return has_started


def _may_feed_training() -> bool:
    # Another thread may only load for the one that trains, and the main one may only look at a batch.
    if runs_of_process.under_way or threading.current_thread() is not threading.main_thread():
        return False
    kinds = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return torch.is_grad_enabled() and any(map(tensors.has_had_an_instance, kinds))


def _is_a_loop_of_the_users() -> bool:
    if get_worker_info() is not None or tracing.is_tracing_or_transforming():
        return False
    if any(frame.f_globals.get("__name__") in _TRAINERS for frame, _ in walk_stack(sys._getframe())):
        runs_of_process.on_declined("its Trainer had fast_dev_run, barebones or log_every_n_steps=0")
        return False
    return True
