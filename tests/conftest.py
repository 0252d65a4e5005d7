import ctypes
import gc
import math
import multiprocessing
import os
import sys
import threading
import weakref
from itertools import takewhile
from traceback import walk_stack
from types import SimpleNamespace

# No test in this process may meet a real GPU or the network. tests/real_gpu is a suite of its own.
os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_ALLOW_FILE_STORE="true",
    JSONARGPARSE_DEPRECATION_WARNINGS="off",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
)

import pynvml
import pytest
import torch
from hypothesis import HealthCheck, settings
from tqdm import tqdm

from lightning_gpustats._core.sampling import outside_torch
from lightning_gpustats._core.sampling.long_calls import Look
from lightning_gpustats._private_api import access
from lightning_gpustats._topics.gpu.driver.nvidia import locate
from lightning_gpustats._topics.gpu.driver.poller import GpuPoller
from lightning_gpustats._topics.gpu.readings import ReadingCollector
from lightning_gpustats._topics.memory import roots
from lightning_gpustats._topics.pauses.gil import GilCollector
from lightning_gpustats._topics.stacks.lines import LineCollector
from lightning_gpustats._util import clock as _time
from lightning_gpustats._util import frames, host
from lightning_gpustats._util.notices import FAILED
from tests import helpers
from tests.helpers import hearing_warnings
from tests.sim import driver as sim
from tests.sim.cuda import FakeCuda
from tests.sim.frameworks import forget_device_count

if sys.platform == "linux":
    # It is the default before Python 3.14. The tests of the other methods name theirs.
    multiprocessing.set_start_method("fork", force=True)
torch.cuda.is_available()  # CUDA reads its mask once.
# From its first instance on, SGD's own `step` calls the hooks too, so a subclass calls them twice.
torch.optim.SGD([torch.zeros(1)], lr=0.1)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    """No driver, no job and an empty current folder. A test must leave no thread of ours behind."""
    environment = dict(os.environ)
    for name in environment:
        if name.startswith(("SLURM_", "NNI_", "LIGHTNING_GPUSTATS", "CUDA_VISIBLE_DEVICES")):
            del os.environ[name]
    os.environ["LIGHTNING_GPUSTATS_KEY"] = "the tests leave no key in the user's home"
    folders = os.environ["PATH"].split(os.pathsep)
    os.environ["PATH"] = os.pathsep.join(f for f in folders if not os.path.exists(f"{f}/nvidia-smi"))
    monkeypatch.setattr(locate, "WSL_FOLDER", tmp_path / "wsl")
    use_library(monkeypatch, tmp_path / "absent.so")
    monkeypatch.chdir(tmp_path)
    forget_device_count()
    access.lost.clear()
    getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).clear()
    yield
    os.environ.clear()
    os.environ.update(environment)
    helpers.wait_until(lambda: not [t for t in threading.enumerate() if t.name.startswith("gpustats")])


def use_library(monkeypatch, path):
    """pynvml keeps the first library that it loads, so each test makes it forget."""
    monkeypatch.setattr(pynvml, "CDLL", lambda name: ctypes.CDLL(str(path)))
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    sim.build(folder)
    return folder


@pytest.fixture
def driver(built, bare_machine, monkeypatch):
    """Four simulated H100s behind NVML."""
    os.environ["SIM_NVML_STATE"] = str(built / "state")
    state = sim.Driver(built / "state")
    state.reset()
    use_library(monkeypatch, built / "lib" / "libnvidia-ml.so.1")
    monkeypatch.setattr(helpers.Rig, "driver", state)
    state.references = ctypes.CDLL(str(built / "lib" / "libnvidia-ml.so.1")).simReferences
    yield state
    state.set(hang=0)
    helpers.wait_until(lambda: state.references() == 0)
    assert state.get("shutdowns_in_flight") == 0


@pytest.fixture
def old_driver(driver, built, monkeypatch):
    use_library(monkeypatch, built / "old" / "libnvidia-ml.so.1")
    driver.set(driver=470, cuda=11040)
    return driver


@pytest.fixture
def smi(driver, built):
    """The stand-in nvidia-smi, on PATH."""
    os.environ["PATH"] = f"{built / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return built / "bin" / "nvidia-smi"


@pytest.fixture(params=["nvml", "nvidia-smi"])
def backend(request, smi):
    return request.param


SAMPLE_EVERY_S = 0.001 * math.pi
"""It shares no factor with a planted time, so that no sample falls on a mark."""


class VirtualClock:
    """Moves only when a test says so. A query takes no time, unless the driver has been made to hang."""

    def __init__(self):
        self.time = 1000.0

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds


