"""A run's call paths as flame graphs for the page, and in speedscope's file format."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.stacks import TRAINING_THREAD, Call
from lightning_gpustats._topics import phrases
from lightning_gpustats._util.units import duration

_LEAST_WIDTH = 0.004
_LEAST_THREAD_SHARE = 0.005
_DEEPEST = 64


class Visit(NamedTuple):
    """One call, as a walk through its thread's tree meets it."""

    places: tuple[int, ...]
    """Of the calls that lead to it from the thread, with its own last."""
    start_s: float
    """Where it begins, with the largest calls laid out first."""
    own_s: float
    """Without its callees."""


class Box(NamedTuple):
    name: str
    tip: str
    kind: str
    row: int
    left: float
    width: float


class FlameGraph(NamedTuple):
    title: str
    rows: int
    boxes: list[Box]


def _by_thread(calls: Sequence[Call]) -> Iterator[tuple[Call, list[Visit]]]:
    """Groups the calls by thread.

    A file may be damaged, so only a call that comes after its caller counts.
    """
    callees = defaultdict[int | None, list[int]](list)
    for place, call in sorted(enumerate(calls), key=lambda entry: -entry[1].seconds):
        if call.seconds > 0 and (call.parent is None or call.parent < place):
            callees[call.parent].append(place)

    def walk(place: int, places: tuple[int, ...], start_s: float) -> Iterator[Visit]:
        inner = callees[place] if len(places) < _DEEPEST else []
        yield Visit(
            places, start_s, max(0.0, calls[place].seconds - sum(calls[each].seconds for each in inner))
        )
        for each in inner:
            yield from walk(each, (*places, each), start_s)
            start_s += calls[each].seconds

    for root in sorted(callees[None]):
        yield calls[root], list(walk(root, (), 0.0))


def _title(thread: Call) -> str:
    if thread.thread == TRAINING_THREAD:
        return f"The training thread: {duration(thread.seconds)} of wall time"
    name = f"The thread {thread.thread}" if thread.thread else "Another thread"
    return f"{name}: {duration(thread.seconds)} of CPU time"


def flame_graphs(calls: Sequence[Call]) -> list[FlameGraph]:
    """Returns a graph for each thread with a notable share of the time. Callers stand above their callees."""
    least_s = _LEAST_THREAD_SHARE * max((call.seconds for call in calls), default=0.0)
    graphs = []
    for thread, visits in _by_thread(calls):
        boxes = [_box(calls[visit.places[-1]], visit, thread.seconds) for visit in visits if visit.places]
        boxes = [box for box in boxes if box.width >= _LEAST_WIDTH]
        if boxes and thread.seconds >= least_s:
            graphs.append(FlameGraph(_title(thread), 1 + max(box.row for box in boxes), boxes))
    return graphs


def _box(call: Call, visit: Visit, total_s: float) -> Box:
    place = Place(call.file, call.line, call.function)
    share = call.seconds / total_s
    kind = "gs-phase"
    tip = call.function
    if call.file:
        kind = "gs-library" if phrases.is_in_library(place) or "/lib/python" in call.file else "gs-yours"
        tip = phrases.place(place)
    tip += f", {duration(call.seconds)} ({share:.0%})"
    return Box(call.function, tip, kind, len(visit.places) - 1, visit.start_s / total_s, share)


def as_speedscope(calls: Sequence[Call], name: str) -> str:
    """Returns the call paths in speedscope's format.

    Each thread is one sampled profile, and a path is one sample that weighs its own time.
    """
    frames = [
        {"name": call.function or call.thread} | ({"file": call.file, "line": call.line} if call.file else {})
        for call in calls
    ]
    profiles = []
    for thread, visits in _by_thread(calls):
        weighing = [visit for visit in visits if visit.own_s > 0]
        profiles.append(
            {
                "type": "sampled",
                "name": _title(thread),
                "unit": "seconds",
                "startValue": 0,
                "endValue": sum(visit.own_s for visit in weighing),
                "samples": [visit.places for visit in weighing],
                "weights": [visit.own_s for visit in weighing],
            }
        )
    document = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "name": name,
        "exporter": "lightning-gpustats",
        "shared": {"frames": frames},
        "profiles": profiles,
    }
    return json.dumps(document) + "\n"
