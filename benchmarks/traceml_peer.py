"""TraceML's row. It brings rich, which changes Lightning's progress bar, so it has its own environment.

That environment sees this one's torch and Lightning. TraceML starts servers, so it runs on loopback alone.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from itertools import pairwise
from pathlib import Path

from benchmarks import rig

VERSION = "0.5.0"
HOME = rig.ROOT / ".cache" / f"traceml-{VERSION}"


def install() -> None:
    if (HOME / "bin" / "traceml").exists():
        return
    venv.create(HOME, with_pip=True, clear=True)
    (packages,) = HOME.glob("lib/*/site-packages")
    (packages / "shared.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([HOME / "bin" / "pip", "install", "-q", f"traceml-ai=={VERSION}"], check=True)


def measure(blocks: int, turns: int) -> tuple[list[float], list[float]]:
    """Step times with TraceML and without. It patches torch, so whole processes take turns here."""
    install()
    traced: list[float] = []
    bare: list[float] = []
    for _ in range(blocks):
        traced += _run(turns)
        bare += _run(turns, "--disable-traceml")
    return traced, bare


def _run(turns: int, *flags: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        launcher = [rig.ROOT / ".ci" / "loopback-only", HOME / "bin" / "traceml", "run", __file__]
        options = ["--mode=summary", "--aggregator-bind-host=127.0.0.1", *flags, "--args", str(turns)]
        environment = {**os.environ, "PYTHONPATH": str(rig.ROOT)}
        done = subprocess.run(
            [*launcher, *options], cwd=folder, env=environment, capture_output=True, text=True
        )
        traced = any(Path(folder).rglob("final_summary.json"))
        if done.returncode or traced == bool(flags):
            raise RuntimeError(f"TraceML did not run as asked:\n{done.stdout}{done.stderr}")
        return json.loads(Path(folder, "times.json").read_text())


if __name__ == "__main__":
    rig.be_quiet()
    ticks: list[float] = []
    rig.fit(
        rig.Empty(50, lambda: ticks.append(time.perf_counter())),
        50 * (int(sys.argv[1]) + 2),
        accelerator="cpu",
    )
    times = [1e6 * (later - earlier) / 50 for earlier, later in pairwise(ticks[1:])]
    Path("times.json").write_text(json.dumps(times))
