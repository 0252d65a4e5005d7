"""Tells the step clock where Lightning's loop is, from the names that the loop gives its profiler.

Time under no name that we know is labelled "other".
"""

from functools import partial

from lightning_gpustats._base.notices import Notices
from lightning_gpustats._base.patch import Action, After, Around
from lightning_gpustats._lightning.profiler import Edges, Listener
from lightning_gpustats._lightning.trainer import Trainer, is_callback
from lightning_gpustats._timing.clock import StepClock
from lightning_gpustats._timing.ledger import CHECKPOINT, FINE, OTHER, RESTART, VALIDATION, WARMUP

_FETCHES = ("train_dataloader_next", "val_next", "test_next", "predict_next")
_STRATEGY_HOOKS = {
    **dict.fromkeys(("training_step", "validation_step", "test_step", "predict_step"), "forward"),
    "backward": "backward",
}
# The closure runs inside optimizer_step, and takes its own labels there.
_MODULE_HOOKS = {
    "transfer_batch_to_device": "transfer",
    "optimizer_step": "optimizer",
    "optimizer_zero_grad": "optimizer",
}
_IF_OVERRIDDEN = {"on_before_batch_transfer": "data", "on_after_batch_transfer": "forward"}
_EMPTY_HOOK_HOMES = ("callbacks.callback", "core.hooks", "core.module", "core.datamodule")
_CHECKPOINTER = "checkpointer"


