"""A stand-in for torch.cuda, on which a real Trainer(accelerator="cuda") runs with tensors on the CPU.

The GPU is one number, the time until which it is busy. Work adds to it, and an event completes at the later
of that time and the moment of its `record`.
"""

import contextlib
import importlib
import time
import warnings
from types import SimpleNamespace

import torch

from tests.sim.driver import uuid

MIB = 2**20


class RealClock:
    now = staticmethod(time.perf_counter)
    sleep = staticmethod(time.sleep)


class FakeCuda:
    def __init__(self, cards=(0, 1, 2, 3), clock=RealClock):
        self.uuids = [uuid(card) for card in cards]
        """What cuda:0, cuda:1 and so on are."""
        self.capability = (9, 0)
        self.architectures = ["sm_80", "sm_90"]
        self.allocated_mib, self.reserved_mib, self.peak_mib = 3000, 5000, 4000
        self.busy_until = 0.0
        self.capturing = False
        self.broken = False
        """As after a device-side assert."""
        self.has_pluggable_allocator = False
        self.events_made = 0
        self.forbidden_calls = []
        """Those that a monitor must never make."""
        self._clock = clock
        self._current = 0

    def launch(self, seconds):
        """Queue work, without waiting for it."""
        self.busy_until = max(self.busy_until, self._clock.now()) + seconds

    def wait(self):
        """As .item() does, and a copy from pageable memory."""
        self._clock.sleep(max(0.0, self.busy_until - self._clock.now()))

    def _event_class(self):
        gpu, now = self, self._clock.now

        class Event:
            def __init__(self, enable_timing=False):
                gpu.events_made += 1
                self.at = 0.0

            def record(self, stream=None):
                if gpu.capturing or gpu.broken:
                    gpu._refuse("record")
                self.at = max(now(), gpu.busy_until)

            def query(self):
                if gpu.capturing or gpu.broken:
                    gpu._refuse("query")
                return self.at <= now() + 1e-9

            def elapsed_time(self, later):
                gpu._unless_broken(None)
                if later.at > now() + 1e-9:
                    gpu.forbidden_calls.append("elapsed_time too early")
                    raise RuntimeError("Both events must be completed before calculating elapsed time.")
                return 1000 * (later.at - self.at)

            def synchronize(self):
                gpu.forbidden_calls.append("Event.synchronize")

        return Event

    def _unless_broken(self, value):
        if self.broken:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return value

    def _refuse(self, call):
        self._unless_broken(None)
        self.forbidden_calls.append(f"{call} during capture")

    def _index(self, device):
        index = device if isinstance(device, int) or device is None else torch.device(device).index
        return self._current if index is None else index

    def _properties(self, device=None):
        major, minor = self.capability
        bare_uuid = self.uuids[self._index(device)][4:]
        return SimpleNamespace(uuid=bare_uuid, name="Simulated H100", major=major, minor=minor)

    def _statistics(self, device=None):
        """As many as the real allocator has, for the benchmark's sake."""
        if self._unless_broken(self.has_pluggable_allocator):
            raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

        def pools(current_mib=0, peak_mib=0):
            values = {"current": current_mib * MIB, "peak": peak_mib * MIB, "allocated": 0, "freed": 0}
            return {pool: dict(values) for pool in ("all", "small_pool", "large_pool")}

        kinds = ("allocation", "segment", "active", "inactive_split", "active_bytes", "inactive_split_bytes")
        singles = ("alloc_retries", "ooms", "sync_all_streams", "device_alloc", "device_free")
        return {
            **{kind: pools() for kind in (*kinds, "requested_bytes")},
            **{f"num_{name}": 0 for name in singles},
            **{f"oversize_{name}": pools()["all"] for name in ("allocations", "segments")},
            "max_split_size": -1,
            "allocated_bytes": pools(self.allocated_mib, self.peak_mib),
            "reserved_bytes": pools(self.reserved_mib, self.reserved_mib),
        }

    def install(self, patch=setattr):
        """`patch` may be pytest's monkeypatch.setattr."""
        import lightning.pytorch.strategies
        import pytorch_lightning.strategies
        import torch._dynamo  # It looks at the real torch.cuda.Event when it is imported.

        stream = SimpleNamespace(device=None)
        stand_ins = {
            "is_available": lambda: bool(self.uuids),
            "init": lambda: None,
            "device_count": lambda: len(self.uuids),
            "set_device": lambda device: setattr(self, "_current", self._index(device)),
            "current_device": lambda: self._current,
            "get_device_properties": self._properties,
            "get_device_capability": lambda device=None: self.capability,
            "get_device_name": lambda device=None: "Simulated H100",
            "get_arch_list": lambda: self.architectures,
            "empty_cache": self.wait,
            "get_rng_state_all": list,
            "set_rng_state_all": lambda states: None,
            "manual_seed_all": lambda seed: None,
            "current_stream": lambda device=None: self._unless_broken(stream),
            "stream": lambda stream: contextlib.nullcontext(),
            "is_current_stream_capturing": lambda: self._unless_broken(self.capturing),
            "Event": self._event_class(),
            "memory_stats_as_nested_dict": self._statistics,
        }
        for name in ("synchronize", "reset_peak_memory_stats", "reset_max_memory_allocated", "mem_get_info"):
            stand_ins[name] = lambda *args, name=name: self.forbidden_calls.append(name)
        for name, stand_in in stand_ins.items():
            patch(torch.cuda, name, stand_in)
        patch(torch.cuda.memory, "memory_stats_as_nested_dict", self._statistics)
        patch(torch.version, "cuda", "12.8")
        patch(torch.Tensor, "to", on_cpu(torch.Tensor.to))
        patch(torch, "tensor", on_cpu(torch.tensor))
        # A CUDA build of torch would ask the real driver here.
        if hasattr(torch._C, "_cuda_clearCublasWorkspaces"):
            patch(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
        for name in ("_cuda_graph_capture_health_check", "_accelerator_graph_capture_health_check"):
            if hasattr(torch.optim.Optimizer, name):
                patch(torch.optim.Optimizer, name, lambda optimizer: None)
        join = torch.distributed.init_process_group
        patch(torch.distributed, "init_process_group", lambda *args, device_id=None, **kw: join(*args, **kw))
        for namespace in (lightning.pytorch, pytorch_lightning):
            patch(namespace.strategies.DDPStrategy, "determine_ddp_device_ids", lambda strategy: None)
            patch(namespace.strategies.DDPStrategy, "_get_process_group_backend", lambda strategy: "gloo")
        warnings.filterwarnings("ignore", ".*pin_memory")
        forget_device_count()
        return self


def forget_device_count():
    """Lightning 2.2 asks once in a process."""
    for package in ("lightning.fabric", "lightning_fabric"):
        count = importlib.import_module(f"{package}.accelerators.cuda").num_cuda_devices
        getattr(count, "cache_clear", lambda: None)()


def on_cpu(function):
    def is_gpu(value):
        return isinstance(value, str | torch.device) and str(value).startswith(("cuda", "mps"))

    def redirected(*args, **kwargs):
        if is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return function(*("cpu" if is_gpu(arg) else arg for arg in args), **kwargs)

    return redirected
