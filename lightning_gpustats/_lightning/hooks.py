"""Tells the timer where Lightning's loop is, mostly from the names that the loop gives its profiler.

Time under no name that we know is labelled "other".
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_gpustats._base import passive
from lightning_gpustats._base.patch import Action, After, MethodWrapper, Patch, around
from lightning_gpustats._lightning.namespaces import is_callback
from lightning_gpustats._lightning.profiler import Listener, OnStartStop
from lightning_gpustats._lightning.trainer import Trainer
from lightning_gpustats._records.phases import CHECKPOINT, OTHER, RESTART, VALIDATION, WARMUP
from lightning_gpustats._run.run import Run
from lightning_gpustats._timing.backward import mark_the_wait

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
_LIGHTNING = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


class PhaseHooks:
    """Installed once the loop starts, so that the Tuner's trial runs are never seen."""

    def __init__(self, trainer: Trainer, run: Run, on_hooks_done: Action) -> None:
        self._trainer, self._run, self._timer = trainer, run, run.timer
        self._options = run.context.options
        self._guard = run.notices.guard("the monitor")
        self._on_hooks_done = on_hooks_done
        self._casts = not _home(trainer.precision_plugin, "convert_input").endswith("precision.precision")
        self._fetch_label = "data"
        self._batch_start_action: str | None = None
        self._patches: list[Patch] = []
        self._converter: Patch | None = None
        self._listener: Listener | None = None

    def install(self) -> None:
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        self._span(epoch_loop.val_loop, "run", VALIDATION)
        self._around(trainer, "save_checkpoint", partial(self._timer.enter, CHECKPOINT, "save"), self._saved)
        if self._options.times_phases:
            self._timer.marks_all_users_code = True
            self._span(trainer.fit_loop, "setup_data", RESTART)
            self._span(epoch_loop, "on_run_start", RESTART, self._restarted)
            self._span(epoch_loop.val_loop, "reset", RESTART, self._restarted)
            self._span(epoch_loop, "_broadcast_sigterm_tensor", "rank_wait")
            self._converter = self._wrap(trainer.precision_plugin, "convert_input", self._convert_input)
            if not trainer.lightning_module.automatic_optimization:
                self._wrap(trainer.strategy, "optimizer_step", self._step_with_closure)
            if isinstance(trainer.strategy.model, DistributedDataParallel):
                self._wrap(trainer.strategy, "pre_backward", self._before_backward)
            for logger in trainer.loggers:
                for method in ("log_metrics", "save"):
                    self._span(logger, method, f"{OTHER}/{type(logger).__name__}")
        if self._options.times_phases or self._options.times_batches:
            self._listener = Listener(trainer, self._actions, self._run.notices)

    def follow_profiler(self) -> None:
        """The step in which the Trainer got another profiler has lost its phases."""
        if self._listener and self._listener.profiler is not self._trainer.profiler:
            self._listener.remove()
            self._listener = Listener(self._trainer, self._actions, self._run.notices)
            self._timer.skip_step()

    def remove(self) -> None:
        if self._listener:
            self._listener.remove()
        while self._patches:
            self._patches.pop().remove()

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> Patch | None:
        if not hasattr(owner, name):
            return None
        self._patches.append(patch := MethodWrapper(owner, name, wrapper))
        return patch

    def _around(self, owner: object, name: str, before: Action, after: After) -> None:
        self._wrap(owner, name, around(self._run.notices, before, after))

    def _span(self, owner: object, name: str, label: str, then: Action | None = None) -> None:
        def after(error: BaseException | None) -> None:
            self._timer.leave(name)
            if then:
                then()

        self._around(owner, name, partial(self._timer.enter, label, name), after)

    def _timed(self, label: str) -> Callable[..., Any]:
        return around(
            self._run.notices, partial(self._timer.enter, label), lambda _: self._timer.leave(label)
        )

    def _convert_input(self, convert: Callable[[Any], Any], data: Any) -> Any:
        """The last moment at which a batch is on the host. Some precisions cast it here."""
        with self._guard:
            is_needed = self._run.begin_batch(data) or self._casts
            # Whoever has wrapped us may put us back later, and then the run's end must still remove us.
            if not is_needed and self._converter and self._converter.is_outermost:
                self._converter.remove()
        return self._timed("data")(convert, data) if self._casts else convert(data)

    def _step_with_closure(
        self, step: Callable[..., Any], optimizer: Any, closure: Any, *args: Any, **kw: Any
    ) -> Any:
        """A closure's forward is timed by wrapping the closure, where only Lightning's code can tell."""
        if passive.stored(closure, "__name__") == "do_nothing_closure":
            return step(optimizer, closure, *args, **kw)
        receivers = (self._trainer.strategy, self._trainer.precision_plugin)
        if all(_home(type(each), "optimizer_step").startswith(_LIGHTNING) for each in receivers):
            return step(optimizer, partial(self._timed("forward"), closure), *args, **kw)
        return self._timed(OTHER)(step, optimizer, closure, *args, **kw)

    def _before_backward(self, pre_backward: Callable[[Any], object], closure_loss: Any) -> object:
        with self._guard:
            mark_the_wait(closure_loss, self._timer, self._guard)
        return pre_backward(closure_loss)

    def _restarted(self) -> None:
        self._fetch_label = RESTART  # The first batch waits for the workers to start.

    def _start_fetch(self) -> None:
        # Of a loader with no length, Lightning fetches the first batch during the restart itself.
        self._timer.enter(None if self._timer.label.endswith(RESTART) else self._fetch_label, "fetch")
        self._fetch_label = "data"

    def _saved(self, error: BaseException | None) -> None:
        if error is None and self._timer.label != WARMUP:  # The Tuner deletes the checkpoints that it writes.
            self._run.saved()
        # What ModelCheckpoint does next, such as deleting an older file, is the checkpoint's too.
        if not self._timer.is_inside(_CHECKPOINTER):
            self._timer.leave("save")

    def _actions(self, action: str) -> OnStartStop:
        owner, _, hook = action.rpartition(".")
        kind, _, name = owner[1:].partition("]")
        start, stop = (
            self._phase_actions(action, kind, name, hook) if self._options.times_phases else (None, None)
        )
        if self._options.times_batches and hook.endswith("_batch_start") and self._starts_batch(action):
            start = _in_turn(self._timer.start_batch, start)
        if (kind, hook) == ("LightningModule", "on_train_batch_end"):
            stop = _in_turn(stop, self._on_hooks_done)
        return start, stop

    def _starts_batch(self, action: str) -> bool:
        """Whether this is the first of the hooks before a step."""
        if self._batch_start_action is None and self._timer.is_in_step:
            self._batch_start_action = action
        return action == self._batch_start_action

    def _phase_actions(self, action: str, kind: str, name: str, hook: str) -> OnStartStop:
        module = self._trainer.lightning_module
        if hook in _FETCHES:
            return self._start_fetch, partial(self._timer.leave, "fetch")
        if action == "optimizer_step":  # Manual optimization names it so.
            return self._frame("optimizer", action)
        if kind == "Strategy" and hook not in ("batch_to_device", "on_train_batch_start"):
            # A name that we do not know may be a renamed step or backward, inside the optimizer's frame.
            return self._frame(_STRATEGY_HOOKS.get(hook, OTHER), action)
        if kind == "Callback":
            return self._callback_actions(action, name, hook)
        if kind not in ("LightningModule", "LightningDataModule"):
            return None, None
        if not module.automatic_optimization and hook in ("on_before_backward", "on_after_backward"):
            start, stop = self._frame("backward", "backward")  # manual_backward has no name of its own.
            return (start, None) if hook == "on_before_backward" else (None, stop)
        if hook in _MODULE_HOOKS:
            return self._frame(_MODULE_HOOKS[hook], action)
        owner = module if kind == "LightningModule" else getattr(self._trainer, "datamodule", None)
        if hook.startswith("on_") and _overrides(owner, hook):
            return self._frame(_IF_OVERRIDDEN.get(hook, f"{OTHER}/{name}.{hook}"), action)
        return None, None

    def _callback_actions(self, action: str, state_key: str, hook: str) -> OnStartStop:
        callbacks = self._trainer.callbacks
        callback = next((c for c in callbacks if c.state_key == state_key and _overrides(c, hook)), None)
        if callback is None or _home(callback, hook).startswith("lightning_gpustats"):
            return None, None
        if is_callback(callback, "LearningRateFinder", "BatchSizeFinder"):
            return self._frame(WARMUP, action)
        label = f"{OTHER}/{type(callback).__name__}"
        if not is_callback(callback, "Checkpoint"):
            return self._frame(label, action)
        # Lightning's own seldom saves after a batch, so it costs no marks there until it does.
        is_idle = hook == "on_train_batch_end" and _home(callback, hook).endswith(
            "callbacks.model_checkpoint"
        )
        return self._frame(None if is_idle else label, _CHECKPOINTER)

    def _frame(self, label: str | None, key: str) -> OnStartStop:
        return partial(self._timer.enter, label, key), partial(self._timer.leave, key)


def _in_turn(first: Action | None, second: Action | None) -> Action | None:
    return (lambda: (first(), second())) if first and second else first or second


def _home(owner: object, hook: str) -> str:
    return getattr(getattr(owner, hook, None), "__module__", None) or ""


def _overrides(owner: object, hook: str) -> bool:
    home = _home(owner, hook)
    is_lightnings = home.startswith(_LIGHTNING)
    return hasattr(owner, hook) and not (is_lightnings and home.endswith(_EMPTY_HOOK_HOMES))
