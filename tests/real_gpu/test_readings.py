"""On real hardware: `.ci/gpu FOLDER`, or `python -m pytest -m gpu`. The card must be otherwise idle."""

import json
import os

import pytest
import torch

from tests.helpers import about, python
from tests.real_gpu.environment import REAL_ENVIRONMENT

# .ci/gpu sets it to "real" or "simulated", so that nothing is skipped there.
CHOSEN = REAL_ENVIRONMENT.get("GPUSTATS_TEST_GPU")
HAS_GPU = CHOSEN or (torch.version.cuda and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))))
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU and a CUDA build of torch"),
    pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself: run without -n"),
]
TOLERANCES = {"util_pct": 10, "mem_used_mib": 64, "mem_free_mib": 64, "temp_c": 4}


def process_on_gpu(module, *arguments, check=True, **environment):
    """Runs a module in a process that sees the GPU."""
    stand_in = ["tests.sim.rehearse"] if CHOSEN == "simulated" else []
    return python("-m", *stand_in, module, *arguments, env=REAL_ENVIRONMENT | environment, check=check)


def on_gpu(module, *arguments):
    """What the module prints there."""
    return process_on_gpu(module, *arguments).stdout


def measured(*arguments):
    output = on_gpu("tests.real_gpu.readings_script", *arguments)
    print(output)  # For the results file, which shows the figures of passed tests too.
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("backend", ["nvml", "nvidia-smi"])
def test_readings_under_load_agree_with_nvidia_smi(backend):
    figures = measured("readings", backend)
    assert any(theirs for _, theirs in figures.values())
    for key, (ours, theirs) in figures.items():
        if theirs is not None:
            assert ours == pytest.approx(theirs, abs=TOLERANCES.get(key, 0.15 * theirs)), key


@pytest.mark.parametrize("copy", ["pageable", "pinned"])
@pytest.mark.parametrize("load_ms", [5, 600], ids=["hidden", "exposed"])
def test_phases_agree_with_torch_profiler(load_ms, copy):
    for phase, (ours, theirs) in measured("phases", load_ms, copy).items():
        assert ours == about(theirs), phase


def test_doctor_finds_the_gpu():
    facts = json.loads(on_gpu("lightning_gpustats", "doctor", "--json"))
    assert facts["can_train_on_gpu"]
    assert facts["driver"]["backend"] == "nvml"
