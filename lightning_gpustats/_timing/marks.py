"""Marks on the host's clock, or on a CUDA stream. For the training thread alone."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from lightning_gpustats._base import clock
from lightning_gpustats._base.signals import ignoring, pass_on_if_signalled

MAX_EVENTS = 4096

Mark = Any


class MarkSource:
    """The host's clock, on which a mark is the time itself."""

    def place(self) -> Mark | None:
        """Mark the moment when all work queued so far is done. None where no mark can be placed."""
        return clock.now()

    def reached(self, mark: Mark) -> bool:
        """Whether this mark, and so every earlier one, can be read. Does not block."""
        return True

    def spans(self, marks: Sequence[Mark]) -> list[float]:
        """Seconds between neighbours. Takes back all the marks but the last."""
        return [later - earlier for earlier, later in pairwise(marks)]

    def release(self, mark: Mark) -> None:
        """Take back a mark."""

    def follow_stream(self) -> None:
        """Looking the stream up costs more than a mark, so it is done now and then."""


class CudaMarks(MarkSource):
    """Pooled events, which are never waited for. After a CUDA error every call raises: the user's to see."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: list[torch.cuda.Event] = []
        self._made = 0
        self._stream: torch.cuda.Stream | None = None
        # Recording into a graph makes an event unreadable, and a query would break the capture.
        self._capturing = torch.cuda.is_current_stream_capturing

    def follow_stream(self) -> None:
        with ignoring(RuntimeError):
            if not self._capturing():
                self._stream = torch.cuda.current_stream(self._device)

    def place(self) -> torch.cuda.Event | None:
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
        except RuntimeError as error:
            pass_on_if_signalled(error)
            return None
        return event

    def reached(self, mark: torch.cuda.Event) -> bool:
        try:
            return not self._capturing() and bool(mark.query())
        except RuntimeError as error:
            pass_on_if_signalled(error)
            return False

    def spans(self, marks: Sequence[torch.cuda.Event]) -> list[float]:
        try:
            return [earlier.elapsed_time(later) / 1000 for earlier, later in pairwise(marks)]
        except RuntimeError as error:  # An earlier mark lies on a stream that training has since left.
            pass_on_if_signalled(error)
            return []
        finally:
            self._free += marks[:-1]

    def release(self, mark: torch.cuda.Event) -> None:
        self._free.append(mark)
