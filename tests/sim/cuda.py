"""A stand-in for torch.cuda, on which a real Trainer(accelerator="cuda") runs with tensors on the CPU.

This file holds the machine's state and puts the parts in place. Each models one way in which CUDA is harsh:

    timeline.py     work is queued, and a full queue blocks the host
    events.py       an event belongs to one device and one process, and each stream has a timeline
    tensors.py      reads and pageable copies wait for the stream
    backward.py     backward runs on another thread
    collectives.py  a collective returns at once, and waits on the device
    activity.py     utilization follows the timeline

tests/real_gpu/cuda_checks.py states these in a form that runs on a real card too.
"""

import collections
import contextlib
import functools
import itertools
import sys
import threading
import time
from types import SimpleNamespace

import torch
import torch._dynamo  # It looks at the real torch.cuda.Event when it is imported.

from lightning_gpustats._private_api import streams
from lightning_gpustats._private_api import tensors as hidden_reads
from lightning_gpustats._topics.hangs import gpu_watch
from tests.sim import allocator, backward, collectives, events, runtime, tensors
from tests.sim.activity import Unseen, activity_of
from tests.sim.driver import uuid
from tests.sim.frameworks import keep_off_real_cuda
from tests.sim.timeline import QUEUE_SLOTS, Timeline

NAME = "Simulated H100"
FORBIDDEN = ("reset_peak_memory_stats", "reset_max_memory_allocated", "mem_get_info")


class RealClock:
    now = staticmethod(time.perf_counter)
    sleep = staticmethod(time.sleep)


class CurrentDevice(threading.local):
    """As in CUDA, each thread has its own, and begins with the first."""

    index = 0