@pytest.fixture
def clock(request, monkeypatch):
    virtual = VirtualClock()
    state = request.getfixturevalue("driver") if "driver" in request.fixturenames else None
    ask = GpuPoller.ask

    def ask_and_await(poller, *arguments):
        if state and poller.running is None:
            state.set(virtual_now=virtual.time)
            if helpers.Rig.gpu:
                helpers.Rig.gpu.show_time_to_driver()
        query = ask(poller, *arguments)
        while not poller.wait(query, 0.001) and not (state and state.get("hang") and poller.running):
            pass
        return query

    # Asking ahead, sampling stacks and waiting for a core are matters of real time.
    monkeypatch.setattr(host, "starved_s", lambda *thread: 0.0)
    monkeypatch.setattr(host, "scheduling", lambda *thread: host.Scheduling())
    monkeypatch.setattr(host.StolenTime, "read", lambda self: 0.0)
    monkeypatch.setattr(LineCollector, "start", lambda probe: None)
    monkeypatch.setattr(GilCollector, "tick", lambda collector: None)
    monkeypatch.setattr(ReadingCollector, "prepare", lambda *arguments: None)
    monkeypatch.setattr(_time, "now", virtual.now)
    monkeypatch.setattr(_time, "process_cpu_s", lambda: 0.0)  # Planted time is time asleep.
    monkeypatch.setattr(_time, "thread_cpu_s", lambda: 0.0)
    monkeypatch.setattr(GpuPoller, "ask", ask_and_await)
    monkeypatch.setattr(helpers.Rig, "clock", virtual)
    return virtual


@pytest.fixture
def sampled(clock, monkeypatch):
    """The virtual clock, on which the real sampler looks at the stack for every few planted milliseconds."""
    samplers = []
    due_at = clock.time + SAMPLE_EVERY_S
    author_of = frames.author_of

    def sleep(seconds):
        nonlocal due_at
        until = clock.time + seconds
        while due_at < until:
            clock.time = max(clock.time, due_at)
            due_at += SAMPLE_EVERY_S
            for sampler in samplers[-1:]:
                sampler._look(Look(clock.time, sampler._stack()), SAMPLE_EVERY_S, 1)
        clock.time = until

    def author_of_tests_too(file, module):
        is_rig = module in (__name__, helpers.__name__) or module.startswith("tests.sim.")
        return frames.PLUMBING if is_rig else author_of(file, module)

    def is_outside_torch(stack):
        """The stack ends in the rig's own frames, which stand for whatever takes the time."""
        return {"torch_work", "wait", "wait_for_device"}.isdisjoint(frame.function for frame in stack)

    monkeypatch.setattr(outside_torch, "is_outside", is_outside_torch)
    monkeypatch.setattr(clock, "sleep", sleep)
    monkeypatch.setattr(frames, "author_of", author_of_tests_too)
    monkeypatch.setattr(LineCollector, "start", lambda collector: samplers.append(collector._sampler))
    return clock


@pytest.fixture(autouse=True)
def only_near_holders(request, monkeypatch):
    """To search every library and test file for what holds memory takes seconds. Only the slow tests do."""
    if request.node.get_closest_marker("slow"):
        return
    files = {request.module.__name__: request.module}
    monkeypatch.setattr(roots, "far", list)
    monkeypatch.setattr(roots, "sys", SimpleNamespace(**vars(sys) | {"modules": files}))
    monkeypatch.setattr(roots, "walk_stack", stack_inside_pytest)


def stack_inside_pytest(frame):
    return takewhile(lambda entry: "_pytest" not in entry[0].f_code.co_filename, walk_stack(frame))


@pytest.fixture(autouse=True)
def fresh_heap(monkeypatch):
    """Hides all earlier objects from the garbage collector, as if the test had a process of its own.

    An earlier test's optimizer would pass for a loop's own, and each full collection would walk all of torch.
    """
    gc.collect()
    gc.freeze()
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 0)


@pytest.fixture(autouse=True)
def no_earlier_progress_bar(monkeypatch):
    """A run that fails can leave its bar open, and every later report would then begin with a line break."""
    monkeypatch.setattr(tqdm, "_instances", weakref.WeakSet())


@pytest.fixture
def free_cores(monkeypatch):
    """On the real clock: the other tests' load is no excuse for what is planted."""
    monkeypatch.setattr(host, "starved_s", lambda *thread: 0.0)
    monkeypatch.setattr(host.StolenTime, "read", lambda self: 0.0)


@pytest.fixture
def cuda(clock, monkeypatch):
    gpu = FakeCuda(clock=clock).install(monkeypatch.setattr)
    monkeypatch.setattr(helpers.Rig, "gpu", gpu)
    yield gpu
    assert gpu.forbidden_calls == []


@pytest.fixture
def gpu(driver, cuda):
    """A machine whose driver and CUDA both work. A busy card reads 80%, plus its index."""
    return cuda


@pytest.fixture
def true_gpu(gpu, driver):
    """A busy card reads 100%, so that the account has nothing but what a test has planted."""
    driver.set_card(0, busy_util=100)
    return gpu


@pytest.fixture
def live_gpu(driver, monkeypatch):
    """The modelled GPU on the real clock."""
    gpu = FakeCuda().install(monkeypatch.setattr)
    monkeypatch.setattr(helpers.Rig, "gpu", gpu)
    yield gpu
    assert gpu.forbidden_calls == []


@pytest.fixture(autouse=True)
def said(request):
    """The monitor's warnings. One that tells of an error of ours fails a test that planted none."""
    with hearing_warnings() as lines:
        yield lines
    if not request.node.get_closest_marker("contained_error"):
        assert not [line for line in lines if FAILED in line]
        assert access.lost == {}
