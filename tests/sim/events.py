"""Events and streams. The benchmarks count their cost against the monitor, so the usual paths are short."""

import os
from math import inf

import torch

ROUNDING_S = 1e-9
DESTROY_WARNING = (
    b"[W CUDAEvent.h] Warning: CUDA warning: device-side assert triggered (function ~CUDAEvent)\n"
)
FORK_ERROR = (
    b"terminate called after throwing an instance of 'c10::Error'\n  CUDA error: initialization error\n"
)


class OwnedByProcess:
    """Something whose destructor calls CUDA. In a forked child that call fails, and ends the process."""

    def __init__(self, gpu):
        self._gpu = gpu
        self._pid = os.getpid()

    # Bound early, since a module's names may be gone when the interpreter frees its last objects.
    def __del__(self, getpid=os.getpid, write=os.write, abort=os.abort, message=FORK_ERROR):
        # What an earlier test left behind must not end this test's workers.
        if self._gpu.is_installed and getpid() != self._pid:
            write(2, message)
            abort()


class Stream:
    """The default one of a device has the handle 0. Streams never slow each other."""

    def __init__(self, gpu, device=None, handle=0):
        self._gpu = gpu
        self.device_index = gpu.index_of(device)
        self.device = torch.device("cuda", self.device_index)
        self.cuda_stream = handle
        self.stream_id = handle and handle + 1

    def wait_stream(self, other):
        own, others = (self._gpu.timeline(each.device_index, each.cuda_stream) for each in (self, other))
        own.busy_until = max(own.busy_until, others.busy_until)

    def synchronize(self):
        self._gpu.forbidden_calls.append("Stream.synchronize")
        self._gpu.timeline(self.device_index, self.cuda_stream).wait()


def event_class(gpu, now):
    """What torch.cuda.Event is on this stand-in."""

    class Event:
        def __init__(self, enable_timing=False):
            gpu.events_made += 1
            gpu.events_alive += 1
            self.at = 0.0
            self._has_timing = enable_timing
            self._index = None
            self._stream_handle = None
            self._held = None

        @property
        def device(self):
            """That of the stream on which it was first recorded."""
            return None if self._index is None else torch.device("cuda", self._index)

        def record(self, stream=None):
            if gpu.capturing or gpu.broken:
                gpu.refuse("record")
            index = gpu.index_of(None) if stream is None else stream.device_index
            if index != self._index:
                self._create_on(index)
            handle = gpu.current_streams[index] if stream is None else stream.cuda_stream
            if handle != self._stream_handle:
                self._stream_handle = handle
                self._timeline = gpu.timeline(index, handle)
            timeline = self._timeline
            if timeline.meetings:
                self._held = timeline.hold_mark()
                self.at = inf
            else:
                self._held = None
                self.at = max(now(), timeline.busy_until)

        def query(self):
            if gpu.capturing or gpu.broken:
                gpu.refuse("query")
            if self._held:
                self._settle()
            return self.at <= now() + ROUNDING_S

        def elapsed_time(self, later):
            if gpu.broken:
                gpu.refuse("elapsed_time")
            if self._index != later._index or self._index is None or not self._has_timing:
                self._refuse_to_compare(later)
            if self._held or later._held:
                self._settle()
                later._settle()
            time = now() + ROUNDING_S
            if later.at > time or self.at > time:
                gpu.forbidden_calls.append("elapsed_time too early")
                raise RuntimeError("Both events must be completed before calculating elapsed time.")
            return 1000 * (later.at - self.at)

        def synchronize(self):
            gpu.forbidden_calls.append("Event.synchronize")
            if self._index is not None:
                self._settle(block=True)
                self._timeline.sleep_until(self.at)

        def __del__(self, write=os.write, warning=DESTROY_WARNING):
            gpu.events_alive -= 1
            if self._index is not None and gpu.broken and gpu.is_installed:
                write(2, warning)

        def _create_on(self, index):
            if self._index is not None:
                raise RuntimeError(
                    f"Event device {self._index} does not match recording stream's device {index}."
                )
            self._handle = OwnedByProcess(gpu)
            self._index = index

        def _settle(self, block=False):
            if self._held:
                self._timeline.settle(block)
                self.at = self._held.done_at

        def _refuse_to_compare(self, later):
            if not self._has_timing:
                raise ValueError("Both events must be created with argument 'enable_timing=True'.")
            if None in (self._index, later._index):
                raise ValueError("Both events must be recorded before calculating elapsed time.")
            raise RuntimeError("CUDA error: invalid resource handle")

    return Event
