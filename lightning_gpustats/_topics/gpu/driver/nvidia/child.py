"""Runs one program at a time, within limits of time and output.

`subprocess.run` has no limit on output, cannot be ended from another thread, and after its timeout leaves a
wrapper script's own child running.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import closing, suppress

import psutil

from lightning_gpustats._topics.gpu.driver.nvidia.tether import Tether, no_fork
from lightning_gpustats._topics.gpu.driver.source import DriverError
from lightning_gpustats._util import background

MAX_OUTPUT_BYTES = 2**20


class CannotRun(DriverError):
    """The program did not start."""


class ChildRunner:
    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._aborted = False

    def run(self, command: Sequence[str], timeout_s: float) -> tuple[int, bytes]:
        """Returns the exit code and output. Blocks until the child is gone, so that two never exist."""
        with closing(Tether()) as tether:
            return self._run(command, timeout_s, tether)

    def _run(self, command: Sequence[str], timeout_s: float, tether: Tether) -> tuple[int, bytes]:
        try:
            tether.open()
            # A DataLoader worker forked while a child starts would inherit the writing ends of its pipes,
            # and we would wait for an end of file that never comes.
            with no_fork:
                self._child = child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                    pass_fds=tether.inherited_fds,
                    start_new_session=True,  # So that a wrapper script's own child is tied too.
                )
        except OSError as error:
            raise CannotRun(f"cannot run {command[0]}: {error.strerror}") from None
        timed_out = threading.Event()

        def give_up() -> None:
            timed_out.set()
            _kill(child)

        timer = threading.Timer(timeout_s, give_up)
        timer.name = background.our_name("timeout")
        timer.daemon = True
        with child:
            timer.start()
            tether.tie(child.pid)
            if self._aborted:
                _kill(child)
            assert child.stdout is not None
            output = child.stdout.read(MAX_OUTPUT_BYTES + 1)
            if len(output) > MAX_OUTPUT_BYTES:
                _kill(child)
        timer.cancel()
        timer.join()
        if len(output) > MAX_OUTPUT_BYTES:
            raise DriverError("nvidia-smi printed more than 1 MiB")
        if timed_out.is_set():
            raise TimeoutError(f"nvidia-smi gave no answer in {timeout_s:g} s")
        return child.returncode, output

    def abort(self) -> None:
        """Kills the child, and any later one. Does not block; safe on any thread."""
        self._aborted = True
        if self._child:
            _kill(self._child)


def _kill(child: "subprocess.Popen[bytes]") -> None:
    """Kills the child with its own. Where nvidia-smi is a wrapper script, those hold the pipe."""
    if child.returncode is not None:  # It has been reaped, so its id may be another's.
        return
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
        return
    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(child.pid).children(recursive=True)
    child.kill()
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
