"""The run that observes an unchanged loop. It lasts until the process ends, or another run begins."""

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any

from lightning_gpustats._adapters import runs_of_process
from lightning_gpustats._adapters.block import Arguments, this_thread, watched_threads
from lightning_gpustats._adapters.hooks import Hooks
from lightning_gpustats._adapters.loop import trigger
from lightning_gpustats._adapters.loop.block import LoopBlock
from lightning_gpustats._adapters.loop.device import DeviceFinder
from lightning_gpustats._adapters.loop.framework import OBSERVED_LOOP
from lightning_gpustats._adapters.loop.hooks import install
from lightning_gpustats._adapters.loop.job import UsersLoop
from lightning_gpustats._adapters.loop.library import Library
from lightning_gpustats._adapters.loop.observer import Observer, hear_loaders
from lightning_gpustats._core.run import Run
from lightning_gpustats._private_api import cpython
from lightning_gpustats._records import launch
from lightning_gpustats._records.options import Options
from lightning_gpustats._util.patch import FunctionWrapper


class _Unknown(Library):
    framework = OBSERVED_LOOP


class ObservingBlock(LoopBlock):
    def __init__(self, options: Options) -> None:
        super().__init__(_Unknown(), Arguments(None, None, None, None, 0), options)
        self._exit: tuple[int, SystemExit] | None = None
        """What `sys.exit` last raised, and after how many steps."""
        self._pid = os.getpid()

    def _listen(self, run: Run, loop: UsersLoop, device: DeviceFinder) -> None:
        self._hooks = Hooks(Observer(run, loop, device), run.notices)
        install(self._hooks)
        hear_loaders(self._hooks)
        # Nothing else tells an exit handler that the program has failed with a code.
        self._hooks.keep(FunctionWrapper(sys, "exit", self._note_exit))

    def _note_exit(self, leave: Callable[..., Any], /, *code: object) -> Any:
        if self._run:
            self._exit = (self._run.tape.steps, SystemExit(*code))
        return leave(*code)

    def end(self, error: BaseException | None) -> None:
        run = self._run
        if run and os.getpid() == self._pid:
            self._end(run, error, discard=not run.tape.steps)

    def end_with_process(self) -> None:
        """A script that ends with `sys.exit(0)` has finished."""
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if error is None and self._run and self._exit and self._exit[0] == self._run.tape.steps:
            error = self._exit[1]
        self.end(None if isinstance(error, SystemExit) and not error.code else error)


def start() -> RuntimeError | None:
    """Returns the error to end the program with, where `strict` has refused it."""
    options = launch.from_environment().options
    if options.log_every_n_steps == 0 or this_thread() in watched_threads:
        return None
    block = ObservingBlock(options)
    try:
        block.start()
    except RuntimeError as refusal:
        if options.strict:
            return refusal
        raise

    def give_way() -> None:
        runs_of_process.before_start = before_start
        block.end(None)
        trigger.arm()

    before_start = runs_of_process.before_start
    runs_of_process.before_start = give_way
    atexit.register(block.end_with_process)
    cpython.call_at_exit(block.end_with_process)
    return None
