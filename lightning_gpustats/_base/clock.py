"""The one clock behind every measurement. Call it as ``clock.now()``, so that tests can replace it."""

import time

now = time.perf_counter


class Deadline:
    """A limit on waiting, on the real clock."""

    def __init__(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds

    @property
    def left_s(self) -> float:
        return max(0.0, self._at - time.monotonic())

    def pause(self) -> None:
        """Between two looks at something that cannot be waited on."""
        time.sleep(min(0.002, self.left_s))


class Backoff(Deadline):
    """A timer that comes often at first, so that even a job that is killed early has left something."""

    def __init__(self, first_s: float, longest_s: float = 30.0) -> None:
        super().__init__(first_s)
        self._gap_s, self._longest_s = first_s, longest_s

    def is_due(self) -> bool:
        """True once for each turn."""
        if self.left_s:
            return False
        self._gap_s = min(max(2 * self._gap_s, 1.0), self._longest_s)
        self._at = time.monotonic() + self._gap_s
        return True
