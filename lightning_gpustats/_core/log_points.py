"""The one place where a log point waits for its values. For the training thread, and nothing blocks."""

import math
from collections import deque
from collections.abc import Sequence
from operator import attrgetter

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.dispatcher import Dispatcher
from lightning_gpustats._core.output import Output, Point
from lightning_gpustats._core.totals import Totals
from lightning_gpustats._util import clock

_REMEMBERED_POINTS = 1024
_SHARE_UNTIL_NEXT_LOOK = 0.8
_LEAST_STEPS_TO_FOLD_AHEAD = 8
"""Fewer take about as long to fold as the second reading does."""


class LogPoints:
    def __init__(self, context: Context, collectors: Sequence[Collector], outputs: Sequence[Output]) -> None:
        self.open_step: int | None = None
        """The log point that has come and has not been published."""
        self.due_step = 0
        """`after_step` has nothing to do before this step."""
        self.next_step = 0
        """The next log point's."""
        self.every = context.job.log_every_n_steps
        """Steps between points. An adapter may change it until the loop begins."""
        self._context = context
        self._collectors = collectors
        self._to_count = 1 - context.job.step_origin
        """Added to a step's number, it gives how many are done."""
        self._prepare = Dispatcher(collectors, "prepare", context.notices)
        self._request = Dispatcher(collectors, "request", context.notices)
        self._values = Dispatcher(collectors, "values", context.notices)
        self._write = Dispatcher(outputs, "write", context.notices)
        self._unwritten: dict[int, dict[str, float]] = {}
        self._opened_steps = deque([-1], maxlen=_REMEMBERED_POINTS)
        self._charted_steady = Totals()
        self._charted_warmup = Totals()
        self._lacks_times = False
        self._prepared_step: int | None = None
        self._pace = _Pace()

    def after_step(self, step: int, *, stopping: bool = False) -> None:
        """Opens a log point if one is due.

        The step that stops a run is a log point too, as it is for Lightning's loss.
        """
        tape = self._context.tape
        self._pace.note(tape.steps, tape.since)
        if stopping or (step + self._to_count) % self.every == 0:
            self.open(step)
            self._fold_ahead()
        if not stopping:
            self.look_ahead(step)

    def _fold_ahead(self) -> None:
        """Folds the finished steps now, while the GPU still works.

        A loop waits for the GPU to read the loss that it logs. All that `publish` does leaves the GPU idle.
        """
        tape = self._context.tape
        if tape.steps - tape.steps_at_read >= _LEAST_STEPS_TO_FOLD_AHEAD:
            tape.do_own_work(tape.read)

    def look_ahead(self, step: int) -> None:
        """Calls `prepare` for the next log point, unless that can safely wait for a later step."""
        steps_left = self.every - (step + self._to_count) % self.every
        point = step + steps_left
        self.due_step = self.next_step = point
        if point == self._prepared_step:
            return
        step_s = self._pace.step_s
        channel_lead_s = self._context.channel.lead_s
        lead_s = max(map(attrgetter("lead_s"), self._collectors), default=0.0) + channel_lead_s
        spare_steps = steps_left - 1 - lead_s / step_s if step_s else 1
        if steps_left > 1 and spare_steps > 0:
            # Steps may get quicker, so the next look comes before all the spare ones have passed.
            self.due_step = step + max(1, int(_SHARE_UNTIL_NEXT_LOOK * spare_steps))
            return
        self._prepared_step = point
        if self._will_come(point):
            self._prepare.call(point, steps_left * step_s - channel_lead_s, step_s)

    def _will_come(self, step: int) -> bool:
        """Tells whether the run will reach that log point.

        A short call would otherwise wait, as it ends, for a reading that nobody charts.
        """
        job = self._context.job
        return job.stage == "fit" or step < (job.loop.epoch_length() or math.inf)

    def open(self, step: int) -> None:
        if step > self._opened_steps[-1]:
            self.open_step = step
            self._opened_steps.append(step)
            self._request.call(step)

    def publish(self) -> None:
        """Hands the outputs the open point as far as it has come, and the late values of earlier ones."""
        inbox = self._context.channel.points
        if self.open_step is None and not inbox:
            return
        while inbox:
            step, values = inbox.popleft()
            self._unwritten.setdefault(step, {}).update(values)
        if self.open_step is not None:
            step = self.open_step
            self.open_step = None
            times = self._take_times()
            self._lacks_times = not times
            self._unwritten.setdefault(step, {}).update(times)
        for step in sorted(self._unwritten):
            if step > self._opened_steps[-1]:  # It was read ahead of its point.
                break
            values = self._unwritten.pop(step)
            if values and step in reversed(self._opened_steps):
                self._write.call(Point(step, values))

    def _take_times(self) -> dict[str, float]:
        """Returns the times to chart.

        Steps that the device has not finished are carried into the next point.
        """
        context = self._context
        context.tape.do_own_work(context.tape.read)
        if context.job.rank:
            return {}
        steady = context.ledger.steady.since(self._charted_steady)
        warmup = context.ledger.warmup.since(self._charted_warmup)
        self._charted_steady = context.ledger.steady.copy()
        self._charted_warmup = context.ledger.warmup.copy()
        times: dict[str, float] = {}
        for values in self._values.ask(steady, warmup):
            times.update(values)
        return times

    def close(self) -> None:
        """Publishes the last point.

        Where the device ran so far behind that the last point had no times, the last step gets them.
        """
        self.publish()
        step = self._context.tape.step
        if self._lacks_times and step is not None and (times := self._take_times()):
            self._write.call(Point(step, times))

    def forget_outputs(self) -> None:
        self._write.calls = []


class _Pace:
    """How long a step takes on the host just now.

    The ledger's mean step would not do: it is the GPU's, comes an interval late, and spans the whole run.
    """

    def __init__(self) -> None:
        self.step_s = 0.0
        """The shorter of the last two estimates, since to ask early does less harm. 0 until there are two."""
        self._last_estimate_s = 0.0
        self._steps = 0
        self._at = clock.now()

    def note(self, steps: int, at: float) -> None:
        estimate_s = (at - self._at) / max(1, steps - self._steps)
        self.step_s = min(estimate_s, self._last_estimate_s)
        self._last_estimate_s = estimate_s
        self._steps = steps
        self._at = at
