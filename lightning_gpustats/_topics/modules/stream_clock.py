"""The GPU's clock for timing modules, which may run side by side on several streams."""

from bisect import bisect_right, insort
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from lightning_gpustats._core.clocks import UNREADABLE, HostClock
from lightning_gpustats._core.events import EventPool
from lightning_gpustats._private_api import streams
from lightning_gpustats._util.signals import ignoring


class StreamStamp(NamedTuple):
    event: int
    stream: int
    """Its handle."""


class StreamClock(HostClock):
    """A stamp is one event on the current stream. So spans overlap where streams do."""

    def __init__(self, device: torch.device, tapes_clock: HostClock) -> None:
        """`tapes_clock` is told of each stream that a module runs on."""
        super().__init__(tapes_clock.custody)
        self._device = device
        self._tapes_clock = tapes_clock
        self._pool = EventPool(self.custody)
        self._current_handle = streams.handle_finder()
        self._stream = torch.cuda.current_stream(device)
        self._last_events: dict[int, int] = {}
        """By stream."""

    def stamp(self) -> StreamStamp | None:
        with ignoring(RuntimeError):
            if self._pool.is_off_limits():
                return None
            if self._current_handle(self._stream.device_index) != self._stream.cuda_stream:
                self._stream = torch.cuda.current_stream(self._device)
                self._tapes_clock.follow(self._stream)
            if recorded := self._pool.record([self._stream]):
                self._last_events[self._stream.cuda_stream] = recorded[0]
                return StreamStamp(recorded[0], self._stream.cuda_stream)
        return None

    def has_passed(self, stamp: StreamStamp) -> bool:
        return self._pool.have_passed(self._last_events.values())

    def spans(self, stamps: Sequence[StreamStamp]) -> list[float]:
        spans = [UNREADABLE] * (len(stamps) - 1)
        with ignoring(RuntimeError):
            times = [self._pool.seconds_between(stamps[0].event, stamp.event) for stamp in stamps]
            spans = own_spans([stamp.stream for stamp in stamps], times)
        self._pool.give_back(stamp.event for stamp in stamps[:-1])
        return spans


def own_spans(stream_handles: Sequence[int], times: Sequence[float]) -> list[float]:
    """The seconds of work before each stamp but the first, without waits for other streams.

    A stream can wait only for work that the host has queued on another before it left that one. So a stretch
    begins at its stream's previous stamp, or later, when such work was done.
    """
    previous_at: dict[int, float] = {}
    left_streams_done_at: list[float] = []
    spans = []
    for (earlier_stream, earlier_at), (stream, ended_at) in pairwise(zip(stream_handles, times, strict=True)):
        previous_at[earlier_stream] = earlier_at
        if stream != earlier_stream:
            insort(left_streams_done_at, earlier_at)
        done_before = bisect_right(left_streams_done_at, ended_at)
        starts = left_streams_done_at[done_before - 1 : done_before]
        if stream in previous_at:
            starts.append(previous_at[stream])
        spans.append(max(0.0, ended_at - max(starts, default=ended_at)))
    return spans
