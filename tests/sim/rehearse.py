"""`python -m tests.sim.rehearse MODULE ARGUMENTS` runs a module with the stand-in for torch.cuda.

Each Linear layer launches a kernel on its way forward and one on its way back, and torch.profiler's trace
shows them as it would show real ones.
"""

import json
import runpy
import sys
import time
from pathlib import Path

import torch

from tests.sim.cuda import FakeCuda

FORWARD_S, BACKWARD_S = 0.004, 0.008
export_trace = torch.profiler.profile.export_chrome_trace


def launch(seconds):
    queued_s = max(0.0, gpu.busy_until - time.perf_counter())
    with torch.profiler.record_function(f"launch {queued_s} {seconds}"):
        gpu.launch(seconds)


def after_forward(module, inputs, output):
    if isinstance(module, torch.nn.Linear):
        launch(FORWARD_S)
        if output.requires_grad:
            output.register_hook(lambda _: launch(BACKWARD_S))


def export_with_kernels(profiler, path):
    export_trace(profiler, path)
    events = json.loads(Path(path).read_text())["traceEvents"]
    for number, event in enumerate([event for event in events if event["name"].startswith("launch ")]):
        queued_us, us = (1e6 * float(word) for word in event["name"].split()[1:])
        event.update(cat="cuda_runtime", args={"correlation": number})
        events.append({**event, "cat": "kernel", "ts": event["ts"] + queued_us, "dur": us})
    Path(path).write_text(json.dumps({"traceEvents": events}))


if __name__ == "__main__":
    torch.set_num_threads(1)
    gpu = FakeCuda().install()
    torch.profiler.profile.export_chrome_trace = export_with_kernels
    torch.nn.modules.module.register_module_forward_hook(after_forward)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
