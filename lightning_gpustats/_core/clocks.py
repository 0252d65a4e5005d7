"""The two clocks that a mark can be placed on: the host's, and the GPU's. For the training thread."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import torch

from lightning_gpustats._core.cuda_objects import CudaObjectOwner
from lightning_gpustats._core.events import EventPool
from lightning_gpustats._private_api import streams
from lightning_gpustats._records.labels import COMPUTE
from lightning_gpustats._util import clock
from lightning_gpustats._util.signals import ignoring, pass_on_if_signalled

UNREADABLE = -1.0
"""Stands for a span that the device would not tell."""
MOST_STREAMS = 4
"""Each stream that is followed costs an event at every mark."""
DEFAULT_STREAM = 0

Stamp = Any
"""A moment on one of these clocks. Only that clock knows what it holds."""


class HostClock:
    """The host's clock. A stamp is the time itself."""

    def __init__(self, cuda_objects: CudaObjectOwner | None = None) -> None:
        self.cuda_objects = cuda_objects or CudaObjectOwner()
        """For all of the run's objects that are freed through CUDA."""

    def stamp(self, ended: str = "", begun: str = "") -> Stamp | None:
        """Returns the moment at which the work queued so far is done, if it can be noted.

        The labels tell a GPU's streams apart: one is training's if the model's work begins on it, and only
        the end of that work waits for them all. A label that is merely resumed has not `begun`.
        """
        return clock.now()

    def has_passed(self, stamp: Stamp) -> bool:
        """Tells whether this stamp, and so every earlier one, can be read. Does not block."""
        return True

    def spans(self, stamps: Sequence[Stamp]) -> list[float]:
        """Returns the seconds between neighbours. All the stamps but the last are used up."""
        return [later - earlier for earlier, later in pairwise(stamps)]

    def spans_by_batch(self, stamps: Sequence[Stamp], ends: Iterable[int]) -> list[float]:
        """Returns what `spans` does. `ends` are the places of the stamps that end a batch."""
        return self.spans(stamps)

    def is_readable(self) -> bool:
        """Tells whether stamps can be read.

        False after an error of the device's. Then no stamp seems to have passed.
        """
        return True

    def follow(self, stream: torch.cuda.Stream) -> None:
        """Makes later stamps wait for this stream's work too."""

    def close(self) -> None:
        """Lets go of the stamps, since the run has ended and none is read again."""
        self.cuda_objects.free()


class Events(list[int]):
    """The stamp of a mark on CUDA: indices into the pool, one for each followed stream."""

    leading = 1
    """How many of the first ones are on streams that a step always waits for. Others may run on behind it."""


