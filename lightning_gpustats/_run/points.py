"""The one place where a log point waits for its parts. For the training thread, and nothing blocks."""

import math
from collections import deque
from collections.abc import Sequence

from lightning_gpustats._base import clock
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.job import Point
from lightning_gpustats._run.parts import Each
from lightning_gpustats._run.sink import Sink
from lightning_gpustats._timing.totals import StepTotals


class LogPoints:
    def __init__(self, context: Context, probes: Sequence[Probe], sinks: Sequence[Sink]) -> None:
        self.open_step: int | None = None
        """The log point that has come and has not been published."""
        self._context = context
        self._probes = probes
        self._every = context.job.log_every_n_steps
        self._prepare, self._request = (Each(probes, m, context.notices).tell for m in ("prepare", "request"))
        self._values = Each(probes, "values", context.notices).ask
        self._write = Each(sinks, "write", context.notices).tell
        self._parts: dict[int, dict[str, float]] = {}
        self._recent: deque[int] = deque([-1], maxlen=1024)
        self._charted = (StepTotals(), StepTotals())
        self._lacks_times = False
        self._prepared_step: int | None = None
        self._lead_s = self._needed_lead_s()
        self._step_ends = deque[float]([clock.now()], maxlen=3)

    def after_step(self, step: int, stopping: bool = False) -> None:
        self._step_ends.append(self._context.timer.since)
        if stopping or (step + 1) % self._every == 0:
            self.open(step)
        if not stopping:
            self.look_ahead(step)

    def look_ahead(self, step: int) -> None:
        """Warn the probes of the next point, if after another step it would be too late."""
        steps_left, ends = self._every - (step + 1) % self._every, self._step_ends
        if step + steps_left == self._prepared_step:
            return
        # The shorter of the last two, since it is better to ask early than late. 0 until there are two.
        step_s = min(ends[2] - ends[1], ends[1] - ends[0]) if len(ends) == 3 else 0.0
        if steps_left == 1 or 0 < (steps_left - 1) * step_s <= self._lead_s:
            self._prepared_step = step + steps_left
            if self._will_come(step + steps_left):
                self._prepare(step + steps_left, steps_left * step_s - self._context.channel.lead_s)

    def _will_come(self, step: int) -> bool:
        """A short call would otherwise wait, as it ends, for a reading that nobody charts."""
        job = self._context.job
        return job.stage == "fit" or step < (job.loop.batches() or math.inf)

    def open(self, step: int) -> None:
        if step > self._recent[-1]:
            self.open_step = step
            self._recent.append(step)
            self._request(step)
            self._context.timer.marks.follow_stream()
            self._lead_s = self._needed_lead_s()

    def _needed_lead_s(self) -> float:
        return max((probe.lead_s for probe in self._probes), default=0.0) + self._context.channel.lead_s

    def publish(self) -> None:
        """Hand the sinks the open point as far as it has come, and the late parts of earlier ones."""
        parts, context = self._parts, self._context
        if self.open_step is None and not (context.points or context.channel.points):
            return
        for inbox in (context.points, context.channel.points):
            while inbox:
                step, values = inbox.popleft()
                parts.setdefault(step, {}).update(values)
        if self.open_step is not None:
            step, self.open_step = self.open_step, None
            times = self._take_times()
            self._lacks_times = not times
            parts.setdefault(step, {}).update(times)
        for step in sorted(step for step in parts if step <= self._recent[-1]) if parts else ():
            if (values := parts.pop(step)) and step in reversed(self._recent):
                self._write(Point(step, values))

    def _take_times(self) -> dict[str, float]:
        """Steps that the device has not finished are carried into the next point."""
        timer = self._context.timer
        timer.read_marks()
        before, self._charted = self._charted, (timer.totals.steady.copy(), timer.totals.warmup.copy())
        if self._context.job.rank:
            return {}
        change = (now.since(earlier) for now, earlier in zip(self._charted, before, strict=True))
        return {key: value for values in self._values(*change) for key, value in values.items()}

    def forget_sinks(self) -> None:
        self._write = Each((), "write", self._context.notices).tell

    def close(self) -> None:
        """Where the device ran so far behind that the last point had no times, the last step gets them."""
        self.publish()
        if (
            self._lacks_times
            and (step := self._context.timer.step) is not None
            and (times := self._take_times())
        ):
            self._write(Point(step, times))
