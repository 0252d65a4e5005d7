"""The one clock behind every measurement. Call it as ``clock.now()``, so that tests can replace it."""

import time
from datetime import datetime, timezone

now = time.perf_counter
process_cpu_s = time.process_time
thread_cpu_s = time.thread_time


def utc_now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class Deadline:
    """A limit on waiting. It always runs on the real clock."""

    def __init__(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds

    @property
    def left_s(self) -> float:
        return max(0.0, self._at - time.monotonic())

    def pause(self) -> None:
        """Sleeps briefly, for code that polls until the deadline."""
        time.sleep(min(0.002, self.left_s))


class CpuAllowance:
    """CPU time that one thread may spend: `most_s` at once, which comes back at `share` of a core.

    What the thread uses inside a `with` block of it is spent.
    """

    def __init__(self, most_s: float, share: float) -> None:
        self._most_s = most_s
        self._share = share
        self._left_s = most_s
        self._asked_at = time.monotonic()
        self._began_s = 0.0

    def is_left(self) -> bool:
        before = self._asked_at
        self._asked_at = time.monotonic()
        self._left_s = min(self._left_s + self._share * (self._asked_at - before), self._most_s)
        return self._left_s > 0

    def __enter__(self) -> None:
        self._began_s = time.thread_time()

    def __exit__(self, *exception: object) -> None:
        self._left_s -= time.thread_time() - self._began_s