class Boundaries:
    """Installed once the loop starts, so that the Tuner's trial runs are never seen."""

    def __init__(
        self,
        trainer: Trainer,
        clock: StepClock,
        notices: Notices,
        *,
        phases: bool,
        batch_starts: bool,
        on_saved: Action,
        on_hooks_done: Action,
    ) -> None:
        self.interrupted = True
        """Set by validation, a checkpoint and an epoch's start, for the owner to clear."""
        self._trainer = trainer
        self._clock = clock
        self._notices = notices
        self._phases = phases
        self._batch_starts = batch_starts
        self._on_saved = on_saved
        self._on_hooks_done = on_hooks_done
        self._fetch_label = "data"
        self._batch_start_action: str | None = None
        self._shadows: list[Around | Listener] = []

    def install(self) -> None:
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        self._span(epoch_loop.val_loop, "run", VALIDATION, self._interrupt)
        self._around(trainer, "save_checkpoint", partial(self._clock.enter, "save", CHECKPOINT), self._saved)
        if self._phases:
            self._span(trainer.fit_loop, "setup_data", RESTART)
            self._span(epoch_loop, "on_run_start", RESTART, self._start_epoch)
            self._span(epoch_loop, "_broadcast_sigterm_tensor", "rank_wait")
            for logger in trainer.loggers:
                for method in ("log_metrics", "save"):
                    self._span(logger, method, f"{OTHER}/{type(logger).__name__}")
        if self._phases or self._batch_starts:
            self._shadows.append(Listener(trainer, self._edges, self._clock, self._notices))

    def remove(self) -> None:
        while self._shadows:
            self._shadows.pop().remove()

    def _around(self, owner: object, name: str, before: Action, after: After) -> None:
        if hasattr(owner, name):
            self._shadows.append(Around(owner, name, self._notices, before, after))

    def _span(self, owner: object, name: str, label: str, then: Action | None = None) -> None:
        def after(error: BaseException | None) -> None:
            self._clock.leave(name)
            if then:
                then()

        self._around(owner, name, partial(self._clock.enter, name, label), after)

    def _interrupt(self) -> None:
        self.interrupted = True

    def _start_epoch(self) -> None:
        self.interrupted = True
        self._fetch_label = RESTART  # The first batch waits for the workers to start.

    def _start_fetch(self) -> None:
        self._clock.enter("fetch", self._fetch_label)
        self._fetch_label = "data"

    def _saved(self, error: BaseException | None) -> None:
        self.interrupted = True
        if error is None and self._clock.label != WARMUP:  # The Tuner deletes the checkpoints that it writes.
            self._on_saved()
        # What ModelCheckpoint does next, such as deleting an older file, is the checkpoint's too.
        if not self._clock.is_inside(_CHECKPOINTER):
            self._clock.leave("save")

    def _edges(self, action: str) -> Edges:
        owner, _, hook = action.rpartition(".")
        kind, _, name = owner[1:].partition("]")
        edges = self._phase_edges(action, kind, name, hook) if self._phases else Edges()
        if self._batch_starts and hook.endswith("_batch_start") and self._starts_batch(action):
            return Edges(partial(_both, self._clock.start_batch, edges.start), edges.stop)
        if (kind, hook) == ("LightningModule", "on_train_batch_end"):
            done = self._on_hooks_done
            return Edges(edges.start, partial(_both, edges.stop, done) if edges.stop else done)
        return edges

    def _starts_batch(self, action: str) -> bool:
        """Whether this is the first of the hooks before a step."""
        if self._batch_start_action is None and self._clock.label != VALIDATION:
            self._batch_start_action = action
        return action == self._batch_start_action

    def _phase_edges(self, action: str, kind: str, name: str, hook: str) -> Edges:
        module = self._trainer.lightning_module
        if hook in _FETCHES:
            return Edges(self._start_fetch, partial(self._clock.leave, "fetch"))
        if action == "optimizer_step":  # Manual optimization names it so.
            return self._frame(action, "optimizer")
        if kind == "Strategy" and hook not in ("batch_to_device", "on_train_batch_start"):
            # A name that we do not know may be a renamed step or backward, inside the optimizer's frame.
            return self._frame(action, _STRATEGY_HOOKS.get(hook, OTHER))
        if kind == "Callback":
            return self._callback_edges(action, name, hook)
        if kind not in ("LightningModule", "LightningDataModule"):
            return Edges()
        if not module.automatic_optimization and hook in ("on_before_backward", "on_after_backward"):
            edges = self._frame("backward", "backward")  # manual_backward has no name of its own.
            return edges._replace(stop=None) if hook == "on_before_backward" else edges._replace(start=None)
        if hook in _MODULE_HOOKS:
            return self._frame(action, _MODULE_HOOKS[hook])
        owner = module if kind == "LightningModule" else getattr(self._trainer, "datamodule", None)
        if hook.startswith("on_") and _overrides(owner, hook):
            return self._frame(action, _IF_OVERRIDDEN.get(hook, f"{OTHER}/{name}.{hook}"))
        return Edges()

    def _callback_edges(self, action: str, state_key: str, hook: str) -> Edges:
        callbacks = self._trainer.callbacks
        callback = next((c for c in callbacks if c.state_key == state_key and _overrides(c, hook)), None)
        if callback is None or _home(callback, hook).startswith("lightning_gpustats"):
            return Edges()
        if is_callback(callback, "LearningRateFinder", "BatchSizeFinder"):
            return self._frame(action, WARMUP)
        if hook == "on_train_batch_end" and _home(callback, hook).endswith("callbacks.model_checkpoint"):
            return self._frame(_CHECKPOINTER, None)  # It seldom saves, so it costs no marks until it does.
        if is_callback(callback, "Checkpoint"):
            return self._frame(action, CHECKPOINT)
        return self._frame(action, f"{OTHER}/{type(callback).__name__}")

    def _frame(self, key: str, label: str | None) -> Edges:
        return Edges(partial(self._clock.enter, key, label), partial(self._clock.leave, key), label in FINE)


def _both(first: Action, second: Action | None) -> None:
    first()
    if second:
        second()


def _home(owner: object, hook: str) -> str:
    return getattr(getattr(owner, hook, None), "__module__", None) or ""


def _overrides(owner: object, hook: str) -> bool:
    home = _home(owner, hook)
    is_lightnings = home.startswith(("lightning.", "pytorch_lightning."))
    return hasattr(owner, hook) and not (is_lightnings and home.endswith(_EMPTY_HOOK_HOMES))
