"""The clocks for timing modules. On a GPU, modules may run side by side on several streams."""

from bisect import bisect_right, insort
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from lightning_gpustats._core.clocks import HostClock, Stamp
from lightning_gpustats._core.events import EventPool
from lightning_gpustats._private_api import streams
from lightning_gpustats._util import clock
from lightning_gpustats._util.signals import ignoring


class ModuleClock:
    """The host's clock, for modules."""

    has_several_streams = False

    def stamp(self, *, is_after_work: bool) -> Stamp | None:
        """Returns None where none can be placed. `is_after_work`: nothing since the last can have waited."""
        return clock.now()

    def have_passed(self, stamps: Sequence[Stamp]) -> bool:
        """Tells whether all of them can be read. Does not block."""
        return True

    def spans(self, stamps: Sequence[Stamp]) -> list[float] | None:
        """Returns the seconds of work between neighbours, or None after a CUDA error."""
        return [later - earlier for earlier, later in pairwise(stamps)]


class StreamStamp(NamedTuple):
    event: int
    stream: int
    """Its handle."""
    is_after_work: bool


class StreamClock(ModuleClock):
    """The GPU's clock, for modules.

    A stamp is one event on the current stream. So spans overlap where streams do.
    """

    def __init__(self, device: torch.device, tapes_clock: HostClock) -> None:
        """Makes a clock for the modules. `tapes_clock` is told of each stream that a module runs on."""
        self._device = device
        self._tapes_clock = tapes_clock
        self._pool = EventPool(tapes_clock.cuda_objects)
        self._current_handle = streams.handle_finder()
        self._stream: torch.cuda.Stream | None = None

    def stamp(self, *, is_after_work: bool) -> StreamStamp | None:
        with ignoring(RuntimeError):
            if self._pool.is_off_limits():
                return None
            stream = self._current_stream()
            if recorded := self._pool.record([stream]):
                return StreamStamp(recorded[0], stream.cuda_stream, is_after_work)
        return None

    def _current_stream(self) -> torch.cuda.Stream:
        before = self._stream
        if before and self._current_handle(before.device_index) == before.cuda_stream:
            return before
        self._stream = torch.cuda.current_stream(self._device)
        self._tapes_clock.follow(self._stream)
        self.has_several_streams |= before is not None
        return self._stream

    def have_passed(self, stamps: Sequence[StreamStamp]) -> bool:
        last_by_stream = {stamp.stream: stamp.event for stamp in stamps}
        return self._pool.have_passed(last_by_stream.values())

    def spans(self, stamps: Sequence[StreamStamp]) -> list[float] | None:
        with ignoring(RuntimeError):
            times = [self._pool.seconds_between(stamps[0].event, stamp.event) for stamp in stamps]
            self._pool.give_back(stamp.event for stamp in stamps)
            return _without_waits(stamps, times)
        return None


def _without_waits(stamps: Sequence[StreamStamp], times: Sequence[float]) -> list[float]:
    """Returns the seconds before each stamp but the first, less those spent waiting for another stream.

    A stream can wait only for work that the host has queued on another, before it left that one. So a stretch
    begins at its stream's previous stamp or, if it may have waited, when the last such work was done.
    """
    previous_at: dict[int, float] = {}
    left_streams_done_at: list[float] = []
    spans = []
    for (earlier, earlier_at), (stamp, ended_at) in pairwise(zip(stamps, times, strict=True)):
        if stamp.stream == earlier.stream and stamp.is_after_work:
            spans.append(ended_at - earlier_at)
            continue
        previous_at[earlier.stream] = earlier_at
        if stamp.stream != earlier.stream:
            insort(left_streams_done_at, earlier_at)
        done_before = bisect_right(left_streams_done_at, ended_at)
        starts = left_streams_done_at[done_before - 1 : done_before]
        if stamp.stream in previous_at:
            starts.append(previous_at[stamp.stream])
        spans.append(max(0.0, ended_at - max(starts, default=ended_at)))
    return spans
