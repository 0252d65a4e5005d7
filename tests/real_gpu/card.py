"""What the checks of CUDA's behaviour need of a machine, on CUDA and on our Python model of it alike."""

import contextlib
import functools
import gc
import multiprocessing
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import psutil
import pynvml
import pytest
import torch
import torch.distributed as dist

LIMIT_S = 90
PASSED = "passed"
SKIPPED = "skipped: "


class Card:
    def __init__(self, stand_in=None):
        self.is_real = stand_in is None
        self.stand_in = stand_in
        self._cycles_per_s = None

    def work(self, seconds):
        """Queues one kernel on the current device. On a card, the first call also waits for the device."""
        if self.stand_in:
            self.stand_in.launch(seconds)
            return
        self._cycles_per_s = self._cycles_per_s or _cycles_per_s()
        torch.cuda._sleep(max(1, int(seconds * self._cycles_per_s)))

    def mark_after(self, seconds):
        """Queues work, and gives an event that tells whether it is done."""
        self.work(seconds)
        mark = torch.cuda.Event(enable_timing=True)
        mark.record()
        return mark

    def has_context(self, index):
        if self.stand_in:
            return index in self.stand_in.contexts
        return torch._C._cuda_hasPrimaryContext(index)

    def utilization(self):
        """Of the current device, in percent."""
        uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
        pynvml.nvmlInit()
        try:
            return pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")).gpu
        finally:
            pynvml.nvmlShutdown()

    def trip_an_assert(self):
        """Raises as the host does when it next waits for a kernel that has failed."""
        if self.stand_in:
            self.stand_in.broken = True
            raise RuntimeError("CUDA error: device-side assert triggered")
        beyond_the_end = torch.tensor([5], device="cuda")
        torch.zeros(1, device="cuda")[beyond_the_end].item()

    def on_two_ranks(self, function):
        """Calls `function(rank)` in two processes with a card each. This one must not have used CUDA."""
        backend = "gloo" if self.stand_in else "nccl"

        def as_rank(rank, meeting_place):
            torch.cuda.set_device(rank)
            timeout = timedelta(seconds=LIMIT_S)
            dist.init_process_group(backend, meeting_place, timeout, world_size=2, rank=rank)
            function(rank)

        with tempfile.TemporaryDirectory() as folder:
            ranks = [Child(as_rank, rank, Path(folder, "store").as_uri()) for rank in (0, 1)]
            outcomes = [rank.outcome() for rank in ranks]
        assert outcomes == [PASSED, PASSED], "\n".join(outcomes)


def _cycles_per_s():
    cycles = 10**8
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(cycles)  # Loads the kernel, and raises the clocks.
    start.record()
    torch.cuda._sleep(cycles)
    end.record()
    end.synchronize()
    return 1000 * cycles / start.elapsed_time(end)


@functools.cache
def do_kernels_compute():
    """On stand-ins for CUDA's libraries they do not. It asks in a child, so that CUDA does not start here."""

    def probe():
        assert (torch.arange(100, device="cuda") ** 2).sum().item() == 328_350

    return Child(probe).outcome() == PASSED


def backend():
    """NCCL. It works out the sizes of Python's objects on the GPU, so gloo sends those where that cannot."""
    return "nccl" if do_kernels_compute() else "cpu:gloo,cuda:nccl"


class Child:
    """A function in a forked process, which ends without waiting for the work that it has queued."""

    def __init__(self, function, *arguments):
        self._reader, writer = multiprocessing.Pipe(duplex=False)
        _flush()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                writer.send(_outcome_of(function, arguments))
            finally:
                _flush()
                os._exit(0)
        writer.close()

    def outcome(self):
        """PASSED, SKIPPED and a reason, a traceback, or how the process ended."""
        outcome = None
        if self._reader.poll(LIMIT_S):
            with contextlib.suppress(EOFError):
                outcome = self._reader.recv()
        else:
            outcome = "ran out of time"
            child = psutil.Process(self._pid)
            for process in (*child.children(recursive=True), child):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._reader.close()
        code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return outcome or f"exit code {code}"


def _outcome_of(function, arguments):
    gc.freeze()  # A collection here would walk through all of torch, and copy the parent's memory.
    try:
        function(*arguments)
    except pytest.skip.Exception as skip:
        return f"{SKIPPED}{skip.msg}"
    except BaseException:  # noqa: BLE001  (The parent reports it. What pytest.raises raises is no Exception.)
        return traceback.format_exc()
    return PASSED


def _flush():
    sys.stdout.flush()
    sys.stderr.flush()


@contextlib.contextmanager
def stderr_in(path):
    """C++ writes to the descriptor, and not to sys.stderr."""
    saved = os.dup(2)
    with open(path, "wb") as file:
        os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
