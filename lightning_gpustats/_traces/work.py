"""The GPU work that counts, and how its time divides. The definitions are those of TraceLens."""

from collections.abc import Callable
from operator import attrgetter

from lightning_gpustats._traces import names
from lightning_gpustats._traces.recording import Activity, ActivityKind, Recording
from lightning_gpustats._traces.spans import Cover

_COMPUTE = (ActivityKind.KERNEL, ActivityKind.MEMSET)
_MOST_CLOCK_ERROR_US = 1e6


class Work:
    """Times are in microseconds."""

    def __init__(self, recording: Recording) -> None:
        self.activities: list[Activity] = []
        """In the order of their starts."""
        self.earlier: list[Activity] = []
        """Launched before the recording began. They are part of a step whose beginning is missing."""
        self.impossible_count = 0
        """Those that start long before their launch, as when the driver lost their time."""
        self._sort_out(recording)

        self.start = self.activities[0].start if self.activities else 0.0
        self.total = max((each.end for each in self.activities), default=0.0) - self.start
        self.busy = self.cover(lambda each: True)
        self.earlier_busy = Cover((each.start, each.end) for each in self.earlier)
        self.compute = self.cover(lambda each: each.kind in _COMPUTE)
        self.collectives = self.cover(lambda each: each.kind is ActivityKind.COLLECTIVE)
        self._all_but_copies = self.cover(lambda each: each.kind is not ActivityKind.COPY)
        self.kernels = [
            each for each in self.activities if each.kind in (ActivityKind.KERNEL, ActivityKind.COLLECTIVE)
        ]
        self.launching_threads = {each.launch.thread for each in self.kernels if each.launch}

    def _sort_out(self, recording: Recording) -> None:
        calls = {call.correlation: call for call in recording.calls if call.correlation is not None}
        has_launches = any(each.correlation in calls for each in recording.activities)
        for activity in sorted(recording.activities, key=attrgetter("start")):
            if activity.correlation is not None:
                activity.launch = calls.get(activity.correlation)
            if activity.launch is None and has_launches:
                self.earlier.append(activity)
            elif activity.launch and activity.start < activity.launch.start - _MOST_CLOCK_ERROR_US:
                self.impossible_count += 1
            else:
                self.activities.append(activity)

    def cover(self, is_wanted: Callable[[Activity], bool]) -> Cover:
        return Cover((each.start, each.end) for each in self.activities if is_wanted(each))

    @property
    def communication(self) -> float:
        """Collectives, while no compute runs."""
        return max(0.0, self._all_but_copies.length - self.compute.length)

    @property
    def copying(self) -> float:
        """Copies, while nothing else runs."""
        return max(0.0, self.busy.length - self._all_but_copies.length)

    @property
    def idle(self) -> float:
        return max(0.0, self.total - self.busy.length)

    def transfers(self) -> dict[str, float]:
        """Returns by name the time of copies between the host and the GPU while no kernel runs."""
        times: dict[str, float] = {}
        counted_until = self.start
        for copy in self.activities:
            if copy.kind is not ActivityKind.COPY or not (
                names.is_to_gpu(copy.name) or names.is_to_host(copy.name)
            ):
                continue
            start = max(copy.start, counted_until)
            if copy.end > start:
                exposed = copy.end - start - self._all_but_copies.within(start, copy.end)
                times[copy.name] = times.get(copy.name, 0.0) + exposed
                counted_until = copy.end
        return times
