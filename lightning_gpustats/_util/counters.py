"""Turns a counter that only grows, such as energy or CPU time, into a rate and a total."""

from typing import NamedTuple

MIN_SPAN_S = 1.0
"""Counters advance in jumps of up to 100 ms, so a rate over a shorter span is noise."""


class _Baseline(NamedTuple):
    value: float
    at: float
    latency_s: float


class Counter:
    def __init__(self) -> None:
        self.total = 0.0
        """Growth since the first value. What passed during a reset is unknown, and left out."""
        self.was_reset = False
        self._last: float | None = None
        self._baseline: _Baseline | None = None

    def advance(self, value: float, at: float, latency_s: float = 0.0) -> float | None:
        """Takes a new value. Returns the growth per second since the last rate, or None if it is too soon.

        `at` is when the answer came, and `latency_s` how long it took.
        """
        if self._last is not None and value < self._last:
            self.was_reset = True
            self.interrupt()
        elif self._last is not None:
            self.total += value - self._last
        self._last = value

        baseline = self._baseline
        if baseline and at - baseline.at < MIN_SPAN_S:
            return None
        self._baseline = _Baseline(value, at, latency_s)
        if baseline is None:
            return None
        span_s = at - baseline.at
        # The value is from some moment of the query, so uneven delays blur the span.
        if abs(latency_s - baseline.latency_s) >= 0.2 * span_s:
            return None
        return (value - baseline.value) / span_s

    def interrupt(self) -> None:
        """Starts afresh, so that no rate spans a failure."""
        self._baseline = None
