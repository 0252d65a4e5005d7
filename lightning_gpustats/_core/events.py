"""A pool of timed CUDA events, which are never waited for. For the training thread."""

from collections.abc import Callable, Collection, Iterable

import torch

from lightning_gpustats._core.cuda_objects import CudaObjectOwner
from lightning_gpustats._util.signals import ignoring, pass_on_if_signalled

MAX_EVENTS = 4096


class EventPool:
    """Hands out indices, so that nothing but the pool holds an event.

    After a CUDA error every call of CUDA raises RuntimeError. That error is the user's to see.
    """

    def __init__(self, cuda_objects: CudaObjectOwner) -> None:
        self.events: list[torch.cuda.Event] = []
        self.is_off_limits: Callable[[], bool] = torch.cuda.is_current_stream_capturing
        """Recording into a CUDA graph makes an event unreadable, and a query would break the capture."""
        self._free: list[int] = []
        self._cuda_objects = cuda_objects
        cuda_objects.keep(self.events, self._free)

    def record(self, streams: Collection[torch.cuda.Stream]) -> list[int] | None:
        """Records an event on each stream. Returns None where the pool has too few left."""
        free = self._free
        while len(free) < len(streams):
            if len(self.events) >= MAX_EVENTS:
                return None
            self.events.append(torch.cuda.Event(enable_timing=True))
            free.append(len(self.events) - 1)
        recorded = []
        for stream in streams:
            index = free.pop()
            self.events[index].record(stream)
            recorded.append(index)
        return recorded

    def have_passed(self, indices: Iterable[int]) -> bool:
        """Tells whether the GPU has reached all these events. Does not block."""
        try:
            for index in indices:
                if self.is_off_limits() or not self.events[index].query():
                    return False
        except RuntimeError as error:
            pass_on_if_signalled(error)
            return False
        return True

    def seconds_between(self, earlier: int, later: int) -> float:
        """Returns the time between two events.

        Negative where `later` came first, on another stream. Raises unless both have passed.
        """
        return float(self.events[earlier].elapsed_time(self.events[later])) / 1000

    def give_back(self, indices: Iterable[int]) -> None:
        self._free += indices

    def close(self) -> None:
        """Frees all of the run's CUDA objects, unless CUDA would complain of each."""
        is_safe_to_free = not self.events or self.does_cuda_answer()
        self.is_off_limits = lambda: True
        if is_safe_to_free:
            self._cuda_objects.free()
        else:
            self._cuda_objects.never_free()

    def does_cuda_answer(self) -> bool:
        """Tells whether CUDA can be asked.

        False after a CUDA error, in a graph capture, and before the first event.
        """
        with ignoring(RuntimeError):
            if self.events and not self.is_off_limits():
                self.events[0].query()
                return True
        return False
