"""Where a run ends, and with which error."""

import signal
import sys

import torch

from tests.on_off.parts import Parts
from tests.on_off.parts.data import loads_during_the_steps
from tests.on_off.parts.options import has_gpu

LAST_BATCH = 11
"""Where a run that does not finish ends. It lies in the second epoch, after the monitor's warm-up."""


ENDINGS = Parts()
"""An error is raised where a part calls `run.passing` with the place's name."""
ENDINGS.add("finishes")
ENDINGS.add("stops early")
ENDINGS.add("error in the loader", only_if=loads_during_the_steps)
ENDINGS.add("error in forward")
ENDINGS.add("error in backward")
ENDINGS.add("error in a callback")

ERRORS = Parts()


def fails_in_step(program):
    return program.ending.startswith("error") and program.ending != "error in the loader"


def fails_on_main_thread(program):
    """Signals reach no other thread, and on a GPU backward runs on another."""
    return fails_in_step(program) and program.threads == "one" and program.ending != "error in backward"


@ERRORS.adding("RuntimeError")
def fail(gpu):
    raise RuntimeError("planted")


@ERRORS.adding(
    "KeyboardInterrupt", only_if=lambda program: fails_in_step(program) and program.threads == "one"
)
def interrupt(gpu):
    """Ctrl-C reaches only the main thread, and on another Lightning's own handling of it fails."""
    raise KeyboardInterrupt


@ERRORS.adding("sys.exit", only_if=fails_in_step)
def leave(gpu):
    sys.exit(3)


@ERRORS.adding("out of memory", only_if=fails_in_step)
def run_out_of_memory(gpu):
    raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@ERRORS.adding("CUDA error", only_if=lambda program: fails_in_step(program) and has_gpu(program))
def break_the_gpu(gpu):
    gpu.broken = True
    raise RuntimeError("CUDA error: device-side assert triggered")


@ERRORS.adding("SIGTERM", only_if=fails_on_main_thread)
def terminate(gpu):
    """A Trainer has a handler, and ends after the batch. A loop of the user's gets one here."""
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    signal.raise_signal(signal.SIGTERM)
