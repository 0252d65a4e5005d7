"""Times the garbage collections that walk old objects. Whichever thread sets one off, all stand still."""

import gc
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any

from lightning_gpustats._core.collector import Collector
from lightning_gpustats._core.context import Context
from lightning_gpustats._core.sampling.line_times import LineTimes, Spot
from lightning_gpustats._core.step import StepBatch
from lightning_gpustats._records.labels import MEASURING
from lightning_gpustats._records.pauses import PausesOfRank
from lightning_gpustats._util import clock

_MOST_UNREAD = 4096
_OLDEST_GENERATION = 2


class GcPauseCollector(Collector):
    name = "garbage collection"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._log: deque[Any] = deque(maxlen=_MOST_UNREAD)
        self._callbacks: list[Any] = []
        self._began: tuple[float, tuple[int, int, int]] | None = None
        """When the collection under way began, and the collector's counts then."""
        self._collections = LineTimes()

    def start(self) -> None:
        """Adds two callbacks, which together log each start and stop of a collection.

        They are made of built-ins alone. A Ctrl-C or an alarm that came during a collection would have its
        handler run inside a callback written in Python, and what a callback raises is discarded.
        """
        # The first callback keeps its two arguments: "start" or "stop", and a dict about the collection.
        arguments: dict[str, object] = {}
        keep_arguments = arguments.__setitem__
        # Each entry is made only when it is asked for, from the values of that moment.
        entries = zip(
            iter(arguments.popitem, None),
            iter(clock.now, None),
            iter(gc.get_count, None),
            map(attrgetter("is_steady"), repeat(self.context.tape)),
            strict=True,
        )
        # The second is getattr, which reads the property "start" or "stop". Reading it logs one entry.
        log_one = property(partial(next, map(self._log.append, entries)))
        recorder = type("Recorder", (), {"start": log_one, "stop": log_one})()
        self._callbacks = [keep_arguments, partial(getattr, recorder)]
        gc.callbacks += self._callbacks

    def on_steps(self, block: StepBatch) -> None:
        while self._log and block.times and self._log[0][1] <= block.times[-1]:
            (phase, about), at, counts, is_steady = self._log.popleft()
            label = block.labels[bisect_left(block.times, at)]
            if phase == "start":
                self._began = (at, counts)
            elif about["generation"] and is_steady and self._began and label != MEASURING:
                began_at, counts_before = self._began
                is_full = about["generation"] == _OLDEST_GENERATION
                kind = "explicit" if is_full and not _was_due(counts_before) else "automatic"
                self._collections.add(Spot(label, kind, None), at - began_at, samples=int(is_full))

    def evidence(self) -> Iterator[PausesOfRank]:
        yield PausesOfRank(collections=self._collections.records(0))

    def stop(self, deadline: clock.Deadline, error: BaseException | None) -> None:
        while self._callbacks:
            gc.callbacks.remove(self._callbacks.pop())


def _was_due(counts: tuple[int, int, int]) -> bool:
    """Tells whether Python would have begun a full collection by itself, at these counts."""
    limits = gc.get_threshold()
    return gc.isenabled() and 0 < limits[0] < counts[0] and limits[2] < counts[2]
