"""One `with watch(...)` block around a loop of the user's own, which is one run."""

import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lightning_gpustats._adapters.block import Arguments, WatchSession
from lightning_gpustats._adapters.hooks import Hooks
from lightning_gpustats._adapters.loop.device import DeviceFinder
from lightning_gpustats._adapters.loop.hooks import install
from lightning_gpustats._adapters.loop.job import UsersLoop, job_info
from lightning_gpustats._adapters.loop.library import Library
from lightning_gpustats._adapters.loop.tracker import Tracker
from lightning_gpustats._adapters.start import start_run
from lightning_gpustats._core.collector import Refusal
from lightning_gpustats._core.job import JobInfo
from lightning_gpustats._core.run import Run
from lightning_gpustats._outputs import loggers as logger_outputs
from lightning_gpustats._records.framework import ON_ANOTHER_THREAD
from lightning_gpustats._records.options import Options
from lightning_gpustats._records.report import Summary
from lightning_gpustats._util.notices import Notices

_LOG_EVERY_N_STEPS = 50


class LoopWatchSession(WatchSession):
    def __init__(self, library: Library, given: Arguments, options: Options) -> None:
        self._library = library
        self._given = given
        self._options = options
        self._loggers = library.loggers() if given.loggers is None else given.loggers
        self._thread = threading.get_ident()
        self._run: Run | None = None
        self._hooks: Hooks | None = None
        self._final: Summary | None = None

    def start(self) -> None:
        self._library.refuse_unless_ready()
        loop = UsersLoop(self._library, self._loggers)
        every = min(self._options.log_every_n_steps or _LOG_EVERY_N_STEPS, sys.maxsize)
        job = job_info(loop, self._given.device, every, is_strict=self._options.strict)
        refusal = None
        with Notices(job.rank).guard("starting the monitor"):
            try:
                self._start(job, loop)
            except Refusal as error:
                refusal = str(error)
        if refusal:
            raise RuntimeError(refusal)

    def _start(self, job: JobInfo, loop: UsersLoop) -> None:
        given = self._given
        log_dir = given.log_dir
        if job.rank == 0:
            log_dir = log_dir or logger_outputs.log_dir(self._loggers) or job.log_dir
            for logger in self._loggers:
                getattr(logger, "experiment", None)  # Made later, CSVLogger's would warn of our file.
        job = replace(job, log_dir=log_dir, has_loggers=bool(self._loggers))
        self._run = run = start_run(job, self._options, self._loggers, short_reports={})
        device = DeviceFinder(run, is_settled=given.device is None and self._library.device() is not None)
        try:  # This takes long enough for a Ctrl-C.
            self._listen(run, loop, device)
        except BaseException as error:
            self._end(run, error, discard=True)
            raise

    def _listen(self, run: Run, loop: UsersLoop, device: DeviceFinder) -> None:
        self._hooks = Hooks(Tracker(run, loop, device, self._given.first_step), run.notices)
        install(self._hooks)
        self._library.listen(self._hooks)

    def summary(self) -> Summary | None:
        run = self._run
        return run.summary() if run else self._final

    def tell(self, action: Callable[..., None], *arguments: object) -> None:
        if hooks := self._hooks:
            hooks.tell(action, *arguments)
        if self._thread != threading.get_ident() and self._run:
            text = f"not measured: {ON_ANOTHER_THREAD}. Enter watch() on the thread that trains."
            self._run.notices.warn_once("thread", text, not_measured=ON_ANOTHER_THREAD, every_rank=False)

    def end(self, error: BaseException | None) -> None:
        run = self._run
        if run is None:
            return
        self._end(run, error)
        if self._final and run.context.job.rank == 0:
            self._save_loggers(run.notices)

    def _end(self, run: Run, error: BaseException | None, *, discard: bool = False) -> None:
        stop_tracking = partial(self._stop_tracking, has_finished=error is None)
        try:
            with run.notices.guard("ending the monitor"):
                self._final = run.end(error, stop_tracking, discard=discard)
        finally:
            self._run = None  # Only now, since a signal handler may read the summary while the run ends.

    def _stop_tracking(self, *, has_finished: bool) -> None:
        hooks = self._hooks
        if hooks is None:
            return
        try:
            hooks.tell(lambda listener: listener.finish(has_finished))
        finally:
            hooks.remove()
            self._hooks = None

    def _save_loggers(self, notices: Notices) -> None:
        """Saves each logger.

        Fabric never saves a logger. None is finalised, since the user may go on logging.
        """
        for logger in self._loggers:
            with notices.guard(f"saving {type(logger).__name__}"):
                if hasattr(logger, "save"):
                    logger.save()
