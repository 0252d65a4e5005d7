"""Other libraries' private names lie in one folder, and each that is gone costs one measurement."""

import ast
import importlib
import re
import time
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_gpustats import GPUStatsMonitor, section, watch
from lightning_gpustats._private_api import access, stack_signs
from lightning_gpustats._topics.hangs import patience
from lightning_gpustats._util.notices import FAILED
from tests.helpers import Fit, Model, loader, trainer_with
from tests.structure.source import TREES, imports_in

PRIVATE = re.compile(r"_[A-Za-z]\w*")
DOCUMENTED = {"_getframe", "_name", "_asdict", "_replace", "_fields", "_exit"}
"""By Python's own manual, in spite of their underscores."""


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def private_names_used_in(tree):
    for top, *rest in imports_in(tree):
        if top != "lightning_gpustats":
            yield from filter(PRIVATE.fullmatch, rest)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and PRIVATE.fullmatch(node.attr):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "Site"):
            name = getattr(node.args[:2][-1], "value", None)
            if isinstance(name, str) and PRIVATE.fullmatch(name):
                yield name


def test_they_lie_in_one_folder():
    ours_by_folder = defaultdict(set)
    for path, tree in TREES.items():
        ours_by_folder[path.parts[0]].update(names_defined_in(tree))
    for path, tree in TREES.items():
        foreign = set(private_names_used_in(tree)) - ours_by_folder[path.parts[0]] - DOCUMENTED
        assert not foreign or path.parts[0] == "_private_api", (path, foreign)


def test_none_is_looked_up_as_a_module_is_imported():
    for path, tree in TREES.items():
        assert not [name for name in imports_in(tree) if name[0] == "torch" and "._" in ".".join(name)], path


# Programs that, between them, reach every private name. Each returns its summary.


def a_fit():
    logger = TensorBoardLogger("logs")
    monitor = {"flops": "count"}
    data = loader(18, num_workers=1, persistent_workers=True)
    run = Fit(Model(), data, ModelCheckpoint("saved"), val=loader(1), logger=logger, monitor=monitor)
    return run.summary


def a_fit_that_keeps_a_graph():
    class Keeping(Model):
        def loss(self, batch):
            self.kept = self.layer.bias.sum()
            return super().loss(batch)

    return Fit(Keeping(), loader(8)).summary


def a_fit_that_accumulates():
    return Fit(Model(), loader(8), accumulate_grad_batches=2).summary


