"""Runs every check that needs a GPU, and writes FOLDER/results.txt. Installs nothing and uses no network."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parent.parent
GRACE_S = 4
MACHINE = """
import platform, sys, lightning, torch
print(f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {lightning.__version__}")
if not (torch.version.cuda and torch.cuda.is_available()):
    sys.exit(3)
print(f"CUDA {torch.version.cuda}:", *map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
"""
NO_GPU = "exit code 3"


def parts(scratch: Path, chosen_tests: str | None) -> dict[str, tuple[int, list[str]]]:
    """Each part's limit in seconds, and Python's arguments. The most telling come first."""
    machine = (45, ["-c", MACHINE])
    pytest = ["-m", "pytest", "-v", "-s", "--durations=10", f"--basetemp={scratch / 'tests'}"]
    tests = [*pytest, str(ROOT / "tests" / "real_gpu")]
    if chosen_tests:
        return {"machine": machine, "tests": (900, [*tests, "-k", chosen_tests])}
    return {
        "machine": machine,
        "tests": (900, tests),
        "doctor": (40, ["-m", "lightning_gpustats", "doctor"]),
        "demo": (60, ["-m", "lightning_gpustats", "demo", "--steps", "200"]),
        "benchmark": (100, ["-m", "benchmarks", "--only", "peers", "--turns", "12", "--no-traceml"]),
    }


def run(arguments: list[str], limit_s: float, scratch: Path, results: TextIO) -> str:
    """Returns the outcome. The output goes straight into the file, in case the machine is taken away."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    child = subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=scratch,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=results,
        stderr=results,
        start_new_session=True,
    )
    try:
        return f"exit code {code}" if (code := child.wait(limit_s)) else "passed"
    except subprocess.TimeoutExpired:
        child.send_signal(signal.SIGINT)  # So that pytest still tells what it found.
        with suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_S)
        return "ran out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


def run_all(results: TextIO, chosen_tests: str | None) -> bool:
    """Tells whether every part passed."""
    have_all_passed = True
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for part, (limit_s, arguments) in parts(Path(scratch), chosen_tests).items():
            print(f"\n===== {part} =====", file=results, flush=True)
            began = time.monotonic()
            outcome = run(arguments, limit_s, Path(scratch), results)
            have_all_passed &= outcome == "passed"
            has_no_gpu = part == "machine" and outcome == NO_GPU
            if has_no_gpu:
                outcome = "torch finds no NVIDIA GPU here, so nothing was checked"
            for file in (sys.stdout, results):
                print(f"{part}: {outcome} ({time.monotonic() - began:.0f} s)", file=file, flush=True)
            if has_no_gpu:
                break
    return have_all_passed


def main() -> int:
    parser = argparse.ArgumentParser(".ci/gpu", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("-k", metavar="EXPRESSION", help="run only these tests, as pytest's -k picks them")
    options = parser.parse_args()
    path = options.folder / "results.txt"
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        path.write_text("")
    except OSError as error:
        parser.error(f"cannot write {path}: {error.strerror}")
    # A background job ignores SIGINT, and the parts would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with path.open("a", encoding="utf-8") as results:
        have_all_passed = run_all(results, options.k)
    print(f"Results: {path}")
    return int(not have_all_passed)


if __name__ == "__main__":
    sys.exit(main())
