"""Marks on the host's clock, or on a CUDA stream. For the training thread alone."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

from lightning_gpustats._base import clock
from lightning_gpustats._base.signals import ignoring, pass_on_if_signalled
from lightning_gpustats._timing.custody import Custody

MAX_EVENTS = 4096

Mark = Any


class MarkSource:
    """The host's clock, on which a mark is the time itself."""

    def __init__(self) -> None:
        self.custody = Custody()
        """For all of the run's objects that are freed through CUDA."""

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

    def close(self) -> None:
        """The run has ended, and no mark is read again."""
        self.custody.free()


class CudaMarks(MarkSource):
    """Pooled events, which are never waited for. After a CUDA error every call raises: the user's to see.

    A mark is an index into the pool, so that nothing but the pool holds an event.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._events: list[torch.cuda.Event] = []
        self._free: list[int] = []
        self.custody.keep(self._events, self._free)
        self._stream: torch.cuda.Stream | None = None
        # Recording into a graph makes an event unreadable, and a query would break the capture.
        self._is_off_limits: Callable[[], bool] = torch.cuda.is_current_stream_capturing

    def follow_stream(self) -> None:
        with ignoring(RuntimeError):
            if not self._is_off_limits():
                self._stream = torch.cuda.current_stream(self._device)

    def place(self) -> int | None:
        try:
            if self._is_off_limits():
                return None
            if self._free:
                mark = self._free.pop()
            elif (mark := len(self._events)) < MAX_EVENTS:
                self._events.append(torch.cuda.Event(enable_timing=True))
            else:
                return None
            self._events[mark].record(self._stream)
        except RuntimeError as error:
            pass_on_if_signalled(error)
            return None
        return mark

    def reached(self, mark: int) -> bool:
        try:
            return not self._is_off_limits() and bool(self._events[mark].query())
        except RuntimeError as error:
            pass_on_if_signalled(error)
            return False

    def spans(self, marks: Sequence[int]) -> list[float]:
        events = self._events
        try:
            return [events[earlier].elapsed_time(events[later]) / 1000 for earlier, later in pairwise(marks)]
        except RuntimeError as error:  # An earlier mark lies on a stream that training has since left.
            pass_on_if_signalled(error)
            return []
        finally:
            self._free += marks[:-1]

    def release(self, mark: int) -> None:
        self._free.append(mark)

    def close(self) -> None:
        is_safe = not self._events or self._does_cuda_answer()
        self._is_off_limits = lambda: True
        if is_safe:
            self.custody.free()
        else:
            self.custody.never_free()

    def _does_cuda_answer(self) -> bool:
        with ignoring(RuntimeError):
            if not self._is_off_limits():
                self._events[0].query()
                return True
        return False