class FakeCuda:
    def __init__(self, cards=(0, 1, 2, 3), clock=RealClock):
        self.uuids = [uuid(card) for card in cards]
        """What cuda:0, cuda:1 and so on are."""
        self.capability = (9, 0)
        self.architectures = ["sm_80", "sm_90"]
        self.allocated_mib = 3000
        self.reserved_mib = 5000
        self.peak_mib = 4000
        self.reserved_peak_mib = 0
        """It is never below `reserved_mib`."""
        self.memory_fraction = 1.0
        self.queue_slots = QUEUE_SLOTS
        """Set it before the device is first used."""
        self.sync_latency_s = 0.0
        self.capturing = False
        self.broken = False
        """As after a device-side assert."""
        self.has_pluggable_allocator = False
        self.events_made = 0
        self.events_alive = 0
        self.forbidden_calls = []
        """Those that a monitor must never make."""
        self.is_installed = False
        self.clock = clock
        self.collectives = collectives.Collectives(self)
        self.current_streams = collections.defaultdict(int)
        """Their handles, by device."""
        self._handles = itertools.count(16, 16)
        self._stream_of = functools.cache(functools.partial(events.Stream, self))
        self._timelines = {}
        self._current = CurrentDevice()
        self._tensors = tensors.DeviceTensors(self)
        self._engine = backward.Engine(self, self._tensors)

    def launch(self, seconds, device=None):
        """Queues work. Like the other methods here, it takes the current device where none is given."""
        self.timeline(device).launch(seconds)

    def wait(self, device=None):
        """Blocks until the device has done its work, as .item() does."""
        self.timeline(device).wait()
        if self.sync_latency_s:
            self.clock.sleep(self.sync_latency_s)

    @property
    def busy_until(self):
        return self.timeline().busy_until

    @property
    def contexts(self):
        """The indices of the devices that this process has used. On a real card each takes memory."""
        return {index for index, _ in self._timelines}

    def timeline(self, device=None, stream_handle=None):
        """Of the current stream, unless another is given. Makes a context on the device, if there is none."""
        index = self.index_of(device)
        key = (index, self.current_streams[index] if stream_handle is None else stream_handle)
        if key not in self._timelines:
            activity = Unseen() if key[1] else activity_of(self.uuids[index])  # The driver sees only one.
            self._timelines[key] = Timeline(self.clock, activity, self.queue_slots)
        return self._timelines[key]

    def index_of(self, device):
        if isinstance(device, str):
            device = torch.device(device)
        if isinstance(device, torch.device):
            device = device.index
        return self._current.index if device is None else device

    def set_device(self, device):
        self._current.index = self.index_of(device)

    def show_time_to_driver(self):
        """Call it before the driver is asked, where the clock is virtual."""
        for timeline in self._timelines.values():
            timeline.activity.show_time(self.clock.now())

    def refuse(self, call):
        """For a call that fails after a CUDA error, and spoils a graph capture."""
        self._unless_broken(None)
        self.forbidden_calls.append(f"{call} during capture")

    def install(self, patch=setattr):
        """`patch` may be pytest's monkeypatch.setattr, which then undoes all of it."""
        for name, stand_in in self._stand_ins().items():
            if hasattr(torch.cuda, name):  # An older torch lacks some.
                patch(torch.cuda, name, stand_in)
        for name, stand_in in self.collectives.stand_ins().items():
            patch(torch.distributed, name, stand_in)
        patch(torch.cuda.memory, "memory_stats_as_nested_dict", self._statistics)
        patch(streams, "handle_finder", lambda: self.current_streams.__getitem__)
        patch(gpu_watch, "CudaRuntime", runtime.runtime_class(self))
        patch(torch.version, "cuda", "12.8")
        patch(torch.Tensor, "to", tensors.on_any_thread(torch.Tensor.to))
        patch(torch, "tensor", tensors.on_any_thread(torch.tensor))
        patch(hidden_reads, "device_of", tensors.device_for_the_monitor)
        patch(torch.autograd.Variable, "_execution_engine", self._engine)
        keep_off_real_cuda(patch, self.collectives)
        patch(MACHINE, "gpu", self)
        return self

    def switch_on(self):
        self.is_installed = True
        self._tensors.__enter__()

    def switch_off(self):
        self.is_installed = False
        self._tensors.__exit__(None, None, None)
        self._engine.close()

    def _stand_ins(self):
        """By their names in torch.cuda."""
        return {
            "is_available": lambda: bool(self.uuids),
            "init": lambda: None,
            "device_count": lambda: len(self.uuids),
            "set_device": self.set_device,
            "current_device": lambda: self._current.index,
            "_exchange_device": self._exchange_device,
            # Dynamo refuses one function under two names.
            "_maybe_exchange_device": lambda index: self._exchange_device(index),
            "get_device_properties": self._properties,
            "get_device_capability": lambda device=None: self.capability,
            "get_device_name": lambda device=None: NAME,
            "get_arch_list": lambda: self.architectures,
            "empty_cache": self._empty_cache,
            "get_rng_state": lambda device=None: None,
            "set_rng_state": lambda state, device=None: None,
            "get_rng_state_all": list,
            "set_rng_state_all": lambda states: None,
            "manual_seed_all": lambda seed: None,
            "current_stream": self._current_stream,
            "stream": lambda stream: self._using(stream) if stream else contextlib.nullcontext(),
            "is_current_stream_capturing": lambda: self._unless_broken(self.capturing),
            "Event": events.event_class(self, self.clock.now),
            "memory_stats_as_nested_dict": self._statistics,
            "get_per_process_memory_fraction": lambda device=None: self.memory_fraction,
            "synchronize": self._synchronize,
            **{name: lambda *args, name=name: self.forbidden_calls.append(name) for name in FORBIDDEN},
        }

    def new_stream(self, device=None):
        """What torch.cuda.Stream() gives. torch's own class stays, since Dynamo knows it by identity."""
        return self._stream_of(self.index_of(device), next(self._handles))

    @contextlib.contextmanager
    def _using(self, stream):
        before = self.current_streams[stream.device_index]
        self.current_streams[stream.device_index] = stream.cuda_stream
        try:
            yield
        finally:
            self.current_streams[stream.device_index] = before

    def _current_stream(self, device=None):
        index = self.index_of(device)
        return self._unless_broken(self._stream_of(index, self.current_streams[index]))

    def _unless_broken(self, value):
        if self.broken:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return value

    def _exchange_device(self, index):
        """What `with torch.cuda.device(index)` calls."""
        before = self._current.index
        if index >= 0:
            self.set_device(index)
        return before

    def _empty_cache(self):
        for timeline in self._timelines.values():
            timeline.wait()

    def _synchronize(self, device=None):
        self.forbidden_calls.append("synchronize")
        self.wait(device)

    def _properties(self, device=None):
        major, minor = self.capability
        bare_uuid = self.uuids[self.index_of(device)][4:]
        return SimpleNamespace(uuid=bare_uuid, name=NAME, major=major, minor=minor, total_memory=80 * 2**30)

    def _statistics(self, device=None):
        if self._unless_broken(self.has_pluggable_allocator):
            raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")
        return allocator.statistics(
            self.allocated_mib, self.reserved_mib, self.peak_mib, self.reserved_peak_mib
        )


class Machine:
    """Has one stand-in at a time. That is a property, so that undoing a patch also switches it off."""

    _gpu = None

    @property
    def gpu(self):
        return self._gpu

    @gpu.setter
    def gpu(self, gpu):
        if self._gpu:
            self._gpu.switch_off()
        self._gpu = gpu
        if gpu:
            gpu.switch_on()


MACHINE = Machine()


def _pose_as_torch(*parts):
    """The monitor blames the innermost line that is not torch's, and goes by each frame's module name.

    On a card these waits are inside torch, so the line to blame is the one that called the stand-in.
    """
    for part in parts:
        module = sys.modules[f"tests.sim.{part}"]
        module.__name__ = f"torch._simulated_{part}"
        sys.modules[module.__name__] = module


_pose_as_torch("activity", "backward", "collectives", "cuda", "events", "placement", "tensors", "timeline")