class CudaClock(HostClock):
    """The GPU's clock.

    A stamp is a list of events, one on each stream that training was seen to use. The last to pass counts.

    So a phase gets its work's time whichever stream ran it, and work that ran beside other work counts once.
    """

    def __init__(self, device: torch.device, cuda_objects: CudaObjectOwner | None = None) -> None:
        super().__init__(cuda_objects)
        self.pool = EventPool(self.cuda_objects)
        self.index = torch.cuda.current_device() if device.index is None else device.index
        self._current_handle = streams.handle_finder()
        self._followed: dict[int, torch.cuda.Stream] = {}
        """By handle, in the order in which they were met."""
        self._computing_on: int | None = None
        """The handle of the stream on which the latest forward, backward or optimizer began."""
        self._has_met_several = False

    @property
    def knows_only_the_default_stream(self) -> bool:
        return not self._has_met_several and DEFAULT_STREAM in self._followed

    @property
    def has_met_several_streams(self) -> bool:
        return self._has_met_several

    def follow(self, stream: torch.cuda.Stream) -> None:
        followed = self._followed
        if stream.cuda_stream in followed:
            return
        if streams.is_external(stream):  # Its owner may destroy it, and to record on it then would crash.
            self._has_met_several = True
            return
        if len(followed) == MOST_STREAMS:  # As where a loop makes a new one for each step.
            _, oldest_side_stream, *_ = followed
            del followed[oldest_side_stream]
        followed[stream.cuda_stream] = stream
        self._has_met_several |= len(followed) > 1

    def stamp(self, ended: str = "", begun: str = "") -> list[int] | None:
        try:
            if self.pool.is_off_limits():
                return None
            handle = self._current_handle(self.index)
            if handle in self._followed and not self._has_met_several:
                self._computing_on = handle
                return self.pool.record(self._followed.values())
            if begun in COMPUTE and handle not in self._followed:
                self.follow(torch.cuda.current_stream(self.index))
            stamp = self._stamp_among_several(handle, ended)
            if begun in COMPUTE:
                self._computing_on = handle
            return stamp
        except RuntimeError as error:
            pass_on_if_signalled(error)
            return None

    def _stamp_among_several(self, handle: int, ended: str) -> Events | None:
        """Places a stamp where several streams are followed.

        A stream that is current only outside the model's work, as a prefetcher's is, is not followed.
        """
        streams_now = self._followed
        is_trainings = handle in (self._computing_on, DEFAULT_STREAM) or not streams_now
        if is_trainings and handle not in streams_now:
            current = torch.cuda.current_stream(self.index)
            self.follow(current)
            streams_now = {**streams_now, handle: current}
        leading = [known for known in streams_now if known in (self._computing_on, DEFAULT_STREAM)]
        beside = [known for known in streams_now if known not in leading]
        in_order = leading + beside if ended in COMPUTE or not leading else leading
        recorded = self.pool.record([streams_now[known] for known in in_order])
        if recorded is None:
            return None
        events = Events(recorded)
        events.leading = len(leading) or 1
        return events

    def has_passed(self, stamp: list[int]) -> bool:
        return self.pool.have_passed(stamp[: _leading(stamp)])

    def is_readable(self) -> bool:
        return self.pool.does_cuda_answer()

    def spans(self, stamps: Sequence[list[int]]) -> list[float]:
        events = self.pool.events
        try:
            if self._has_met_several:
                return self._spans_over_streams(stamps)
            return [
                events[earlier].elapsed_time(events[later]) / 1000
                for (earlier,), (later,) in pairwise(stamps)
            ]
        except RuntimeError as error:  # A stream that is no longer followed has not got there yet.
            pass_on_if_signalled(error)
            return [self._span_if_readable(pair) for pair in pairwise(stamps)]
        finally:
            self.pool.give_back(chain.from_iterable(stamps[:-1]))

    def spans_by_batch(self, stamps: Sequence[list[int]], ends: Iterable[int]) -> list[float]:
        if not self._has_met_several:
            return self.spans(stamps)
        batches = [stamps[first : last + 1] for first, last in pairwise([0, *ends]) if last > first]
        return [span for batch in batches for span in self.spans(batch)]

    def _spans_over_streams(self, stamps: Sequence[list[int]]) -> list[float]:
        origin = stamps[0][0]
        first, *middle, last = ([self._seconds_to(origin, index) for index in stamp] for stamp in stamps)
        began_at = max(first[: _leading(stamps[0])])
        ended_at = max(last[: _leading(stamps[-1])])
        if math.inf in (began_at, ended_at):
            return [UNREADABLE] * (len(stamps) - 1)
        # Work that outlasts the step ran in the background, and the step did not wait for it.
        done_at = [max((at for at in times if at <= ended_at), default=began_at) for times in middle]
        return [
            later - earlier for earlier, later in pairwise(accumulate([began_at, *done_at, ended_at], max))
        ]

    def _seconds_to(self, origin: int, index: int) -> float:
        return (
            self.pool.seconds_between(origin, index) if self.pool.have_passed([origin, index]) else math.inf
        )

    def _span_if_readable(self, pair: Sequence[list[int]]) -> float:
        with ignoring(RuntimeError):
            return self._spans_over_streams(pair)[0]
        return UNREADABLE

    def close(self) -> None:
        self.pool.close()


def _leading(stamp: list[int]) -> int:
    return stamp.leading if isinstance(stamp, Events) else 1


def clock_for(device: torch.device, cuda_objects: CudaObjectOwner | None = None) -> HostClock:
    return CudaClock(device, cuda_objects) if device.type == "cuda" else HostClock(cuda_objects)
