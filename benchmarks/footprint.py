"""Memory over a long run, and the time to import and to answer a command."""

import contextlib
import gc
import io
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks import rig

EARLY, LATE = 20_000, 200_000


def memory() -> None:
    """Each in a fresh process, since a heap that has grown hides later growth."""
    with ThreadPoolExecutor() as pool:
        bare, ours = pool.map(lambda variant: json.loads(_python("-m", __name__, variant)), ("bare", "ours"))
    print(f"\nResident memory, less mapped files, at {EARLY:,} and {LATE:,} steps")
    print(
        f"  growth with the monitor     {ours[1] - ours[0]:7.2f} MiB   target: under 1\n"
        f"  growth of a bare Trainer    {bare[1] - bare[0]:7.2f} MiB"
    )
    print(f"  in all, over a bare Trainer {ours[1] - bare[1]:7.2f} MiB   target: under 10")


def start_up() -> None:
    timed_import = (
        "import time, lightning.pytorch; began = time.perf_counter(); "
        "from lightning_gpustats import GPUStatsMonitor; print(time.perf_counter() - began)"
    )
    imports = [float(_python("-c", timed_import)) for _ in range(5)]
    reports = []
    for _ in range(5):
        began = time.perf_counter()
        _python("-m", "lightning_gpustats", "report", "tests/stored/gpustats-format-1.json")
        reports.append(time.perf_counter() - began)
    print("\nStart-up, the fastest and slowest of 5")
    for name, seconds in (("import, after Lightning's", imports), ("lightning-gpustats report", reports)):
        print(f"  {name:<28}{min(seconds):7.2f} s to {max(seconds):.2f} s   target: under 0.5")


def _python(*arguments: str) -> str:
    return subprocess.run(
        [sys.executable, *arguments], cwd=rig.ROOT, capture_output=True, text=True, check=True
    ).stdout


def _resident_mib(variant: str) -> list[float]:
    readings = []

    def read() -> None:
        gc.collect()
        memory = psutil.Process().memory_info()
        readings.append((memory.rss - memory.shared) / 2**20)  # The kernel drops mapped files as it likes.

    callbacks = []
    if variant == "ours":
        from lightning_gpustats import GPUStatsMonitor

        callbacks.append(GPUStatsMonitor())
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        rig.use_gpu(Path(folder))
        rig.fit(rig.Empty(EARLY, read), LATE + 1, callbacks=callbacks)
    return [readings[1], readings[-1]]


if __name__ == "__main__":
    rig.be_quiet()
    print(json.dumps(_resident_mib(sys.argv[1])))
