"""Cases that need a process of their own. Each is forked from this one, which saves importing torch again.

A case leaves its findings in NAME.json, and this process leaves every case's exit code in codes.json.
"""

import gc
import importlib
import json
import logging
import os
import sys
from pathlib import Path

import torch

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")
codes = {}


def in_child(name, case, *arguments):
    gc.freeze()  # Or each child's exit would walk through all of torch.
    if pid := os.fork():
        codes[name] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return
    Path(f"{name}.json").write_text(json.dumps(case(*arguments)))
    sys.exit()  # Not os._exit: Python's own last flush is under test.


def run_without_lightning():
    from lightning_gpustats._adapters import start
    from lightning_gpustats._adapters.loop.framework import PLAIN_LOOP
    from lightning_gpustats._core.collector import Collector
    from lightning_gpustats._core.job import JobInfo
    from lightning_gpustats._records.host import SettingsOfRun
    from lightning_gpustats._records.options import Options

    class Counting(Collector):
        def values(self, steady, warmup):
            return {"mine/steps": steady.steps + warmup.steps}

        def evidence(self):
            yield SettingsOfRun(settings={"mine": True})

    points, stock = {}, start.all_collectors
    start.all_collectors = lambda context: [*stock(context), Counting(context)]
    job = JobInfo(PLAIN_LOOP, torch.device("cpu"), log_every_n_steps=5, log_dir="bare")
    run = start.start_run(
        job, Options(), [lambda values, step: points.setdefault(step, {}).update(values)], {}
    )
    run.begin_loop()
    for step in range(15):
        for phase in ("data", "forward"):
            run.tape.enter(phase)
            run.tape.leave(phase)
        run.end_batch(run.measure(torch.zeros(8, 2)), step)
        run.points.publish()
    run.end(None)
    return {"points": points, "modules": sorted(sys.modules)}


def heard_by_level(order):
    """After these imports: whether each namespace speaks, as it is and with each one's level raised."""
    monitors = []
    for name in order:
        module = importlib.import_module(name)
        if name == "lightning_gpustats":
            monitors.append(module.GPUStatsMonitor)
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    for name in NAMESPACES:
        logging.getLogger(name).addHandler(handler)

    def speaks(namespace, silenced):
        lines.clear()
        for name in NAMESPACES:
            logging.getLogger(name).setLevel(logging.ERROR if name == silenced else logging.INFO)
        assert all(issubclass(kind, sys.modules[namespace].Callback) for kind in monitors)
        sys.modules[namespace].Trainer(callbacks=[kind() for kind in monitors], logger=False)
        return any("GPU available" in line for line in lines)

    imported = [name for name in NAMESPACES if name in sys.modules]
    return {name: [speaks(name, silenced) for silenced in (None, *NAMESPACES)] for name in imported}


def fit_into(descriptor, target):
    if target == "/dev/full":
        os.dup2(os.open(target, os.O_WRONLY), descriptor)
    else:
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, descriptor)
    return Fit().saved["status"]


in_child("bare", run_without_lightning)
for shared in ("torchmetrics", "torch._dynamo"):
    importlib.import_module(shared)
for number, order in enumerate([NAMESPACES[:1], NAMESPACES[1:], NAMESPACES, NAMESPACES[::-1]]):
    in_child(f"{number} alone", heard_by_level, order)
    in_child(f"{number} after us", heard_by_level, ("lightning_gpustats", *order))
    in_child(f"{number} around us", heard_by_level, (order[0], "lightning_gpustats", *order[1:]))

from tests.helpers import Fit  # noqa: E402

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)  # Its own lines would stick in stderr too.
for descriptor in (1, 2):
    for name, target in (("full", "/dev/full"), ("pipe", None)):
        in_child(f"{name}-{descriptor}", fit_into, descriptor, target)
Path("codes.json").write_text(json.dumps(codes))
