"""What makes torch's profiler unsafe to start."""

import os
import sys

import torch

from lightning_gpustats._private_api import tensors
from lightning_gpustats._records.host import Settings
from lightning_gpustats._util import safe_inspect

_HARMLESS_PROFILERS = (None, "PassThroughProfiler", "SimpleProfiler", "AdvancedProfiler")
_SET_BY_NSIGHT = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH", "NV_COMPUTE_PROFILER_PERFWORKS_DIR")


def find(settings: Settings) -> str | None:
    """Returns why not to record now. Blocks for a pass over Python's objects."""
    # A profiler that waits for its turn in a schedule shows only as an object.
    alive = [type(each) for each in safe_inspect.instances_of({torch.profiler.profile, torch.cuda.CUDAGraph})]
    has_profiler = settings.get("profiler") not in _HARMLESS_PROFILERS or torch.profiler.profile in alive
    if has_profiler or tensors.is_profiler_on():
        return "another profiler is in use, and would lose its trace"
    if torch.cuda.CUDAGraph in alive:
        return "the run uses CUDA graphs, with which the profiler can crash"
    has_nvrx = any(
        name.startswith("nvidia_resiliency_ext") and "straggler" in name for name in [*sys.modules]
    )
    if has_nvrx or any(map(os.environ.get, _SET_BY_NSIGHT)):
        return "another tool is tracing CUDA, and only one can"
    return None
