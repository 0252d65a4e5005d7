"""Charges each stretch of the GPU's idle time to its cause. All times are in microseconds."""

from collections import deque
from collections.abc import Iterator
from itertools import accumulate
from math import inf
from operator import attrgetter
from typing import NamedTuple

import msgspec

from lightning_gpustats._records.trace import (
    LAUNCH,
    LOADER,
    OTHER_HOST,
    PAGEABLE_COPY,
    QUEUED,
    SETUP,
    SYNC,
    UNKNOWN,
)
from lightning_gpustats._traces import names
from lightning_gpustats._traces.marks import TraceMarks
from lightning_gpustats._traces.recording import Activity, ActivityKind, ApiCall, Recording
from lightning_gpustats._traces.spans import Spans
from lightning_gpustats._traces.work import Work

COMPILING = "torch.compile"
LONG_QUEUED_US = 200.0
"""A GPU needs a few microseconds between two queued kernels, and never this long."""

_LONGEST_LAUNCH_US = 1000.0
"""A shorter pause between two launches is the usual cost of Python and torch's dispatcher."""
_LAUNCH_DELAY_US = 50.0
"""From the end of a launch call to the start of its work on an idle GPU, at most."""
_SLOW_CALL_US = 5000.0
"""A call that takes this long on an idle GPU is loading something, whatever its name."""


class Gap(msgspec.Struct, gc=False):
    """A stretch of idle time with one cause."""

    start: float
    end: float
    cause: str
    call: ApiCall | None = None
    """The call that is to blame. Failing that, the launch that ended the wait."""
    name: str = ""
    """Of the setup call."""

    @property
    def length(self) -> float:
        return self.end - self.start


class _Holdup(NamedTuple):
    """Something that keeps the host from launching."""

    cause: str
    name: str = ""
    call: ApiCall | None = None


def find(recording: Recording, work: Work, marks: TraceMarks) -> Iterator[Gap]:
    """Yields the idle gaps in the order of time. Their lengths add up to the idle time."""
    # Other threads, such as NCCL's watchdog and the one that pins batches, hold up no launch.
    calls = [call for call in recording.calls if call.thread in work.launching_threads]
    holdups = _holdups(calls, work, marks)
    lead = _LostLead(calls, work)
    busy_until = work.start
    for activity, queued_at in zip(work.activities, _queued_times(work), strict=True):
        start = busy_until
        end = activity.start
        busy_until = max(busy_until, activity.end)
        if end <= start:
            continue
        if activity.launch is None:
            yield Gap(start, end, UNKNOWN)
            continue
        if queued_at <= start:
            yield Gap(start, end, QUEUED)
            continue
        # Work from before the recording is not counted, but while it ran the GPU waited for nobody.
        host_start = min(end, start + work.earlier_busy.within(start, end))
        host_end = end if end - queued_at <= _LAUNCH_DELAY_US else max(host_start, queued_at)
        if host_start > start:
            yield Gap(start, host_start, QUEUED)
        yield from _charge_host(host_start, host_end, activity.launch, holdups, lead)
        if host_end < end:
            yield Gap(host_end, end, QUEUED)


def _charge_host(
    start: float, end: float, launch: ApiCall, holdups: Spans[_Holdup], lead: "_LostLead"
) -> Iterator[Gap]:
    for part_start, part_end, holdup in holdups.split(start, end):
        if holdup and holdup.cause == SYNC and part_end - part_start >= LONG_QUEUED_US:
            yield Gap(part_start, part_end, QUEUED)  # The sync waits for work that the trace lacks.
            continue
        if holdup:
            yield Gap(part_start, part_end, holdup.cause, holdup.call or launch, holdup.name)
            continue
        rest_start = min(part_end, part_start + lead.spend(part_start, part_end))
        if rest_start > part_start:
            yield Gap(part_start, rest_start, SYNC, lead.sync)
        if rest_start < part_end:
            cause = LAUNCH if part_end - part_start <= _LONGEST_LAUNCH_US else OTHER_HOST
            yield Gap(rest_start, part_end, cause, launch)


def _queued_times(work: Work) -> list[float]:
    """Returns for each activity since when it, or one that runs after it, has been in the GPU's queue."""
    latest_first = map(_handed_over, reversed(work.activities))
    return list(accumulate(latest_first, min))[::-1]


def _handed_over(activity: Activity) -> float:
    if activity.launch is None:
        return inf
    if activity.kind is ActivityKind.COPY and names.is_to_host(activity.name):
        return activity.launch.start  # The rest of the call only waits for the result.
    return activity.launch.end


def _pageable_copy_calls(work: Work) -> Iterator[ApiCall]:
    for activity in work.activities:
        is_pageable = activity.kind is ActivityKind.COPY and names.is_pageable(activity.name)
        if is_pageable and activity.launch and activity.launch.thread in work.launching_threads:
            yield activity.launch


def _holdups(calls: list[ApiCall], work: Work, marks: TraceMarks) -> Spans[_Holdup]:
    holdups = Spans[_Holdup]()
    for start, end, _ in marks.loader_calls:
        holdups.add(start, end, _Holdup(LOADER))
    for start, end in _compilations(marks):
        holdups.add(start, end, _Holdup(SETUP, COMPILING))
    for call in calls:
        is_slow = call.end - call.start >= _SLOW_CALL_US
        if names.is_setup(call.name) or (is_slow and not _may_wait(call)):
            holdups.add(call.start, call.end, _Holdup(SETUP, call.name, call))
        elif call.end - call.start >= LONG_QUEUED_US and names.only_waits(call.name):
            holdups.add(call.start, call.end, _Holdup(SYNC, call=call))
    for call in _pageable_copy_calls(work):
        holdups.add(call.start, call.end, _Holdup(PAGEABLE_COPY, call=call))
    return holdups


def _compilations(marks: TraceMarks) -> Iterator[tuple[float, float]]:
    for thread in marks.threads:
        for spans in (thread.annotations, thread.operators):
            if compiling := set(filter(names.is_compiling, set(spans.labels))):
                yield from ((start, end) for start, end, name in spans if name in compiling)


def _may_wait(call: ApiCall) -> bool:
    return names.is_sync(call.name) or "Memcpy" in call.name


class _LostLead:
    """How much further the host would be, had it not waited in a sync.

    Waiting is no loss while the GPU is busy. But the host could have launched more in that time, so the idle
    time after a sync is its fault, up to the length of the wait. Beyond that, the host was too slow anyway.
    """

    def __init__(self, calls: list[ApiCall], work: Work) -> None:
        sync_names = set(filter(names.is_sync, {call.name for call in calls}))
        syncs = [call for call in calls if call.name in sync_names]
        # The wait of `.item()` lies inside its copy call. The stream sync that follows returns at once.
        syncs += _pageable_copy_calls(work)
        self._coming = deque(sorted(syncs, key=attrgetter("start")))
        self._busy = work.busy
        self._left = 0.0
        self.sync: ApiCall | None = None
        """The one that cost the lead."""

    def spend(self, start: float, end: float) -> float:
        """Returns how much of this idle stretch the lead would have filled. Call it in the order of time."""
        while self._coming and self._coming[0].start <= start:
            sync = self._coming.popleft()
            waited = self._busy.within(sync.start, sync.end)
            if waited > self._left:
                self._left = waited
                self.sync = sync
        spent = min(self._left, end - start)
        self._left -= spent
        return spent
