"""Sees that a thread waits for a child process, which in turn waits for this process to read a pipe."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from lightning_gpustats._util import host


class _Wait(NamedTuple):
    kernel_function: str
    argument: int
    """The system call's first: the number of a file for a read or a write, and a child's id for a wait."""


class PipeWatch:
    """Watches one thread of this process through one standstill. Only Linux shows what it needs."""

    def __init__(self, thread_id: int) -> None:
        self._thread_id = thread_id
        self._first_wakes: dict[int, int] = {}
        """By the id of a blocked child, how often it had woken when it was first seen so."""

    def sees_deadlock(self) -> bool:
        """Tells whether the thread waits for a child that has been blocked ever since an earlier call.

        A child whose pipe is read slowly is blocked most of the time too, but it wakes.
        """
        wakes = {}
        with suppress(psutil.Error, OSError):
            for child in filter(_is_blocked_by_this_process, _awaited_by(self._thread_id)):
                wakes[child.pid] = child.num_ctx_switches().voluntary
        has_slept_on = any(self._first_wakes.get(pid) == count for pid, count in wakes.items())
        self._first_wakes = wakes | self._first_wakes
        return has_slept_on


def _awaited_by(thread_id: int) -> list[psutil.Process]:
    """Returns the children that a thread waits for. Any other may be blocked just because it stands still."""
    wait = _wait_of(Path(f"/proc/self/task/{thread_id}"))
    if wait.kernel_function == "do_wait" and wait.argument in psutil.pids():
        child = psutil.Process(wait.argument)
        return [child, *child.children(recursive=True)] if child.ppid() == os.getpid() else []
    if wait.kernel_function.endswith("pipe_read"):
        pipe = os.readlink(f"/proc/self/fd/{wait.argument}")
        by_child = [writers for child in psutil.Process().children() if (writers := _writers_of(pipe, child))]
        # A fork inherits its siblings' pipes, and then nothing shows which of them is to write.
        return by_child[0] if len(by_child) == 1 else []
    return []


def _writers_of(pipe: str, child: psutil.Process) -> list[psutil.Process]:
    """Returns those of a child and its descendants that can write to a pipe."""
    family = [child, *child.children(recursive=True)]
    return [each for each in family if pipe in _files_of(each.pid, stat.S_IWUSR)]


def _is_blocked_by_this_process(child: psutil.Process) -> bool:
    with suppress(OSError):  # It has just ended, or is another user's.
        wait = _wait_of(Path(f"/proc/{child.pid}"))
        if wait.kernel_function.endswith("pipe_write"):
            pipe = os.readlink(f"/proc/{child.pid}/fd/{wait.argument}")
            return pipe in _files_of(os.getpid(), stat.S_IRUSR) and not _feeds_a_child(pipe)
    return False


def _feeds_a_child(pipe: str) -> bool:
    """Tells whether it is a child's stdin. Whoever builds a pipeline often keeps its pipes open too."""
    for child in psutil.Process().children(recursive=True):
        with suppress(OSError):
            if os.readlink(f"/proc/{child.pid}/fd/0") == pipe:
                return True
    return False


def _wait_of(task: Path) -> _Wait:
    kernel_function = host.read_system_file(task / "wchan").decode()
    _, *arguments = host.read_system_file(task / "syscall").split()  # One that runs has no arguments.
    return _Wait(kernel_function, int(arguments[0], 16)) if arguments else _Wait("", 0)


def _files_of(pid: int, access: int) -> set[str]:
    """Returns the files that a process has open for reading, or for writing, as in "pipe:[1234]"."""
    files = set()
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):  # It has just been closed.
                if link.lstat().st_mode & access:
                    files.add(os.readlink(link))
    return files
