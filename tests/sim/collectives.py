"""Collectives that return at once and wait on the device, as NCCL's do. Gloo carries the values.

One thing cannot be as on a card, since the CPU computes each operator as it is called. An operator that
needs a collective's result blocks until the slowest rank's host has called that collective, and so does the
end of DistributedDataParallel's backward. On a virtual clock this takes no time, so there the model is exact.
"""

import contextlib
import functools
import inspect
import time

import torch
import torch.distributed as dist

from tests.sim.placement import first_device, leaves, storage_of

NAMES = ("all_reduce", "broadcast", "reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor")
ORIGINALS = {name: getattr(dist, name) for name in (*NAMES, "barrier", "_broadcast_coalesced")}


class Arrival:
    """When the last rank's device reaches one collective. See `Timeline.meet` for the two parts."""

    def __init__(self, channel, before, earliest, work_s):
        self._before = before
        self._time = None
        with torch._C.DisableTorchFunction():
            self._parts = torch.DoubleTensor([earliest, work_s])
            self._exchange = channel.allreduce(self._parts, dist.ReduceOp.MAX)

    def is_known(self):
        return self._exchange.is_completed()

    def time(self):
        """Blocks until it is known."""
        if self._time is None:
            self._exchange.wait()
            with torch._C.DisableTorchFunction():
                earliest, work_s = self._parts.tolist()
            ended_before = self._before.time() if self._before else 0.0
            self._time = max(earliest, ended_before + work_s)
            self._before = None
        return self._time


class Queued:
    """What `async_op=True` gives. NCCL's `wait` holds up the stream, and not the host."""

    def __init__(self, work):
        self._work = work

    def wait(self, timeout=None):
        return True

    def __getattr__(self, name):
        return getattr(self._work, name)


class Collectives:
    """For the default group. Other groups are left to gloo."""

    def __init__(self, gpu):
        self.in_flight = []
        """Each collective whose values have not been awaited, with the storages that it uses."""
        self._gpu = gpu
        self._channel = None
        self._latest = None

    def stand_ins(self):
        """By their names in torch.distributed."""
        return {
            **{name: self._asynchronous(ORIGINALS[name]) for name in NAMES},
            "barrier": self._barrier,
            "_broadcast_coalesced": self._broadcast_coalesced,
        }

    def forget_group(self):
        self.await_all_values()
        self._channel = None
        self._latest = None

    def await_values(self, tensors):
        storages = [storage_of(tensor) for tensor in tensors]
        if any(
            used is storage for _, all_used in self.in_flight for used in all_used for storage in storages
        ):
            self.await_all_values()

    def await_all_values(self):
        while self.in_flight:
            work, _ = self.in_flight.pop(0)
            work.wait()

    @contextlib.contextmanager
    def noticing_others(self):
        """For code that calls the process group from C++, as DistributedDataParallel does."""
        began = self._gpu.clock.now()
        count = _collectives_so_far()
        yield
        if _collectives_so_far() != count:
            self._meet(None, began)

    def _asynchronous(self, original):
        signature = inspect.signature(original)

        @functools.wraps(original)
        def collective(*args, **kwargs):
            arguments = signature.bind(*args, **kwargs).arguments
            if not _is_default(arguments.get("group")):
                return original(*args, **kwargs)
            with torch._C.DisableTorchFunction():
                tensors = [value for value in leaves(arguments.values()) if storage_of(value) is not None]
                self.await_values(tensors)
                work = original(**{**arguments, "async_op": True})
                self.in_flight.append((work, [storage_of(tensor) for tensor in tensors]))
                index = first_device(tensors)
            self._meet(index, self._gpu.clock.now())
            # A thread without the mode would not wait for the values when it uses them.
            if self._is_virtual or not torch._C._is_torch_function_mode_enabled():
                self.await_all_values()
            return Queued(work) if arguments.get("async_op") else None

        return collective

    def _barrier(self, group=None, *args, **kwargs):
        """NCCL's is an all-reduce that the host waits for."""
        if not _is_default(group):
            return ORIGINALS["barrier"](group, *args, **kwargs)
        self._meet(None, self._gpu.clock.now())
        work = ORIGINALS["barrier"](group, *args, **kwargs)
        self._gpu.wait()
        return work

    def _broadcast_coalesced(self, *args):
        with self.noticing_others():
            ORIGINALS["_broadcast_coalesced"](*args)

    @property
    def _is_virtual(self):
        return self._gpu.clock.sleep is not time.sleep

    def _meet(self, index, queued_at):
        timeline = self._gpu.timeline(index)
        timeline.meet(self._announce, queued_at)
        # How far another process has come in real time must not change what happens on a virtual clock.
        timeline.settle(block=self._is_virtual)

    def _announce(self, earliest, work_s):
        if self._channel is None:
            # A group of its own, since the monitor reads how many collectives the default one has made.
            # Joining it blocks, as NCCL's first collective does.
            store = dist.PrefixStore("simulated-devices", dist.distributed_c10d._get_default_store())
            self._channel = dist.ProcessGroupGloo(store, dist.get_rank(), dist.get_world_size())
        self._latest = Arrival(self._channel, self._latest, earliest, work_s)
        return self._latest


def _is_default(group):
    return dist.is_initialized() and group in (None, dist.group.WORLD)


def _collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group() if dist.is_initialized() else 0
