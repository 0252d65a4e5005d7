"""Runs one case in a forked child, and reads what a user would: gpustats.json."""

import contextlib
import gc
import json
import multiprocessing
import os
import random
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from benchmarks import rig

LIMIT_S, HANG_LIMIT_S = 40, 12


@dataclass(frozen=True)
class Outcome:
    report: dict
    peak_mib: float
    output: str

    @property
    def findings(self):
        # The cases choose the CPU, so on a machine with a GPU this one is true and beside the point.
        return [finding for finding in self.report.get("findings", ()) if finding["code"] != "gpu_not_used"]


def warm_up():
    """Pays once for imports that each child would otherwise repeat."""
    torch.compile(lambda value: value + 1, backend="aot_eager")(torch.ones(1))
    torch.compiler.reset()
    gc.collect()


def observe(case, *arguments):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        child = multiprocessing.get_context("fork").Process(target=train, args=(case, arguments, folder))
        child.start()
        deadline, peak_mib = time.monotonic() + (HANG_LIMIT_S if case.code == "hang" else LIMIT_S), 0
        try:
            while child.is_alive() and time.monotonic() < deadline:
                child.join(0.2)
                if case.growth_mib:
                    peak_mib = max(peak_mib, own_memory_mib(child.pid))
                if case.code == "hang" and read_report(folder).get("verdict") == "hang":
                    break
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # Its ranks and workers too.
            child.join()
        return Outcome(read_report(folder), peak_mib, (folder / "output").read_text(errors="replace"))


def train(case, arguments, folder):
    os.setsid()
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    tempfile.tempdir = str(folder)
    rig.be_quiet()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    case.train(*arguments)


def read_report(folder):
    with contextlib.suppress(FileNotFoundError):  # A live run removes folders as they are walked.
        for path in folder.rglob("gpustats.json"):
            return json.loads(path.read_text())
    return {}


def own_memory_mib(pid):
    with contextlib.suppress(psutil.Error):
        child = psutil.Process(pid)
        return sum(each.memory_full_info().uss for each in (child, *child.children(recursive=True))) / 2**20
    return 0
