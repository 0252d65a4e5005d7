"""Started by real.py. Trains under a real load, and prints our figures beside a reference's."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.profiler import ProfilerActivity, profile, record_function

from tests.helpers import Fit

SIMULATED = os.environ.get("GPUSTATS_TEST_GPU") == "simulated"
WIDTH = ROWS = 8 if SIMULATED else 4096
SMI_FIELDS = {
    "util_pct": "utilization.gpu",
    "mem_used_mib": "memory.used",
    "mem_free_mib": "memory.free",
    "temp_c": "temperature.gpu",
    "power_w": "power.draw",
    "sm_clock_mhz": "clocks.sm",
}


class Heavy(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(6)))

    def training_step(self, batch, batch_idx):
        with record_function("the model"):
            return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-6)


def batches(count, load_s=0.0, pinned=False):
    batch = torch.randn(ROWS, WIDTH, pin_memory=pinned)
    for _ in range(count):
        time.sleep(load_s)
        yield batch


def readings(backend):
    """Medians over 15 s, with nvidia-smi running in a loop beside the training."""
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = [f"--query-gpu={','.join(SMI_FIELDS.values())}", "--format=csv,noheader,nounits", f"--id={uuid}"]
    with subprocess.Popen(
        ["nvidia-smi", *query, "--loop-ms=500"], stdout=subprocess.PIPE, text=True
    ) as reference:
        options = {"backend": backend, "stats": "all", "temperature": True, "strict": True}
        run = Fit(Heavy(), batches(10**9), monitor=options, accelerator="cuda", max_time={"seconds": 15})
        reference.terminate()
        rows = [line.split(", ") for line in reference.stdout.read().splitlines()[:-1]]
    figures = {}
    for column, key in enumerate(SMI_FIELDS):
        theirs = [float(row[column]) for row in rows if "[" not in row[column]]
        ours = list(run.series.get(f"gpu0/{key}", {}).values())
        figures[key] = [statistics.median(values) if values else None for values in (ours, theirs)]
    return figures


class Profiling(pl.Callback):
    """Covers the steps 10 to 39, which are the log points 19, 29 and 39."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 4:  # Starting takes long, so that is done in the interval before.
            self.profiler = profile(
                activities=[ProfilerActivity.CPU, *([] if SIMULATED else [ProfilerActivity.CUDA])],
                schedule=torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1),
            )
            self.profiler.start()
        elif batch_idx == 9:
            torch.cuda.synchronize()
            self.profiler.step()
        elif batch_idx == 39:
            torch.cuda.synchronize()
            self.profiler.stop()


def device_us(events):
    """GPU time by phase, from a Chrome trace. A kernel counts once, for the span in which it was launched.

    The profiler's own `device_time_total` can credit one kernel to two events.
    """
    on_gpu = [e for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    launches = (e for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver"))
    launched_at = {e["args"].get("correlation"): e["ts"] for e in launches}
    on_host = [e for e in events if e.get("cat") in ("cpu_op", "user_annotation")]

    def launched_in(name):
        spans = [(e["ts"], e["ts"] + e["dur"]) for e in on_host if e["name"].startswith(name)]
        times = ((launched_at.get(e["args"]["correlation"], -1), e["dur"]) for e in on_gpu)
        return sum(us for at, us in times if any(start <= at <= end for start, end in spans))

    span_us = max(e["ts"] + e["dur"] for e in on_gpu) - min(e["ts"] for e in on_gpu)
    return {
        "data": span_us - sum(e["dur"] for e in on_gpu),
        "transfer": sum(e["dur"] for e in on_gpu if "HtoD" in e["name"]),
        "forward": launched_in("the model"),
        "backward": launched_in("autograd::engine::evaluate"),
    }


def phases(load_ms, copy):
    profiling = Profiling()
    data = batches(40, float(load_ms) / 1000, copy == "pinned")
    series = Fit(Heavy(), data, profiling, accelerator="cuda", log_every_n_steps=10).series
    profiling.profiler.export_chrome_trace("trace.json")
    reference_us = device_us(json.loads(Path("trace.json").read_text())["traceEvents"])
    return {
        phase: [statistics.mean(series[f"time/{phase}_ms"][x] for x in (19, 29, 39)), us / 1000 / 30]
        for phase, us in reference_us.items()
    }


if __name__ == "__main__":
    print(json.dumps({"readings": readings, "phases": phases}[sys.argv[1]](*sys.argv[2:])))
