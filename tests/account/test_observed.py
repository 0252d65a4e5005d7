"""Causes are observed in the running program, and never read from its text."""

import ast
import gc
import importlib.util
import io
import random
import sys
import threading
import time
from pathlib import Path
from time import sleep as nap
from types import ModuleType

import numpy
import pytest
import torch
from torch import det
from torch.nn import functional

from lightning_gpustats._core.sampling import global_names, outside_torch
from lightning_gpustats._private_api import stack_copy
from lightning_gpustats._util import frames
from lightning_gpustats._util.frames import Frame
from tests.helpers import Fit, loader

MATRIX = torch.rand(300, 300)
ARRAY = numpy.random.default_rng(0).random(200_000)
NUMBERS = ARRAY[:20_000].tolist()
UNLISTED = {"__name__": "unlisted", "torch": torch, "MATRIX": MATRIX}
this_module = sys.modules[__name__]


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(context):
        time.sleep(0.002)


def count():
    total = 0
    for number in range(20_000):
        total += number


def open_often():
    for _ in range(100):
        open(__file__, "rb", buffering=0).close()


def weights():
    return MATRIX


WORK = {
    "a sleep": (True, lambda: time.sleep(0.002)),
    "a sleep by another name": (True, lambda: nap(min(1, 0.002))),
    "a sleep of a chosen length": (True, lambda: time.sleep(0.002 if MATRIX is not None else 0)),
    "a loop in Python": (True, count),
    "a ufunc": (True, lambda: numpy.sin(ARRAY)),
    "a built-in that sorts": (True, lambda: sorted(NUMBERS)),
    "a sort of what a module with torch holds": (True, lambda: sorted(this_module.NUMBERS)),
    "a set": (True, lambda: set(NUMBERS)),
    "a frozen set": (True, lambda: frozenset(NUMBERS)),
    "printing": (True, lambda: print(torch.float32, NUMBERS, file=io.StringIO())),
    "opening a file": (True, open_often),
    "NumPy's Python": (True, lambda: numpy.sort(ARRAY)),
    "Python's own library": (True, lambda: threading.Event().wait(0.002)),
    "an operator": (False, lambda: MATRIX @ MATRIX),
    "a function of torch's": (False, lambda: functional.linear(MATRIX, MATRIX)),
    "a tensor's method": (False, lambda: MATRIX.mm(MATRIX)),
    "a method of a call's result": (False, lambda: weights().mm(MATRIX)),
    "a tensor from an array": (False, lambda: torch.from_numpy(numpy.asarray(ARRAY)).sort()),
    "a built-in that adds tensors": (False, lambda: sum([MATRIX] * 50)),
    "a built-in that is given a function of torch's": (False, lambda: sorted([MATRIX] * 3, key=torch.det)),
    "a built-in that is given one imported by name": (False, lambda: sorted([MATRIX] * 3, key=det)),
    "a built-in that is given one of a submodule": (
        False,
        lambda: set(map(functional.linear, [MATRIX] * 3, [MATRIX] * 3)),
    ),
    "the same in code of no module": (False, eval("lambda: sorted([MATRIX] * 3, key=torch.det)", UNLISTED)),
    "one of two functions": (False, lambda: (torch.mm if ARRAY is not None else nap)(MATRIX, MATRIX)),
    "a custom operation": (False, Custom.apply),
}


@pytest.mark.parametrize("name", WORK)
def test_a_real_stack_shows_whether_it_has_left_torch(name):
    is_outside, work = WORK[name]
    answers = []

    def repeat():
        while len(answers) < 20:
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    while thread.is_alive():
        time.sleep(0.001)
        stack = stack_copy.of_thread(thread.ident)
        # The loop itself frees the result, which for a set takes a good part of the time.
        if stack and stack[0].function != "repeat":
            answers.append(outside_torch.is_outside(stack))
    assert answers.count(is_outside) >= 0.7 * len(answers)


