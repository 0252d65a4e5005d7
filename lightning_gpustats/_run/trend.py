"""Memory over a run of any length, in a few evenly spaced points."""

from lightning_gpustats._records.summary import Trend

_MAX_POINTS = 48


class TrendRecorder:
    """When it is full it drops every other point, and from then on takes one half as often."""

    def __init__(self) -> None:
        self._every = 1
        self._points: list[tuple[float | None, float]] = []

    def add(self, gpu_mib: float | None, host_mib: float) -> int:
        """Returns the steps until the next point."""
        self._points.append((gpu_mib, host_mib))
        if len(self._points) > _MAX_POINTS:
            self._points = self._points[::2]
            self._every *= 2
        return self._every

    def gpu(self) -> Trend:
        return Trend(self._every, tuple(round(gpu, 1) for gpu, _ in self._points if gpu is not None))

    def host(self) -> Trend:
        return Trend(self._every, tuple(round(host, 1) for _, host in self._points))
