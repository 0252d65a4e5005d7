"""`watch`: it checks its arguments, starts and ends the run, and hands out the batches."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from lightning_gpustats import _options
from lightning_gpustats._base.notices import Notices
from lightning_gpustats._lightning import loggers as lightning_loggers
from lightning_gpustats._records.job import JobInfo
from lightning_gpustats._records.phases import CHECKPOINT, VALIDATION
from lightning_gpustats._records.summary import Summary
from lightning_gpustats._run.run import Run
from lightning_gpustats._run.start import Refusal, start_run
from lightning_gpustats._watch.batches import Batches
from lightning_gpustats._watch.hooks import Hooks
from lightning_gpustats._watch.job import UsersLoop, job_info
from lightning_gpustats._watch.tracker import Tracker

T = TypeVar("T")
_PHASES = (VALIDATION, CHECKPOINT, "transfer")

_watched_threads: set[tuple[int, int]] = set()
"""By process and thread. Each may be inside one block."""


class watch:
    """Gives a Fabric or plain PyTorch loop the charts and the report of GPUStatsMonitor::

        with watch(fabric) as monitor:
            for batch in monitor.batches(loader):
                ...

    Args:
        fabric: A launched Fabric, which gives the device, the ranks and the loggers. None for a plain loop.
        device: The one that trains. None takes Fabric's, or else the current CUDA device, or else the CPU.
        loggers: Lightning's or Fabric's loggers, or functions ``(values, step)``. None takes Fabric's.
        log_dir: Where gpustats.json goes. None takes the first TensorBoard or CSV logger's folder.
        first_step: The number of the first step, for a run that resumes.
        options: Those of GPUStatsMonitor. ``log_every_n_steps`` is 50 unless given.
    """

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
        if fabric is not None and not any(kind.__name__ == "Fabric" for kind in type(fabric).__mro__):
            raise TypeError(f"watch takes a Fabric, or none for a plain loop, not a {type(fabric).__name__}.")
        if type(first_step) is not int or first_step < 0:
            raise ValueError(f"first_step: {first_step!r} is not a whole number of 0 or more.")
        if loggers is None:
            loggers = fabric.loggers if fabric else []
        self._loggers = list(loggers) if isinstance(loggers, list | tuple) else [loggers]
        for logger in self._loggers:
            if not (hasattr(logger, "log_metrics") or callable(logger)):
                raise TypeError(f"loggers: {logger!r} is neither a logger nor a function (values, step).")
        self._fabric, self._device, self._first_step = fabric, device, first_step
        self._log_dir = None if log_dir is None else os.fsdecode(log_dir)
        self._options = _options.parse(**options)
        self._thread: tuple[int, int] | None = None
        """The one that is inside the block."""
        self._run: Run | None = None
        self._live: tuple[Hooks, Tracker] | None = None
        self._last: Summary | None = None

    @property
    def summary(self) -> Summary | None:
        """The report so far, or after the block the final one. Only rank zero's covers all ranks."""
        return run.summary() if (run := self._run) else self._last

    def __enter__(self) -> "watch":
        thread = (os.getpid(), threading.get_ident())
        if thread in _watched_threads:
            raise RuntimeError("watch blocks cannot be nested. Use the monitor of the outer one.")
        if self._thread and self._thread[0] == os.getpid():
            raise RuntimeError("this monitor is in use on another thread. Give each thread its own watch().")
        if self._fabric:
            self._fabric._validate_launched()  # Before that, every rank takes itself for the only one.
        every = 50 if self._options.log_every_n_steps is None else self._options.log_every_n_steps
        loop, refusal = UsersLoop(self._fabric, self._loggers), None
        if every:
            job = job_info(loop, self._device, log_every_n_steps=min(every, sys.maxsize))
            with Notices(job.rank).guard("starting the monitor"):
                try:
                    self._start(job, loop)
                except Refusal as error:
                    refusal = error
        if refusal:
            raise RuntimeError(str(refusal))
        self._thread = thread
        _watched_threads.add(thread)
        return self

    def _start(self, job: JobInfo, loop: UsersLoop) -> None:
        loggers = self._loggers
        log_dir = self._log_dir or (None if job.rank else lightning_loggers.log_dir(loggers))
        for logger in loggers if job.rank == 0 else ():
            getattr(logger, "experiment", None)  # Made later, CSVLogger's would warn of our file.
        job = replace(job, log_dir=log_dir, has_loggers=bool(loggers))
        self._run = run = start_run(job, self._options, partial(lightning_loggers.sinks, loggers))
        tracker = Tracker(run, loop, self._first_step)
        self._live = (hooks := Hooks(tracker, run.notices.guard("the monitor"))), tracker
        hooks.install(self._fabric)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _watched_threads.discard(self._thread)
        self._thread = None
        if (run := self._run) is None:
            return
        try:
            self._stop_tracking(is_done=error is None)
        finally:
            self._close(run, error)
        # Fabric never saves a logger. None is finalised, since the user may go on logging.
        for logger in self._loggers if self._last and run.context.job.rank == 0 else ():
            with run.notices.guard(f"saving {type(logger).__name__}"):
                getattr(logger, "save", lambda: None)()

    def _stop_tracking(self, *, is_done: bool) -> None:
        if self._live is None:
            return
        hooks, tracker = self._live
        self._live = None
        try:
            hooks.tell(tracker.finish, is_done)
        finally:
            hooks.remove()

    def _close(self, run: Run, error: BaseException | None) -> None:
        guard = run.notices.guard("ending the monitor")
        try:
            with guard:
                self._last = run.close(error)
        finally:
            self._run = None  # Only now, since a signal handler may read the summary while the run ends.
            with guard:
                run.release()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as of an object that holds the monitor, gets nothing of the run under way."""
        return {**vars(self), "_thread": None, "_run": None, "_live": None}

    def batches(self, iterable: Iterable[T]) -> Batches[T]:
        """The same batches, timed. Call it for each epoch, or once and iterate the result again."""
        self._check_entered("batches")
        return Batches(iterable, self._tell)

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Gives a block's time to "validation", "checkpoint" or "transfer". The first two hold no steps."""
        if is_dynamo_compiling():
            return nullcontext()
        self._check_entered("phase")
        return self._phase(name if name in _PHASES else _options.choice("phase", name, _PHASES))

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        is_done = False
        self._tell(Tracker.begin_phase, name)
        try:
            yield
            is_done = True
        finally:
            self._tell(Tracker.end_phase, is_done)

    def _tell(self, action: Callable[..., None], *arguments: object) -> None:
        if live := self._live:
            live[0].tell(action, live[1], *arguments)

    def _check_entered(self, method: str) -> None:
        if self._thread is None:
            raise RuntimeError(f"monitor.{method}(...) works only inside `with watch(...) as monitor:`.")
