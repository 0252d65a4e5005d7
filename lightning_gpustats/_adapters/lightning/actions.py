"""Which label each action has that Lightning's loop names to its profiler.

A name looks like "[Strategy]DDPStrategy.backward". Time under no name that we know is labelled "other".
"""

from functools import partial

from lightning_gpustats._adapters.lightning.methods import CHECKPOINTER, MarkedMethods, home_of
from lightning_gpustats._adapters.lightning.namespaces import is_callback
from lightning_gpustats._adapters.lightning.spans import NOTHING, Reaction
from lightning_gpustats._core.moves import Move
from lightning_gpustats._core.run import Run
from lightning_gpustats._private_api.lightning import Trainer
from lightning_gpustats._records.labels import OTHER, PAUSES, RESTART, WARMUP
from lightning_gpustats._util.frames import LIGHTNING_PACKAGES
from lightning_gpustats._util.patch import Action

_FETCHES = ("train_dataloader_next", "val_next", "test_next", "predict_next")
_STRATEGY_HOOKS = {
    "training_step": "forward",
    "validation_step": "forward",
    "test_step": "forward",
    "predict_step": "forward",
    "backward": "backward",
}
_MODULE_HOOKS = {
    "transfer_batch_to_device": "transfer",
    "optimizer_step": "optimizer",  # The closure runs inside it, and takes its own labels there.
    "optimizer_zero_grad": "optimizer",
}
_IF_OVERRIDDEN = {"on_before_batch_transfer": "data", "on_after_batch_transfer": "forward"}
_HOMES_OF_EMPTY_HOOKS = ("callbacks.callback", "core.hooks", "core.module", "core.datamodule")


class Actions:
    def __init__(self, trainer: Trainer, run: Run, methods: MarkedMethods) -> None:
        self._trainer = trainer
        self._run = run
        self._tape = run.tape
        self._methods = methods
        self._has_batch_start = False

    def for_name(self, action: str) -> Reaction:
        """Returns what to do around this action. It is asked once for each name."""
        options = self._run.context.options
        owner, _, hook = action.rpartition(".")
        kind, _, name = owner.removeprefix("[").partition("]")
        start, stop, move = self._labelling(action, kind, name, hook) if options.times_phases else NOTHING
        is_first_hook = hook.endswith("_batch_start") and not self._has_batch_start and self._tape.is_in_step
        if options.times_batches and is_first_hook:
            self._has_batch_start = True
            start = _in_turn(self._run.begin_batch, start)
            move = None
        return Reaction(start, stop, move)

    def _labelling(self, action: str, kind: str, name: str, hook: str) -> Reaction:
        if hook in _FETCHES:
            return Reaction(self._begin_fetch, partial(self._tape.leave, "fetch"), Move("fetch", "data"))
        if action == "optimizer_step":  # Manual optimization names it so.
            return self._under("optimizer", action)
        if (kind, hook) == ("Strategy", "training_step") and (manual := self._methods.manual):
            start, stop, _ = self._under("forward", action)
            return Reaction(start, _in_turn(stop, manual.end_step))
        if kind == "Strategy" and hook not in ("batch_to_device", "on_train_batch_start"):
            # A name that we do not know may be a renamed step or backward, inside the optimizer's time.
            return self._under(_STRATEGY_HOOKS.get(hook, OTHER), action)
        if kind == "Callback":
            return self._of_callback(action, name, hook)
        if kind == "LightningModule":
            return self._of_module(self._trainer.lightning_module, action, name, hook)
        if kind == "LightningDataModule":
            return self._of_module(getattr(self._trainer, "datamodule", None), action, name, hook)
        return NOTHING

    def _begin_fetch(self) -> None:
        label = "data"
        if self._methods.has_restarted:  # The first batch waits for the workers to start.
            self._methods.has_restarted = False
            label = RESTART
        # Of a loader with no length, Lightning fetches the first batch during the restart itself.
        self._tape.enter(None if self._tape.label.endswith(RESTART) else label, "fetch")

    def _of_module(self, owner: object, action: str, name: str, hook: str) -> Reaction:
        if manual := self._methods.manual:
            # manual_backward has no name of its own, so the hooks around it stand for it.
            if hook == "on_before_backward":
                return Reaction(manual.begin_backward, None)
            if hook == "on_after_backward":
                return Reaction(None, manual.end_backward)
        if hook in _MODULE_HOOKS:
            return self._under(_MODULE_HOOKS[hook], action)
        if hook.startswith("on_") and _overrides(owner, hook):
            return self._under(_IF_OVERRIDDEN.get(hook, f"{OTHER}/{name}.{hook}"), action)
        return NOTHING

    def _of_callback(self, action: str, state_key: str, hook: str) -> Reaction:
        named = [callback for callback in self._trainer.callbacks if callback.state_key == state_key]
        callback = next((callback for callback in named if _overrides(callback, hook)), None)
        if callback is None or home_of(callback, hook).startswith("lightning_gpustats"):
            return NOTHING
        if is_callback(callback, "LearningRateFinder", "BatchSizeFinder"):
            return self._under(WARMUP, action)
        label = f"{OTHER}/{type(callback).__name__}"
        if not is_callback(callback, "Checkpoint"):
            return self._under(label, action)
        # Lightning's own seldom saves after a batch, so it costs no marks there until it does.
        is_stock = home_of(callback, hook).endswith("callbacks.model_checkpoint")
        return self._under(None if is_stock and hook == "on_train_batch_end" else label, CHECKPOINTER)

    def _under(self, label: str | None, key: str) -> Reaction:
        move = None if label in PAUSES else Move(key, label)
        return Reaction(partial(self._tape.enter, label, key), partial(self._tape.leave, key), move)


def _in_turn(first: Action | None, second: Action | None) -> Action | None:
    if first and second:
        return lambda: (first(), second())
    return first or second


def _overrides(owner: object, hook: str) -> bool:
    home = home_of(owner, hook)
    is_empty = home.startswith(LIGHTNING_PACKAGES) and home.endswith(_HOMES_OF_EMPTY_HOOKS)
    return hasattr(owner, hook) and not is_empty
