"""TraceML's row. It brings rich, which changes Lightning's progress bar, so it has its own environment.

That environment sees this one's torch and Lightning. TraceML starts servers, so it runs on loopback alone.
"""

import json
import os
import subprocess
import sysconfig
import tempfile
import venv
from pathlib import Path

from benchmarks import rig, turns

VERSION = "0.5.0"
HOME = rig.ROOT / ".cache" / f"traceml-{VERSION}"


def is_installed() -> bool:
    return (HOME / "bin" / "traceml").exists()


def install() -> None:
    if is_installed():
        return
    venv.create(HOME, with_pip=True, clear=True)
    (packages,) = HOME.glob("lib/*/site-packages")
    (packages / "shared.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([HOME / "bin" / "pip", "install", "-q", f"traceml-ai=={VERSION}"], check=True)


def play(seat: turns.Seat, *, traced: bool) -> None:
    """A CPU Trainer under TraceML's launcher, with TraceML on or off."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "seat.json").write_text(json.dumps(vars(seat)))
        launcher = [rig.ROOT / ".ci" / "loopback-only", HOME / "bin" / "traceml", "run", __file__]
        options = ["--mode=summary", "--aggregator-bind-host=127.0.0.1"]
        options += [] if traced else ["--disable-traceml"]
        environment = {**os.environ, "PYTHONPATH": str(rig.ROOT)}
        done = subprocess.run(
            [*launcher, *options], cwd=folder, env=environment, capture_output=True, text=True
        )
        if done.returncode or any(Path(folder).rglob("final_summary.json")) != traced:
            raise RuntimeError(f"TraceML did not run as asked:\n{done.stdout}{done.stderr}")


if __name__ == "__main__":
    rig.be_quiet()
    turns.train(turns.Seat(**json.loads(Path("seat.json").read_text())), accelerator="cpu")
