"""The one clock behind every measurement. Call it as ``_time.now()``, so that tests can replace it."""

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
