import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    background,
    breakdown,
    floor,
    footprint,
    hugging_face,
    minute,
    modules,
    overhead,
    rig,
    scale,
    tokens,
    traceml_peer,
    watch,
)

_ENVIRONMENT = dict(os.environ)  # Before the simulated driver is put on PATH.
_OTHERS = {
    "breakdown": breakdown.run,
    "watch": watch.run,
    "hugging-face": hugging_face.run,
    "modules": modules.run,
    "tokens": tokens.run,
    "threads": background.threads,
    "predict": background.short_predict,
    "scale": scale.run,
    "start-up": footprint.start_up,
    "memory": footprint.memory,
    # In a process of its own, since it stands the simulated GPU in for some cases only.
    "diagnosis": lambda: subprocess.run(
        [sys.executable, "-m", "benchmarks.diagnosis"], cwd=rig.ROOT, env=_ENVIRONMENT, check=True
    ),
}
PARTS = ("peers", "minute", "floor", "driver", *_OTHERS)


def _run_alone(part: str, turns: int) -> None:
    """Gives it a new process. Some parts start CUDA in theirs, after which no other could fork a Trainer."""
    command = [sys.executable, "-m", "benchmarks", "--only", part, "--turns", str(turns)]
    subprocess.run(command, cwd=rig.ROOT, env=_ENVIRONMENT, check=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--turns", type=int, default=750, help="log intervals for each variant")
    parser.add_argument("--no-traceml", action="store_true", help="do not install and run TraceML")
    options = parser.parse_args()
    rig.be_quiet()
    sys.stdout.reconfigure(line_buffering=True)  # A run that is cut short keeps what it has measured.
    wants_traceml = "peers" in options.only and not options.no_traceml
    with tempfile.TemporaryDirectory() as folder:
        driver = rig.use_gpu(Path(folder))
        print(rig.describe(driver))
        if "peers" in options.only:
            overhead.against_peers(options.turns, with_traceml=wants_traceml and traceml_peer.is_installed())
        if "minute" in options.only:
            minute.run(options.turns)
        if "floor" in options.only:
            floor.run(options.turns)
        if "driver" in options.only and driver:  # A real driver cannot be slowed.
            overhead.against_a_slow_driver(driver, options.turns)
        for part, measure in _OTHERS.items():
            if options.only == [part]:
                measure()
            elif part in options.only:
                _run_alone(part, options.turns)
        if wants_traceml and not traceml_peer.is_installed():  # Last, since pip needs a network.
            print("\nInstalling TraceML, to measure the peers again beside it.")
            try:
                traceml_peer.install()
            except subprocess.CalledProcessError:
                sys.exit("TraceML could not be installed. All the other figures are above.")
            overhead.against_peers(options.turns, with_traceml=True)


if __name__ == "__main__":
    main()
