"""Tells a loop that is slow from one that is stuck, by what its thread and its helpers get done."""

import threading
import time
from collections.abc import Set
from contextlib import suppress
from typing import NamedTuple

import psutil

from lightning_gpustats._util import background, host

OWN_CPU_SHARE = 0.002
"""Of a core. A thread that is blocked needs less. One that polls often may not, and is then spared."""
HELPERS_CPU_SHARE = 0.05
"""Idle loggers and trackers need less."""
BYTES_PER_S = 64 * 1024
WAKES_PER_S = 1.0
NETWORK_MODULES = ("socket", "ssl", "http.client")


class UsageSoFar(NamedTuple):
    """What has been used so far."""

    own_cpu_s: float
    helpers_cpu_s: dict[int, float]
    """By the id of a thread, or of a child process."""
    bytes_moved: dict[int, int]
    """By process."""
    wakes: int = 0
    """Of the training thread."""


def read(training_thread: int, other_ranks: Set[int], *, with_native_threads: bool) -> UsageSoFar:
    """Takes some milliseconds. Leave native threads out where they may be NCCL's, which spin in a hang."""
    own = psutil.Process()
    pythons = {each.native_id for each in threading.enumerate()}
    ours = {each.native_id for each in threading.enumerate() if background.is_ours(each)}
    by_thread: dict[int, float] = {}
    children = []
    with suppress(psutil.Error, OSError):
        by_thread = {thread.id: thread.user_time + thread.system_time for thread in own.threads()}
        children = _descendants(own, other_ranks)
    if training_thread not in by_thread:  # macOS has other ids for them.
        by_thread = {own.pid: time.process_time()} if with_native_threads else {}
    own_cpu_s = by_thread.pop(training_thread, 0.0)
    helpers_s = {
        thread: cpu_s
        for thread, cpu_s in by_thread.items()
        if (with_native_threads or thread in pythons) and thread not in ours
    }
    usage = UsageSoFar(own_cpu_s, helpers_s, {}, host.sleeps(training_thread))
    for child in children:
        with suppress(psutil.Error, OSError):  # It has just ended.
            usage.helpers_cpu_s[child.pid] = sum(child.cpu_times()[:2])
    for process in (own, *children):
        with suppress(psutil.Error, OSError, AttributeError):  # macOS does not count them.
            usage.bytes_moved[process.pid] = _bytes_moved(process, is_own=process is own)
    return usage


def _descendants(own: psutil.Process, other_ranks: Set[int]) -> list[psutil.Process]:
    everyone: list[psutil.Process] = own.children(recursive=True)
    theirs = set(other_ranks)
    for child in everyone:  # Parents come before their children.
        with suppress(psutil.Error):
            if child.ppid() in theirs:
                theirs.add(child.pid)
    return [child for child in everyone if child.pid not in theirs]


def _bytes_moved(process: psutil.Process, *, is_own: bool) -> int:
    counters = process.io_counters()
    if is_own:  # The monitor's own reading of /proc counts among the characters, and reaches no disk.
        return int(counters.read_bytes + getattr(counters, "write_chars", counters.write_bytes))
    return int(sum(getattr(counters, name, 0) for name in ("read_chars", "write_chars", "read_bytes")))


def shows_work(
    before: UsageSoFar, after: UsageSoFar, seconds: float, *, may_spin: bool, is_on_network: bool
) -> bool:
    """Tells whether the process has worked between two readings.

    With `may_spin`, the training thread's CPU time proves nothing: CUDA waits by spinning.
    """
    # No counter has a socket's bytes. But a thread that waits on a dead one does not wake.
    if is_on_network and after.wakes - before.wakes >= WAKES_PER_S * seconds:
        return True
    own_share = 0.0 if may_spin else (after.own_cpu_s - before.own_cpu_s) / seconds
    helpers_s = sum(cpu_s - before.helpers_cpu_s.get(who, 0.0) for who, cpu_s in after.helpers_cpu_s.items())
    moved = sum(total - before.bytes_moved.get(who, 0) for who, total in after.bytes_moved.items())
    return (
        own_share >= OWN_CPU_SHARE
        or helpers_s >= HELPERS_CPU_SHARE * seconds
        or moved >= BYTES_PER_S * seconds
    )
