"""`watch`: it checks its arguments, chooses the adapter, and hands out the batches."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from lightning_gpustats._adapters.block import (
    Arguments,
    Thread,
    WatchSession,
    is_from,
    this_thread,
    watched_threads,
)
from lightning_gpustats._adapters.loop.accelerate import Accelerate
from lightning_gpustats._adapters.loop.batches import Batches
from lightning_gpustats._adapters.loop.block import LoopWatchSession
from lightning_gpustats._adapters.loop.fabric import Fabric
from lightning_gpustats._adapters.loop.library import Library
from lightning_gpustats._adapters.loop.tracker import Tracker
from lightning_gpustats._adapters.monitor import Monitor
from lightning_gpustats._adapters.transformers.block import TrainerWatchSession
from lightning_gpustats._records import option_checks
from lightning_gpustats._records.labels import CHECKPOINT, VALIDATION
from lightning_gpustats._records.options import Options, refuse_unknown_names
from lightning_gpustats._records.report import Summary
from lightning_gpustats._util.frames import LIGHTNING_PACKAGES

T = TypeVar("T")

_PHASES = (VALIDATION, CHECKPOINT, "transfer")


def _is_fabric(subject: object) -> bool:
    return any(is_from(subject, package, "Fabric") for package in LIGHTNING_PACKAGES)


def _session_for(given: Arguments, options: Options) -> WatchSession:
    """Picks the session for these objects, and touches nothing yet. Raises TypeError where none fits."""
    subject = given.fabric
    if subject is None:
        return LoopWatchSession(Library(), given, options)
    if _is_fabric(subject):
        return LoopWatchSession(Fabric(subject), given, options)
    if is_from(subject, "accelerate.", "Accelerator"):
        return LoopWatchSession(Accelerate(subject), given, options)
    if is_from(subject, "transformers.", "Trainer"):
        if given.device is not None or given.first_step:
            raise TypeError("the Trainer tells its own device and steps, so leave device and first_step out.")
        return TrainerWatchSession(given, options)
    if any(is_from(subject, package, "Trainer") for package in LIGHTNING_PACKAGES):
        raise TypeError("Lightning's Trainer takes a callback: Trainer(callbacks=[GPUStatsMonitor()]).")
    raise TypeError(
        "watch takes a Fabric, an Accelerator, a transformers.Trainer, or none for a plain loop, "
        f"not a {type(subject).__name__}."
    )


class watch(Monitor):
    """Gives a training loop the charts and the report of GPUStatsMonitor::

        with watch(fabric) as monitor:  # or watch(accelerator), or watch() in a plain loop
            for batch in monitor.batches(loader):
                ...

        with watch(trainer):  # a transformers.Trainer
            trainer.train()

    Args:
        fabric: A launched Fabric, an Accelerator or a transformers.Trainer. It gives the device, the ranks
            and the loggers. None for a plain loop.
        device: The one that trains. None takes the first argument's, or else that of the weights.
        loggers: Lightning's or Fabric's loggers, or functions ``(values, step)``. None takes the first
            argument's loggers or trackers.
        log_dir: Where gpustats.json goes. None takes the logs' folder, or one that is not uploaded.
        first_step: The number of the first step, for a loop that resumes.
        options: Those of GPUStatsMonitor. ``log_every_n_steps`` is 50, or the Trainer's logging_steps.
    """

    __module__ = "lightning_gpustats"

    _LIVE = ("_given", "_subject", "_thread", "_block")

    def __init__(
        self,
        fabric: Any = None,
        *,
        device: Any = None,
        loggers: Any = None,
        log_dir: str | os.PathLike[str] | None = None,
        first_step: int = 0,
        **options: Any,
    ) -> None:
        if type(first_step) is not int or first_step < 0:
            raise ValueError(f"first_step: {first_step!r} is not a whole number of 0 or more.")
        if loggers is not None:
            loggers = list(loggers) if isinstance(loggers, list | tuple) else [loggers]
        for logger in loggers or ():
            if not (hasattr(logger, "log_metrics") or callable(logger)):
                raise TypeError(f"loggers: {logger!r} is neither a logger nor a function (values, step).")
        refuse_unknown_names(options)
        self._options = Options(**options)
        folder = None if log_dir is None else os.fsdecode(log_dir)
        given = Arguments(fabric, device, loggers, folder, first_step)
        _session_for(given, self._options)  # Only to refuse wrong arguments now.
        self._restore(given._asdict())

    def _stored(self) -> dict[str, Any]:
        return self._without_the_model()._asdict()

    def _without_the_model(self) -> Arguments:
        """Returns the options with nothing that holds the model.

        A Trainer or an Accelerator holds the model, which a monitor that is kept must not keep.
        """
        return self._given if _is_fabric(self._given.fabric) else self._given._replace(fabric=None)

    def _restore(self, stored: dict[str, Any]) -> None:
        self._given = Arguments(*(stored[name] for name in Arguments._fields))
        subject = self._given.fabric
        self._subject = None if subject is None else weakref.ref(subject)
        """For another block, after the first."""
        self._thread: Thread | None = None
        """The one that is inside the block."""
        self._block = WatchSession()

    @property
    def summary(self) -> Summary | None:
        """The report so far, or after the block the final one. Only rank zero's covers all ranks."""
        return self._block.summary() or self._last

    def __enter__(self) -> "watch":
        thread = this_thread()
        if thread in watched_threads:
            raise RuntimeError("watch blocks cannot be nested. Use the monitor of the outer one.")
        if self._thread and self._thread[0] == os.getpid():
            raise RuntimeError("this monitor is in use on another thread. Give each thread its own watch().")
        if self._options.log_every_n_steps != 0:
            subject = self._subject() if self._subject else None
            self._block = _session_for(self._given._replace(fabric=subject), self._options)
            self._block.start()
        self._thread = thread
        watched_threads.add(thread)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        watched_threads.discard(self._thread)
        self._thread = None
        try:
            self._block.end(error)
        finally:
            self._last = self.summary
            self._block = WatchSession()
            self._given = self._without_the_model()

    def batches(self, iterable: Iterable[T]) -> Batches[T]:
        """Returns the same batches, timed. Call it for each epoch, or once and iterate the result again."""
        self._check_entered("batches")
        return Batches(iterable, self._tell)

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Gives a block's time to "validation", "checkpoint" or "transfer". The first two hold no steps."""
        if is_dynamo_compiling():
            return nullcontext()
        self._check_entered("phase")
        return self._phase(name if name in _PHASES else option_checks.choice("phase", name, _PHASES))

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        has_finished = False
        self._tell(Tracker.begin_phase, name)
        try:
            yield
            has_finished = True
        finally:
            self._tell(Tracker.end_phase, has_finished)

    def _tell(self, action: Callable[..., None], *arguments: object) -> None:
        self._block.tell(action, *arguments)

    def _check_entered(self, method: str) -> None:
        if self._thread is None:
            raise RuntimeError(f"monitor.{method}(...) works only inside `with watch(...) as monitor:`.")
