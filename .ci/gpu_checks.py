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

ROOT = Path(__file__).resolve().parent.parent
TOTAL_S, GRACE_S = 460, 4
MACHINE = """
import platform, sys, lightning, torch
print(f"Python {platform.python_version()}, torch {torch.__version__}, Lightning {lightning.__version__}")
if not (torch.version.cuda and torch.cuda.is_available()):
    sys.exit(3)
print(f"CUDA {torch.version.cuda}:", *map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
"""
NO_GPU = "exit code 3"


def parts(scratch: Path, simulated: bool) -> dict[str, tuple[int, list[str]]]:
    """Each part's limit in seconds, and Python's arguments. The tests get all the time that is left."""
    module = ["-m", "tests.sim.rehearse"] if simulated else ["-m"]
    (scratch / "machine.py").write_text(MACHINE)
    # The other test files import packages that a borrowed machine may lack.
    tests = [
        str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.gpu" in path.read_bytes()
    ]
    pytest = ["-m", "gpu", "-v", "-rA", "--tb=short", "--continue-on-collection-errors", "-pno:cacheprovider"]
    return {
        "machine": (45, [*module, "machine"]),
        "doctor": (40, [*module, "lightning_gpustats", "doctor"]),
        "demo": (60, [*module, "lightning_gpustats", "demo", "--steps", "1" if simulated else "200"]),
        "benchmark": (100, ["-m", "benchmarks", "--only", "peers", "--turns", "30", "--no-traceml"]),
        "tests": (TOTAL_S, ["-m", "pytest", *pytest, f"--basetemp={scratch / 'tests'}", *tests]),
    }


def run(arguments: list[str], limit_s: float, scratch: Path, environment: dict[str, str]) -> tuple[str, str]:
    """The outcome and the output. That goes to a file, since a stuck grandchild would hold a pipe open."""
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=scratch,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            outcome = f"exit code {code}" if (code := child.wait(limit_s)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
            child.send_signal(signal.SIGINT)  # So that pytest still tells what it found.
            with suppress(subprocess.TimeoutExpired):
                child.wait(GRACE_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        output.seek(0)
        lines = output.read().decode(errors="replace").split("\n")
    return outcome, "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)  # Bars' last states.


def environment_for(scratch: Path, simulated: bool) -> dict[str, str]:
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "GPUSTATS_TEST_GPU": "simulated" if simulated else "real",
    }
    if not simulated:
        return environment
    sys.path.insert(0, str(ROOT))
    from tests.sim import driver

    driver.build(scratch)
    driver.Driver(scratch / "state").reset()
    path = os.pathsep.join([str(scratch / "bin"), os.environ["PATH"]])
    return {**driver.environment(scratch, environment), "PATH": path, "CUDA_VISIBLE_DEVICES": ""}


def main() -> int:
    parser = argparse.ArgumentParser(".ci/gpu", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--simulated", action="store_true", help="rehearse on the tests' stand-in for a GPU")
    options = parser.parse_args()
    results = options.folder / "results.txt"
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        results.write_text("")
    except OSError as error:
        parser.error(f"cannot write {results}: {error.strerror}")
    # A background job ignores SIGINT, and the parts would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    label = "SIMULATED " if options.simulated else ""
    deadline = time.monotonic() + TOTAL_S
    summary, outputs, failed = [], [], False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        environment = environment_for(scratch, options.simulated)
        for part, (limit_s, arguments) in parts(scratch, options.simulated).items():
            began = time.monotonic()
            outcome, output = run(arguments, min(limit_s, deadline - began), scratch, environment)
            has_no_gpu = part == "machine" and outcome == NO_GPU
            failed |= outcome != "passed"
            outcome = "torch finds no NVIDIA GPU here, so nothing was checked" if has_no_gpu else outcome
            summary.append(f"{label}{part}: {outcome} ({time.monotonic() - began:.0f} s)")
            outputs.append(f"\n===== {label}{part} =====\n{output}")
            print(summary[-1], flush=True)
            # After each part, in case the machine is taken away.
            results.write_text("\n".join(summary + outputs), encoding="utf-8")
            if has_no_gpu:
                break
    print(f"Results: {results}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