def test_a_collection_is_known_by_what_is_called():
    tidy = gc.collect
    globals()["collect"] = time.sleep
    globals()["rest"] = tidy

    def callee(function):
        code = function.__code__
        offsets = range(0, len(code.co_code), 2)
        return {global_names.callee_of(Frame("", 1, "", __name__, None, (code, at))) for at in offsets} - {
            ("", "")
        }

    assert callee(lambda: rest()) == {("gc", "collect")}  # noqa: F821
    assert callee(lambda: collect(1)) == {("time", "sleep")}  # noqa: F821


@pytest.mark.parametrize("instead", [{}, {"rest": MATRIX}], ids=["deleted", "bound anew"])
def test_a_global_that_changes_while_it_is_read_is_not_known(monkeypatch, instead):
    module = ModuleType("changing")
    module.rest = time.sleep
    monkeypatch.setitem(sys.modules, "changing", module)
    frame = Frame("", 1, "", "changing")
    assert global_names.home_of(frame, "rest") == "time"

    def type_before_the_change(owner, name):
        vars(module).pop("rest", None)
        vars(module).update(instead)
        return type(time.sleep)

    monkeypatch.setattr(global_names, "_type_of", type_before_the_change)
    assert global_names.home_of(frame, "rest") == ""


def test_with_no_line_of_the_users_the_library_that_deals_with_torch_is_named():
    def in_library(module, function):
        return Frame(f"/env/site-packages/{module}.py", 1, function, module)

    fetch = Frame(torch.utils.data.dataloader.__file__, 1, "__next__", "torch.utils.data.dataloader")
    parser = [in_library("numpy.lib", "inner"), in_library("numpy", "outer")]
    trainer = in_library("torchmetrics.functional.text.wer", "loop")
    sampler = in_library("torchmetrics.metric", "sampler")
    __import__("torchmetrics")
    assert frames.blame([*parser, sampler, fetch, trainer])[2] == "sampler"
    assert frames.blame([*parser, fetch, trainer])[2] == "outer"


PROGRAM = """
from tests.helpers import Model, device_work, host_work, torch_work, wait_for_device


def launching(layers):
    for layer in layers:
        torch_work(4)


def matching(layers):
    for layer in layers:
        wait_for_device()
        host_work(3)


class Planted(Model):
    def loss(self, batch):
        layers = range(10)
        device_work(20)
        WORK(layers)
        return super().loss(batch)
"""
OWN_NAMES = ("launching", "matching", "layers", "layer")
TELLING_NAMES = [
    "convs",
    "blocks",
    "item",
    "np",
    "tokenizer",
    "empty_cache",
    "sleep",
    "collect",
    "cpu",
    "epoch",
]


def disguised(source, choose):
    """With other names, and with each call spread over several lines."""
    names = dict(zip(OWN_NAMES, choose.sample(TELLING_NAMES, len(OWN_NAMES)), strict=True))
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for field in ("id", "arg", "name"):
            if getattr(node, field, None) in names:
                setattr(node, field, names[getattr(node, field)])
    return ast.unparse(tree).replace("(", "(  # x.item() np.sum(\n")


def account_of(source, name):
    Path(f"{name}.py").write_text(source)
    spec = importlib.util.spec_from_file_location(name, Path(f"{name}.py").absolute())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    summary = Fit(module.Planted(backward=10), loader(60), log_every_n_steps=10).summary
    account = summary.account
    rows = [(loss.code, loss.advice, round(account.share(loss.lost_s), 1)) for loss in account.notable_losses]
    return summary.verdict, rows


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
@pytest.mark.parametrize("work", ["launching", "matching"])
def test_other_names_and_other_lines_change_no_finding(sampled, true_gpu, work, seed):
    source = PROGRAM.replace("WORK", work)
    verdict, rows = account_of(source, "plain")
    assert verdict == "gpu_underused"
    assert account_of(disguised(source, random.Random(seed)), "disguised") == (verdict, rows)
