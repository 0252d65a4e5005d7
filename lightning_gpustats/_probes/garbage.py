"""Times the garbage collections that walk old objects. Whichever thread sets one off, all stand still."""

import gc
from collections import deque
from collections.abc import Mapping
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any

from lightning_gpustats._base import clock
from lightning_gpustats._probes.hotspots import Hotspots
from lightning_gpustats._probes.probe import Context, Probe
from lightning_gpustats._records.job import Work


class GarbageProbe(Probe):
    name = "garbage collection"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._log: deque[Any] = deque(maxlen=4096)
        self._callbacks: list[Any] = []
        self._start: Any = None
        self._collections = Hotspots()

    def begin_loop(self) -> None:
        """The callbacks are made of built-ins alone.

        The handler of a Ctrl-C or an alarm that came during the collection would run in one written in
        Python, and what a callback raises is discarded. Each is called with "start" or "stop", and a dict.
        """
        latest: dict[str, object] = {}
        labels = map(attrgetter("label"), repeat(self.context.timer))
        entries = zip(
            iter(latest.popitem, None), iter(clock.now, None), iter(gc.get_count, None), labels, strict=True
        )
        log_one = property(partial(next, map(self._log.append, entries)))
        recorder = type("Recorder", (), {"start": log_one, "stop": log_one})()
        self._callbacks = [latest.__setitem__, partial(getattr, recorder)]
        gc.callbacks += self._callbacks

    def end_batch(self, work: Work, step: int | None) -> None:
        while self._log:
            (phase, info), at, counts, label = self._log.popleft()
            if phase == "start":
                self._start = at, counts
            elif info["generation"] and self._start and self.context.timer.steady:
                began_at, counts = self._start
                is_full, limits = info["generation"] == 2, gc.get_threshold()
                was_due = gc.isenabled() and 0 < limits[0] < counts[0] and limits[2] < counts[2]
                kind = "explicit" if is_full and not was_due else "automatic"
                self._collections.add((label, kind, None), at - began_at, is_full)

    def report(self) -> Mapping[str, object]:
        return {"collections": self._collections.records(0)}

    def close(self, deadline: clock.Deadline, error: BaseException | None) -> None:
        while self._callbacks:
            gc.callbacks.remove(self._callbacks.pop())
