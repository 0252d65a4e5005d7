"""Learns of the error that ends a run, where Lightning's on_exception is too early or never comes."""

from lightning_gpustats._base.notices import Notices
from lightning_gpustats._base.patch import Action, After, Around, Shadow
from lightning_gpustats._lightning.trainer import Trainer


def when_the_loop_ends(trainer: Trainer, notices: Notices, then: After) -> Shadow:
    """The workers of ddp_spawn and ddp_fork get no on_exception."""
    return Around(trainer, "_run_stage", notices, lambda: None, then)


def when_callbacks_have_heard(trainer: Trainer, notices: Notices, then: Action) -> Shadow:
    """From on_exception. A callback after ours may yet save a checkpoint; the strategy is told last."""
    return Around(trainer.strategy, "on_exception", notices, then, lambda _: None)
