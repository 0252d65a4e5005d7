"""Runs backward on a thread of the device's own while the caller blocks, as autograd does for CUDA."""

import contextlib
import contextvars
import os
import queue
import threading

import torch
from torch.autograd import Variable
from torch.utils import _python_dispatch

from tests.sim.placement import first_device

REAL_ENGINE = Variable._execution_engine
SNAPSHOT_KEY = torch._C.DispatchKey.PythonTLSSnapshot


class Engine:
    """Stands for `Variable._execution_engine`."""

    def __init__(self, gpu, tensors):
        self._gpu = gpu
        self._tensors = tensors
        self._threads = {}

    def __getattr__(self, name):
        return getattr(REAL_ENGINE, name)

    def run_backward(self, outputs, *args, **kwargs):
        if isinstance(threading.current_thread(), DeviceThread) or _stays_with_caller():
            return self._run(outputs, args, kwargs)
        with torch._C.DisableTorchFunction():
            index = self._gpu.index_of(first_device(outputs))
        callers_state = _thread_state()

        def job():
            self._gpu.set_device(index)
            with contextlib.ExitStack() as stack:
                for manager in callers_state:
                    stack.enter_context(manager)
                return self._run(outputs, args, kwargs)

        return self._thread_of(index).call(job)

    def close(self):
        for (pid, _), thread in self._threads.items():
            if pid == os.getpid():
                thread.close()
        self._threads.clear()

    def _run(self, outputs, args, kwargs):
        # Autograd would otherwise read tensors that a collective is still writing.
        self._gpu.collectives.await_all_values()
        with self._gpu.collectives.noticing_others(), self._following_tensors():
            return REAL_ENGINE.run_backward(outputs, *args, **kwargs)

    def _following_tensors(self):
        """For the hooks. A mode is off during a call that it handles, and `backward` is such a call."""
        if torch._C._is_torch_function_mode_enabled() or not torch._C._is_multithreading_enabled():
            return contextlib.nullcontext()
        return self._tensors

    def _thread_of(self, index):
        key = (os.getpid(), index)  # A forked child inherits no threads.
        if key not in self._threads:
            self._threads[key] = DeviceThread(index)
        return self._threads[key]


def _stays_with_caller():
    """Python cannot hand torch.profiler's state to another thread, so its trace would lack backward."""
    return not torch._C._is_multithreading_enabled() or torch.autograd._profiler_enabled()


def _thread_state():
    """Context managers that give another thread what the real engine carries over from its caller.

    Grad mode is not among them: the engine sets it by `create_graph`, on whichever thread it runs.
    """
    managers = []
    for kind in ("cpu", "cuda"):
        if torch.is_autocast_enabled(kind):
            managers.append(_autocast(kind, torch.get_autocast_dtype(kind)))
    managers += map(_dispatch_mode, _python_dispatch._get_current_dispatch_mode_stack())
    if torch._C._dispatch_tls_is_dispatch_key_included(SNAPSHOT_KEY):
        managers.append(_dispatch_key())
    return managers


@contextlib.contextmanager
def _dispatch_key():
    """The engine carries over all of its caller's keys. The count of FLOPs relies on this one."""
    torch._C._dispatch_tls_set_dispatch_key_included(SNAPSHOT_KEY, True)
    try:
        yield
    finally:
        torch._C._dispatch_tls_set_dispatch_key_included(SNAPSHOT_KEY, False)


@contextlib.contextmanager
def _autocast(kind, dtype):
    """Not torch.autocast, whose `__enter__` the monitor watches."""
    torch.set_autocast_enabled(kind, True)
    torch.set_autocast_dtype(kind, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(kind, False)
        torch.clear_autocast_cache()


@contextlib.contextmanager
def _dispatch_mode(mode):
    """Not the mode's own `__enter__`, which may start something anew, such as a count."""
    _python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))


class Call:
    def __init__(self, job):
        self.job = job
        self.context = contextvars.copy_context()
        self.results = []
        self.errors = []
        self.running = threading.Lock()  # An Event would do, at several times the cost.
        self.running.acquire()

    def run(self):
        try:
            self.results.append(self.context.run(self.job))
        except BaseException as error:  # noqa: BLE001  (The caller raises it.)
            self.errors.append(error)
        # This thread must not keep the graph alive once the caller goes on.
        self.job = None
        self.context = None
        self.running.release()


class DeviceThread(threading.Thread):
    def __init__(self, index):
        super().__init__(name=f"pt_autograd_{index}", daemon=True)
        self._calls = queue.SimpleQueue()
        self.start()

    def run(self):
        while call := self._calls.get():
            call.run()

    def call(self, job):
        call = Call(job)
        self._calls.put(call)
        try:
            call.running.acquire()
        except BaseException:  # Ctrl-C does not stop a real backward either.
            if call.job:
                call.running.acquire()
            raise
        if call.errors:
            raise call.errors.pop()
        return call.results.pop()

    def close(self):
        self._calls.put(None)
        self.join()
