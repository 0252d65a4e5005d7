"""The monitor's options, and the device."""

import contextlib

import torch

from tests.on_off.parts import Parts, has_own_loop
from tests.sim.cuda import FakeCuda

DEVICES = Parts()
"""Each sets the process up, and returns the simulated GPU if there is one."""
DEVICES.add("CPU", lambda: None)


@DEVICES.adding("simulated GPU")
def simulate_gpu():
    # Dynamo puts the GPU's random state back after compiling.
    torch.cuda.get_rng_state = lambda *device: torch.zeros(16, dtype=torch.uint8)
    torch.cuda.set_rng_state = lambda state, *device: None
    with contextlib.suppress(ImportError):  # Even so short a run gets light steps, in a commit that has them.
        from lightning_gpustats._core import light_steps

        light_steps.OPENING_STEPS = light_steps.LEAST_STEPS_IN_INTERVAL = 1
    return FakeCuda().install(setattr)


def has_gpu(program):
    return program.device == "simulated GPU"


OPTIONS = Parts()
OPTIONS.add("count FLOPs", {"flops": "count"})
OPTIONS.add("no stacks", {"stacks": False})
OPTIONS.add("log every step", {"log_every_n_steps": 1})
# torch's CPU build prints a backtrace for each operator when it is asked to trace CUDA.
OPTIONS.add("trace two steps", {"trace_steps": 2}, only_if=lambda program: not has_gpu(program), is_slow=True)
OPTIONS.add("no report", {"report": False, "step_breakdown": False})
OPTIONS.add("chart everything", {"stats": "all", "intra_step_time": True, "inter_step_time": True})
OPTIONS.add("nvidia-smi", {"backend": "nvidia-smi"}, only_if=has_gpu)
OPTIONS.add("sections", {})
AT_ONCE = "time modules at once"
OPTIONS.add(AT_ONCE, {}, is_slow=True)
UNCHANGED = "unchanged, as under `run`"
OPTIONS.add(UNCHANGED, {}, only_if=lambda program: has_own_loop(program) and program.threads == "one")


def time_modules_at_once():
    """So short a run would be timed only in warm-up, and never in the middle of a step."""
    with contextlib.suppress(ImportError):  # An earlier commit may lack it.
        from lightning_gpustats._topics.modules.collect import ModuleCollector

        ModuleCollector._has_enough_steps = lambda collector: True


def monitor_options(program):
    if AT_ONCE in program.options:
        time_modules_at_once()
    options = {"log_every_n_steps": 3}  # The default of `watch` would log nothing in so short a run.
    for name in program.options:
        options |= OPTIONS[name]
    return options
