"""Turns a counter that only grows into a rate and a total."""

# Counters advance in jumps of up to 100 ms, so a shorter span gives noise.
MIN_SPAN_S = 1.0


class Counter:
    def __init__(self) -> None:
        self.total = 0.0
        """Growth since the first value. What passed during a reset is unknown, and left out."""
        self.was_reset = False
        self._last: float | None = None
        self._baseline: tuple[float, float, float] | None = None

    def advance(self, value: float, at: float, latency_s: float = 0.0) -> float | None:
        """Growth per second since the baseline, or None while that span is too short.

        `at` is when the answer came, and `latency_s` how long it took.
        """
        if self._last is not None:
            if value < self._last:
                self.was_reset = True
                self.interrupt()
            else:
                self.total += value - self._last
        self._last = value
        rate = None
        if self._baseline is not None:
            base_value, base_at, base_latency_s = self._baseline
            if at - base_at < MIN_SPAN_S:
                return None
            # The value is from some moment of the query, so uneven delays blur the span.
            if abs(latency_s - base_latency_s) < 0.2 * (at - base_at):
                rate = (value - base_value) / (at - base_at)
        self._baseline = (value, at, latency_s)
        return rate

    def interrupt(self) -> None:
        """Start afresh, so that no rate spans a failure."""
        self._baseline = None
