"""Marks the parts of Lightning's loop that its profiler does not hear of, by standing in front of methods."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_gpustats._adapters.hooks import Hooks
from lightning_gpustats._adapters.lightning.manual import ManualStep
from lightning_gpustats._core.run import Run
from lightning_gpustats._private_api import lightning
from lightning_gpustats._private_api.access import Site
from lightning_gpustats._private_api.lightning import Trainer
from lightning_gpustats._records.labels import CHECKPOINT, OTHER, RESTART, VALIDATION, WARMUP
from lightning_gpustats._util.frames import LIGHTNING_PACKAGES
from lightning_gpustats._util.patch import Action, MethodWrapper, Patch, Wrapper, around

CHECKPOINTER = "checkpointer"
"""The tape's key for a hook of a Checkpoint callback."""


def home_of(owner: object, method: str) -> str:
    """Returns the module that defines a method."""
    return getattr(getattr(owner, method, None), "__module__", None) or ""


class MarkedMethods:
    def __init__(self, trainer: Trainer, run: Run) -> None:
        self.has_restarted = False
        """Whether a loader has been started, and its first batch is still to come."""
        self.manual: ManualStep | None = None
        """Only under manual optimization."""
        self._trainer = trainer
        self._run = run
        self._tape = run.tape
        self._guard = run.notices.guard("the monitor")
        self._patches: list[Patch] = []
        self._hooks: Hooks | None = None
        self._converter: Patch | None = None
        self._casts_batches = not home_of(trainer.precision_plugin, "convert_input").endswith(
            "precision.precision"
        )
        self._as_data = self._labelling("data", "cast")
        self._as_rank_wait = self._labelling("rank_wait", "sync_dist")

    def install(self) -> None:
        trainer = self._trainer
        self._mark(lightning.validation_site(trainer), VALIDATION)
        begin_saving = partial(self._tape.enter, CHECKPOINT, "save")
        self._wrap(
            Site(trainer, "save_checkpoint"), around(self._run.notices, begin_saving, self._end_saving)
        )
        if not self._run.context.options.times_phases:
            return
        if self._run.context.job.stage == "fit" and not trainer.lightning_module.automatic_optimization:
            self._hear_manual_optimization()
        self._mark(lightning.reloading_site(trainer), RESTART)
        for site in lightning.restarting_sites(trainer):
            self._mark(site, RESTART, then=self._note_restart)
        self._mark(lightning.rank_wait_site(trainer), "rank_wait")
        if self._run.context.job.world_size > 1 and (logging := lightning.logged_values_site(trainer)):
            self._wrap(logging, partial(self._take_logged_value, logging.owner))
        self._converter = self._wrap(Site(trainer.precision_plugin, "convert_input"), self._convert_input)
        if self.manual:
            self._wrap(Site(trainer.strategy, "optimizer_step"), self._step_with_closure)
        for logger in trainer.loggers:
            for method in ("log_metrics", "save"):
                self._mark(Site(logger, method), f"{OTHER}/{type(logger).__name__}")

    def _hear_manual_optimization(self) -> None:
        self._hooks = Hooks(self, self._run.notices)
        self.manual = ManualStep(self._tape)
        self.manual.listen(self._hooks)

    def remove(self) -> None:
        if self._hooks:
            self._hooks.remove()
        while self._patches:
            self._patches.pop().remove()

    def _wrap(self, site: Site, wrapper: Wrapper) -> Patch | None:
        if not hasattr(site.owner, site.name):
            return None
        patch = MethodWrapper(site.owner, site.name, wrapper)
        self._patches.append(patch)
        return patch

    def _mark(self, site: Site | None, label: str, then: Action | None = None) -> None:
        if site:
            self._wrap(site, self._labelling(label, site.name, then))

    def _labelling(self, label: str, key: str, then: Action | None = None) -> Wrapper:
        def after(error: BaseException | None) -> None:
            self._tape.leave(key)
            if then:
                then()

        return around(self._run.notices, partial(self._tape.enter, label, key), after)

    def _note_restart(self) -> None:
        self.has_restarted = True

    def _convert_input(self, convert: Callable[[Any], Any], data: Any) -> Any:
        """Shows the collectors a batch, at the last moment at which it is on the host.

        Some precisions cast it here.
        """
        with self._guard:
            is_needed = self._run.show_batch(data) or self._casts_batches
            # Unpatch early only if nobody has wrapped our patch, since they might restore it later.
            if not is_needed and self._converter and self._converter.is_outermost:
                self._converter.remove()
        return self._as_data(convert, data) if self._casts_batches else convert(data)

    def _take_logged_value(
        self, results: object, take: Callable[..., Any], key: str, *args: Any, **kwargs: Any
    ) -> Any:
        """Marks the time of a logged value that is reduced at once.

        With sync_dist=True the ranks meet here. Unmarked, that wait would look like their work.
        """
        if lightning.is_reduced_at_once(results, key):
            return self._as_rank_wait(take, key, *args, **kwargs)
        return take(key, *args, **kwargs)

    def _step_with_closure(
        self, step: Callable[..., Any], optimizer: object, closure: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Labels the time in a closure.

        Under manual optimization, a closure holds a forward that the profiler does not hear of.
        """
        if lightning.is_no_closure(closure):
            return step(optimizer, closure, *args, **kwargs)
        receivers = (self._trainer.strategy, self._trainer.precision_plugin)
        if all(home_of(type(each), "optimizer_step").startswith(LIGHTNING_PACKAGES) for each in receivers):
            return step(optimizer, partial(self._labelling("forward", "closure"), closure), *args, **kwargs)
        # The user's own plugin must get the closure itself, so its forward cannot be told from the rest.
        return self._labelling(OTHER, "closure")(step, optimizer, closure, *args, **kwargs)

    def _end_saving(self, error: BaseException | None) -> None:
        if error is None and self._tape.label != WARMUP:  # The Tuner deletes the checkpoints that it writes.
            self._run.saved()
        # What ModelCheckpoint does next, such as deleting an older file, is the checkpoint's too.
        if not self._tape.is_inside(CHECKPOINTER):
            self._tape.leave("save")
