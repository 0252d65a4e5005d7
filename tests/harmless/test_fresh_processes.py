"""Imports, log levels and exit codes, which only a new process shows. The cases are in fresh_processes.py."""

import json
import os
import subprocess
import sys

import pytest

from lightning_gpustats import __version__
from lightning_gpustats._outputs import files
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /dev/full")


@pytest.mark.slow
def test_imports_log_levels_and_exit_codes(tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("PYTHONUNBUFFERED", None)
    command = [sys.executable, "-W", "ignore", ROOT / "tests/harmless/fresh_processes.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    found = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert found["codes"] == dict.fromkeys(found["codes"], 0), done.stderr[-3000:]

    assert [found[f"{name}-{stream}"] for name in ("full", "pipe") for stream in (1, 2)] == ["finished"] * 4

    for number in range(4):
        assert found[f"{number} alone"] == found[f"{number} after us"] == found[f"{number} around us"]
    assert found["0 alone"] == {"lightning.pytorch": [True, False, True]}

    bare, report = found["bare"], files.read("bare")
    assert {"lightning", "pytorch_lightning", "lightning_fabric"}.isdisjoint(bare["modules"])
    assert {x: values["mine/steps"] for x, values in bare["points"].items()} == {"4": 5, "9": 5, "14": 5}
    assert all(values["time/forward_ms"] > 0 for values in bare["points"].values())
    assert report.steps == 15
    assert (report.settings["mine"], report.version) == (True, __version__)
    assert report.verdict in done.stdout
