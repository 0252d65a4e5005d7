"""The run that observes an unchanged loop. It lasts until the process ends, or another run begins."""

import atexit
import os
import threading

from lightning_gpustats._adapters import runs_of_process
from lightning_gpustats._adapters.block import Arguments, this_thread, watched_threads
from lightning_gpustats._adapters.hooks import Hooks
from lightning_gpustats._adapters.loop import exits
from lightning_gpustats._adapters.loop.block import LoopWatchSession
from lightning_gpustats._adapters.loop.device import DeviceFinder
from lightning_gpustats._adapters.loop.framework import OBSERVED_LOOP
from lightning_gpustats._adapters.loop.hooks import install
from lightning_gpustats._adapters.loop.job import UsersLoop
from lightning_gpustats._adapters.loop.library import Library
from lightning_gpustats._adapters.loop.loader_hooks import hear_loaders
from lightning_gpustats._adapters.loop.observer import LoopObserver
from lightning_gpustats._core.run import Run
from lightning_gpustats._private_api import cpython, dynamo, module_calls
from lightning_gpustats._records import launch
from lightning_gpustats._records.options import Options


class _Unknown(Library):
    framework = OBSERVED_LOOP


class ObservingBlock(LoopWatchSession):
    def __init__(self, options: Options) -> None:
        super().__init__(_Unknown(), Arguments(None, None, None, None, 0), options)
        self._bootstrap = cpython.bootstrap_frame()
        self._outermost = None if self._bootstrap else exits.outermost_frame()
        if self._outermost:  # The program trains on, so it has caught any earlier exit.
            exits.forget()
        self._owner = threading.current_thread()
        self._pid = os.getpid()

    def _listen(self, run: Run, loop: UsersLoop, device: DeviceFinder) -> None:
        self._hooks = Hooks(LoopObserver(run, loop, device), run.notices)
        install(self._hooks)
        hear_loaders(self._hooks)

    def end(self, error: BaseException | None) -> None:
        self._outermost = None  # It holds the program's globals, which Python must be free to tear down.
        run = self._run
        if run and os.getpid() == self._pid:
            self._end(run, error, discard=not run.tape.steps)

    def has_moved_here(self) -> bool:
        """Tells whether this is another thread, and the block's own has ended or has never trained."""
        if threading.get_ident() == self._thread and self._owner.is_alive():
            return False
        run = self._run
        is_over = not self._owner.is_alive() or not (run and run.tape.steps)
        return is_over and not module_calls.is_in_backward()  # On a GPU, autograd has threads of its own.

    def give_way(self) -> None:
        """Ends the observed run, to give way to another run.

        One on another thread goes on beside a loop that still trains.
        """
        if threading.get_ident() == self._thread or self.has_moved_here():
            runs_of_process.forget_observed_loop()
            atexit.unregister(self.end_with_process)
            self.end(None)

    def end_with_process(self) -> None:
        error = exits.error_at_exit(self._bootstrap) if self._run else None
        if self._run and error is None and exits.has_raised_its_own_exit(self._outermost):
            self._run.note_unsure_ending("the exit code (the program raised SystemExit itself)")
        exits.forget()
        self.end(error)


def start() -> RuntimeError | None:
    """Returns the error to end the program with, where `strict` has refused it."""
    options = launch.from_environment().options
    if options.log_every_n_steps == 0 or this_thread() in watched_threads:
        runs_of_process.on_declined("log_every_n_steps is 0")
        return None
    block = ObservingBlock(options)
    try:
        block.start()
    except RuntimeError as refusal:
        if options.strict:
            return refusal
        raise
    runs_of_process.before_start = block.give_way
    runs_of_process.has_moved_here = block.has_moved_here
    dynamo.never_compile(ObservingBlock.has_moved_here.__code__)
    atexit.register(block.end_with_process)
    cpython.call_at_exit(block.end_with_process)
    return None