def a_fit_that_recompiles():
    class Recompiling(Model):
        def loss(self, batch):
            return scale(super().loss(batch), str(self.global_step // 4))

    torch.compiler.reset()
    scale = torch.compile(lambda loss, text: loss * int(text), backend="eager")
    return Fit(Recompiling(), loader(8)).summary


def a_fit_that_compiles_a_section():
    def double(loss):
        with section("inside"):
            return 2 * loss

    class Compiling(Model):
        def loss(self, batch):
            return compiled(super().loss(batch))

    torch.compiler.reset()
    compiled = torch.compile(double, backend="eager")
    return Fit(Compiling(), loader(8)).summary


def a_fit_with_a_backward_inside_another():
    class Checkpointing(Model):
        def loss(self, batch):
            return checkpoint(super().loss, batch.requires_grad_(), use_reentrant=True)

    return Fit(Checkpointing(), loader(8)).summary


def a_fit_with_a_cross_entropy():
    class Classifying(Model):
        def loss(self, batch):
            return torch.nn.functional.cross_entropy(self.layer(batch), torch.zeros(len(batch)).long())

    return Fit(Classifying(), loader(8)).summary


def a_fit_with_a_tracker():
    return Fit(Model(), loader(8), logger=MLFlowLogger(tracking_uri=Path("ml").absolute().as_uri())).summary


def a_fit_whose_worker_is_spawned():
    return Fit(Model(), DataLoader(torch.ones(4, 2), num_workers=1, multiprocessing_context="spawn")).summary


def a_fit_with_a_worker():
    return Fit(Model(), loader(8, num_workers=1)).summary


def a_fit_that_waits_for_its_worker():
    monitor = GPUStatsMonitor(hang_after_s=0.4)
    trainer_with(monitor).fit(Model(), loader(1, 1500, num_workers=1))
    return monitor.summary


def a_fit_on_two_ranks():
    pause = {4: lambda: time.sleep(1.5)}
    options = {"strategy": "ddp_fork", "devices": 2, "monitor": {"hang_after_s": 0.4}}
    return Fit(Model(at=pause), loader(16), **options).summary


def a_fabric_loop():
    fabric = Fabric(accelerator="cpu")
    model = torch.nn.Linear(2, 1)
    model, optimizer = fabric.setup(model, torch.optim.LBFGS(model.parameters(), max_iter=1))

    def closure():
        fabric.backward(loss := model(torch.ones(2)).sum())
        return loss

    with watch(fabric) as monitor:
        for _ in monitor.batches(fabric.setup_dataloaders(loader(8))):
            optimizer.step(closure)
    return monitor.summary


PROGRAMS = {
    a_fit_that_keeps_a_graph: ("birth_of",),
    a_fit_that_accumulates: ("is_accumulating",),
    a_fit_that_recompiles: ("compilations_since", "limit_that_was_met"),
    a_fit_that_compiles_a_section: ("_enters_result_at_once",),
    a_fit_with_a_backward_inside_another: ("is_in_backward",),
    a_fit_with_a_cross_entropy: ("targets_of", "length_of_softmax"),
    a_fit_with_a_tracker: ("mlflow_run_id",),
    a_fit_whose_worker_is_spawned: ("is_spawning",),
    a_fit_with_a_worker: ("batches_taken",),
    a_fit_that_waits_for_its_worker: ("which_are_at_work", "batches_begun", "of_thread"),
    a_fit_on_two_ranks: (
        *("collectives_so_far", "latest_collectives", "timeout_s"),
        *("call_when_gradients_are_done", "stage_site", "logged_values_site", "communication_hooks"),
    ),
    a_fabric_loop: (
        *("refuse_unless_launched", "copy_site", "model_wrapper", "never_compile", "compiler_switch"),
        *("changes_of", "backward_site", "save_site", "step_hooks_of", "next_birth", "is_making_a_graph"),
    ),
}
"""All the others are reached by `a_fit`."""
TESTED_ELSEWHERE = {
    "handle_finder",
    "is_reduced_at_once",
    "wandb_run_id",
    "has_wandb_run_finished",
    "local_elements",
    "abandon",
    "batch_copy_site",
    "fetch_site",
    "call_at_exit",
    "bootstrap_frame",
    "exit_code_in",
}
"""They need a GPU, sync_dist, W&B, Accelerate, tensor parallelism, `run` or `doctor`, as other tests have."""


def all_uses():
    for path in TREES:
        if path.parts[0] == "_private_api":
            importlib.import_module(f"lightning_gpustats._private_api.{path.stem}".removesuffix(".__init__"))
    return {use.function.__name__: use for use in access.USES}


@pytest.mark.contained_error
@pytest.mark.parametrize("name", sorted(all_uses().keys() - TESTED_ELSEWHERE))
@pytest.mark.slow
def test_one_that_is_gone_costs_one_measurement(monkeypatch, said, name):
    def gone(*arguments):
        Path("reached").touch()
        raise AttributeError("it was renamed")

    use = all_uses()[name]
    if name in ("generated_products", "compiled_graphs") and torch.__version__ < "2.9":
        pytest.skip("this torch cannot count FLOPs")
    if name == "_enters_result_at_once" and torch.__version__ < "2.7":
        pytest.skip("this dynamo cannot resume inside a context manager of ours")
    if name == "length_of_softmax" and not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        pytest.skip("this torch does not show what a node keeps")
    monkeypatch.setattr(use, "function", gone)
    monkeypatch.setattr(patience, "LEAST_S", 0.4)
    program = next((program for program, names in PROGRAMS.items() if name in names), a_fit)
    summary = program()
    assert Path("reached").exists()
    assert (summary.status, summary.steps > 0) == ("finished", True)
    assert use.costs is None or use.costs in summary.not_measured
    assert [line for line in said if FAILED in line] == []


@pytest.mark.parametrize("sign", stack_signs.ACTIVITIES, ids=lambda sign: sign.module)
def test_the_functions_that_tell_what_a_stack_does_are_still_there(sign):
    homes = {
        "logger_connector.result": "lightning.pytorch.trainer.connectors.",
        "checkpoint_connector": "lightning.pytorch.trainer.connectors.",
        **dict.fromkeys(("loggers.utilities", "core.saving", "trainer.trainer"), "lightning.pytorch."),
    }
    spec = importlib.util.find_spec(homes.get(sign.module, "") + sign.module)
    source = Path(spec.origin).read_text(encoding="utf-8")
    assert [name for name in sign.functions if f"def {name}(" not in source] == []


def without(monkeypatch, name):
    monkeypatch.setattr(all_uses()[name], "function", lambda *arguments: None.gone)


@pytest.mark.contained_error
def test_without_validations_method_its_hooks_keep_it_out_of_the_steps(clock, monkeypatch):
    without(monkeypatch, "validation_site")
    run = Fit(Model(forward=100), loader(60), val=loader(5, ms=200), val_check_interval=10)
    assert (run.codes, run.summary.rank_zero.step_ms) == (["validation_heavy"], pytest.approx(100))


def test_without_the_word_on_accumulation_the_steps_are_still_whole(clock, monkeypatch):
    without(monkeypatch, "is_accumulating")
    summary = Fit(Model(forward=100), loader(40), accumulate_grad_batches=4).summary
    assert (summary.steps, summary.rank_zero.step_ms) == (10, pytest.approx(400))


@pytest.mark.contained_error
def test_without_the_count_of_a_steps_own_fetches_there_is_no_rate(clock, monkeypatch):
    without(monkeypatch, "batches_taken_by_steps")
    assert Fit().summary.rank_zero.samples_per_s is None
