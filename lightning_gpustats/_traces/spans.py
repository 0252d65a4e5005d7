"""Stretches of time, and quick answers about them. All times are in microseconds."""

import operator
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from math import inf
from typing import Generic, TypeVar

T = TypeVar("T")

NO_SPAN = -1


class Cover:
    """The time that lies in at least one of some intervals."""

    def __init__(self, intervals: Iterable[tuple[float, float]]) -> None:
        """Joins intervals, which must come in the order of their starts."""
        self._starts = array("d")
        self._ends = array("d")
        covered_until = -inf
        for start, end in intervals:
            if start > covered_until:
                self._starts.append(start)
                self._ends.append(end)
                covered_until = end
            elif end > covered_until:
                self._ends[-1] = covered_until = end
        lengths = map(operator.sub, self._ends, self._starts)
        self._length_before = array("d", accumulate(lengths, initial=0.0))
        self.length = self._length_before[-1]

    def within(self, start: float, end: float) -> float:
        """Returns how much of it lies between two times."""
        return self._until(end) - self._until(start)

    def _until(self, time: float) -> float:
        index = bisect_right(self._starts, time) - 1
        if index < 0:
            return 0.0
        return self._length_before[index] + (min(time, self._ends[index]) - self._starts[index])


class Spans(Generic[T]):
    """Labelled intervals that nest, as calls do. Each instant belongs to the innermost one that holds it.

    They lie in columns, since a trace may have millions. Add all of them before asking anything.
    """

    def __init__(self) -> None:
        self.starts = array("d")
        self.ends = array("d")
        self.labels: list[T] = []

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[tuple[float, float, T]]:
        return zip(self.starts, self.ends, self.labels, strict=True)

    def add(self, start: float, end: float, label: T) -> None:
        self.starts.append(start)
        self.ends.append(end)
        self.labels.append(label)

    def index_at(self, time: float) -> int:
        """Returns the index of the innermost span, or NO_SPAN."""
        edges, owners = self._innermost
        return owners[bisect_right(edges, time) - 1]

    def label_at(self, time: float) -> T | None:
        return self._label(self.index_at(time))

    def split(self, start: float, end: float) -> Iterator[tuple[float, float, T | None]]:
        """Yields the parts of an interval, each with the label of its innermost span."""
        edges, owners = self._innermost
        index = bisect_right(edges, start)
        while start < end:
            stop = min(end, edges[index])
            if stop > start:
                yield start, stop, self._label(owners[index - 1])
            start = stop
            index += 1

    def own_times(self, start: float = -inf, end: float = inf) -> dict[T, float]:
        """Returns the time by label, without the time of the spans inside."""
        times = defaultdict[T, float](float)
        for part_start, part_end, label in self.split(start, end):
            if label is not None:
                times[label] += part_end - part_start
        return times

    def _label(self, index: int) -> T | None:
        return None if index == NO_SPAN else self.labels[index]

    @cached_property
    def _innermost(self) -> tuple["array[float]", "array[int]"]:
        """The times at which the innermost span changes, and which it is from each time on."""
        starts = self.starts
        ends = self.ends
        edges = array("d", [-inf])
        owners = array("i", [NO_SPAN])
        open_spans: list[int] = []

        def close_until(time: float) -> None:
            while open_spans and (end := ends[open_spans[-1]]) <= time:
                # Rounding can make a span outlast the one around it. Then both end here.
                while open_spans and ends[open_spans[-1]] <= end:
                    open_spans.pop()
                edges.append(end)
                owners.append(open_spans[-1] if open_spans else NO_SPAN)

        outermost_first = sorted(range(len(self)), key=ends.__getitem__, reverse=True)
        outermost_first.sort(key=starts.__getitem__)
        for index in outermost_first:
            close_until(starts[index])
            edges.append(starts[index])
            owners.append(index)
            open_spans.append(index)
        close_until(inf)
        edges.append(inf)
        return edges, owners
