"""Timelines to put marks on: the host's clock, or a CUDA stream. For the training thread alone."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Protocol

import torch

from lightning_gpustats._base import clock as _time

MAX_EVENTS = 4096

Stamp = Any


class Timeline(Protocol):
    def stamp(self) -> Stamp | None:
        """Mark the moment when all work queued so far is done. None where no mark can be placed."""

    def reached(self, stamp: Stamp) -> bool:
        """Whether this mark, and so every earlier one, can be read. Does not block."""

    def spans(self, stamps: Sequence[Stamp]) -> list[float]:
        """Seconds between neighbours. Gives back all the stamps but the last."""

    def release(self, stamp: Stamp) -> None: ...

    def follow_stream(self) -> None: ...


class HostTimeline:
    def stamp(self) -> float:
        return _time.now()

    def reached(self, stamp: float) -> bool:
        return True

    def spans(self, stamps: Sequence[float]) -> list[float]:
        return [later - earlier for earlier, later in pairwise(stamps)]

    def release(self, stamp: float) -> None:
        """A number needs no pool."""

    def follow_stream(self) -> None:
        """The host has one timeline."""


class CudaTimeline:
    """Pooled events, which are never waited for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: list[torch.cuda.Event] = []
        self._made = 0
        # Recording into a graph makes an event unreadable, and a query would break the capture.
        self._capturing = torch.cuda.is_current_stream_capturing
        self.follow_stream()

    def follow_stream(self) -> None:
        """Looking the stream up costs more than a mark, so it is done now and then."""
        if not self._capturing():
            self._stream = torch.cuda.current_stream(self._device)

    def stamp(self) -> torch.cuda.Event | None:
        try:
            if self._capturing():
                return None
            if self._free:
                event = self._free.pop()
            elif self._made < MAX_EVENTS:
                self._made += 1
                event = torch.cuda.Event(enable_timing=True)
            else:
                return None
            event.record(self._stream)
        except RuntimeError:  # After a CUDA error every call fails. That error is the user's to see.
            return None
        return event

    def reached(self, stamp: torch.cuda.Event) -> bool:
        try:
            return not self._capturing() and bool(stamp.query())
        except RuntimeError:
            return False

    def spans(self, stamps: Sequence[torch.cuda.Event]) -> list[float]:
        try:
            return [earlier.elapsed_time(later) / 1000 for earlier, later in pairwise(stamps)]
        except RuntimeError:  # An earlier mark lies on a stream that training has since left.
            return []
        finally:
            self._free += stamps[:-1]

    def release(self, stamp: torch.cuda.Event) -> None:
        self._free.append(stamp)
