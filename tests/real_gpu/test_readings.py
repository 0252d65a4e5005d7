"""The driver's readings. The card must be otherwise idle."""

import json
import os
import statistics
import subprocess
import time

import pytest
import torch

from tests.helpers import python
from tests.real_gpu.programs import Layer, Planted, fit, large_batches, matrices, rows

SMI_FIELDS = {
    "util_pct": "utilization.gpu",
    "mem_used_mib": "memory.used",
    "mem_free_mib": "memory.free",
    "temp_c": "temperature.gpu",
    "power_w": "power.draw",
    "sm_clock_mhz": "clocks.sm",
}
TOLERANCES = {"util_pct": 10, "mem_used_mib": 64, "mem_free_mib": 64, "temp_c": 4}


@pytest.mark.parametrize("backend", ["nvml", "nvidia-smi"])
def test_readings_under_load_agree_with_nvidia_smi(backend):
    """By their medians, with nvidia-smi running in a loop beside the training."""
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = [f"--query-gpu={','.join(SMI_FIELDS.values())}", "--format=csv,noheader,nounits", f"--id={uuid}"]
    options = {"backend": backend, "stats": "all", "temperature": True, "strict": True}
    command = ["nvidia-smi", *query, "--loop-ms=250"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as reference:
        run = fit(Planted(matrices()), large_batches(10**9), monitor=options, max_time={"seconds": 5})
        reference.terminate()
        lines = [line.split(", ") for line in reference.stdout.read().splitlines()[:-1]]
    print({key: round(statistics.median(values.values()), 1) for key, values in run.series.items()})
    for column, key in enumerate(SMI_FIELDS):
        theirs = statistics.median(float(line[column]) for line in lines)
        ours = statistics.median(run.series[f"gpu0/{key}"].values())
        print(key, "ours", ours, "nvidia-smi", theirs)
        assert ours == pytest.approx(theirs, abs=TOLERANCES.get(key, 0.15 * theirs)), key


def test_utilization_stands_for_the_whole_of_a_long_step():
    """The GPU works for the last fifth of each step, which is all that a look at the step's end would see."""

    def prepare_slowly(model):
        time.sleep(0.64)

    class Syncing(Planted):
        def on_train_batch_end(self, *args):
            torch.cuda.synchronize()

    run = fit(Syncing(Layer(80, 80), prepare_slowly), rows(21), log_every_n_steps=1)
    charted = [pct for step, pct in run.series["gpu0/util_pct"].items() if step >= 5]
    print("charted", charted, "in the report", run.summary.gpus[0].util_pct)
    assert statistics.mean(charted) == pytest.approx(20, abs=10)
    assert run.summary.gpus[0].util_pct == pytest.approx(20, abs=10)


def test_doctor_finds_the_gpu():
    facts = json.loads(python("-m", "lightning_gpustats", "doctor", "--json", env=os.environ).stdout)
    assert facts["can_train_on_gpu"]
    assert facts["driver"]["backend"] == "nvml"
