"""CPython's multiprocessing."""

import multiprocessing
import multiprocessing.util
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from traceback import walk_stack
from types import FrameType
from typing import Any

from lightning_gpustats._private_api.access import private


@private(costs="the workers' CPU time and memory", otherwise=())
def children() -> list[Any]:
    """Returns the processes that multiprocessing has started. Safe on any thread.

    The public `active_children` reaps them, and could take an exit code from the user. psutil's `children`
    reads all of /proc, and includes the other ranks.
    """
    started = multiprocessing.process._children.copy()  # type: ignore[attr-defined]
    return [child for child in started if child._popen]


def worker_pids() -> set[int]:
    """Returns the process ids of the loaders' workers.

    A DataLoader's workers are daemons, and other ranks are not.
    """
    return {child.pid for child in children() if child.daemon}


@private(costs="the CPU time of a fork server's workers", otherwise=None)
def fork_server_pid() -> int | None:
    """Returns the fork server's process id.

    Workers that have ended count their CPU time to the server that forked them, which nothing lists.
    """
    module = sys.modules.get("multiprocessing.forkserver")
    return None if module is None else module._forkserver._forkserver_pid


@private(costs=None, otherwise=None)
def abandon(child: Any) -> None:
    """Keeps Python from waiting for this child.

    Python waits for every child as it exits, even for one that is stuck in the kernel.
    """
    multiprocessing.process._children.discard(child)  # type: ignore[attr-defined]


@private(costs=None, otherwise=None)
def call_at_exit(call: Callable[[], object]) -> None:
    """Has this called as the process exits.

    Unlike `atexit`, it also serves a process that multiprocessing has started, and no later fork.
    """
    multiprocessing.util.Finalize(None, call, exitpriority=0)


@private(costs=None, otherwise=None)
def bootstrap_frame() -> FrameType | None:
    """Returns the call that runs this thread's work, in a process that multiprocessing has started."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    return next((frame for frame in frames if frame.f_code is BaseProcess._bootstrap.__code__), None)  # type: ignore[attr-defined]


@private(costs=None, otherwise=None)
def exit_code_in(bootstrap: FrameType) -> object:
    """Returns the exit code from the frame of multiprocessing's bootstrap.

    From Python 3.12 on, that call has handled any error before the exit handlers run.
    """
    return bootstrap.f_locals.get("exitcode")


@private(costs="lines and sections in spawned workers", otherwise=False)
def is_spawning() -> bool:
    """Tells whether the pickle under way is for a new process. Only such a pickle can hold shared memory."""
    return multiprocessing.context.get_spawning_popen() is not None
