"""docs/architecture.md lists every patch that a run makes, and importing us makes none."""

import re

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_gpustats import watch
from lightning_gpustats._private_api import data_loader, operator_tap
from lightning_gpustats._util.patch import Patch
from tests.helpers import ROOT, Fit, Model, TwoOptimizers, loader, python

IMPORTING = """if True:
    import importlib, logging, sys, warnings
    import torch._dynamo
    importlib.import_module(sys.argv[1])

    def everything():
        found = {"filters": list(warnings.filters)}
        for name, module in list(sys.modules.items()):
            if name.startswith(("torch", "lightning.", "pytorch_lightning", "lightning_")):
                for key, value in list(vars(module).items()):
                    found[name, key] = id(value)
                    if issubclass(type(value), type):
                        found.update({(name, key, member): id(each) for member, each in vars(value).items()})
        for name, log in logging.root.manager.loggerDict.items():
            if isinstance(log, logging.Logger):
                found["logger", name] = (log.level, log.propagate, len(log.handlers))
        return found

    before = everything()
    from lightning_gpustats import GPUStatsMonitor, section, watch
    after = everything()
    print([key for key in before if after.get(key) != before[key]])
    print([name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules])
"""


@pytest.mark.parametrize(
    "namespace", ["lightning.pytorch", pytest.param("pytorch_lightning", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_importing_us_changes_nothing_in_torch_or_lightning(namespace):
    changed, imported = python("-c", IMPORTING, namespace).stdout.splitlines()
    assert (changed, imported) == ("[]", str([namespace]))


def documented_patches():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    section = page.partition("## What is patched")[2].partition("\n## ")[0]
    first_cells = [line.split("|")[1] for line in section.splitlines() if line.startswith("| `")]
    return {name for cell in first_cells for name in re.findall("`(.*?)`", cell)}


def name_of(owner, attribute):
    """By the class of Lightning's that it is an instance of, where it is one."""
    kinds = {
        "profiler": pl.profilers.Profiler,
        "logger": pl.loggers.Logger,
        "strategy": pl.strategies.Strategy,
        "precision": pl.plugins.Precision,
    }
    kind = next((name for name, base in kinds.items() if isinstance(owner, base)), None)
    own_name = getattr(owner, "__name__", type(owner).__name__).rpartition(".")[2]
    return f"{kind or own_name}.{attribute}"


@pytest.mark.skipif(not operator_tap.can_tap(), reason="an older torch or Lightning has fewer to patch")
def test_the_manual_lists_every_patch(gpu, monkeypatch):
    made, install = set(), Patch.__init__

    def note(patch, owner, name, stand_in):
        made.add(name_of(owner, name))
        install(patch, owner, name, stand_in)

    monkeypatch.setattr(Patch, "__init__", note)
    monkeypatch.setattr("lightning_gpustats._private_api.lightning.returns_to_parent", lambda trainer: True)
    Fit(Model(), loader(6), ModelCheckpoint("saved"), val=loader(1), monitor={"flops": "count"})
    Fit(TwoOptimizers(), loader(1))
    with monkeypatch.context() as several_ranks:
        several_ranks.setattr(pl.Trainer, "world_size", 2)
        Fit(Model(), loader(1), use_distributed_sampler=False)
    with watch(Fabric(accelerator="cpu")) as monitor:
        list(monitor.batches([torch.ones(1)]))
    in_workers, _ = data_loader.worker_parts()
    assert documented_patches() == made | {name_of(*site) for site in in_workers}
