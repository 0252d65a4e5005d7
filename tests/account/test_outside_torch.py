"""Calls into C have no frame. These are seen on a real thread, as the sampler sees them."""

import dis
import os
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from lightning_gpustats._core.sampling import outside_torch
from lightning_gpustats._core.sampling.bursts import FASTEST_S, Bursts
from lightning_gpustats._private_api import bytecode, stack_copy
from lightning_gpustats._util.background import BackgroundLoop
from tests.helpers import Fit, Model, loader, wait_until


def last_call(source):
    code = compile(source, "train.py", "exec")
    offset = [each.offset for each in dis.get_instructions(code) if each.opname.startswith("CALL")][-1]
    return bytecode.method_called(code, offset)


@pytest.mark.parametrize(
    ("source", "method"),
    [
        ("self.simulator.stdout.readline()", "readline"),
        ("pattern.findall(self.text.lower(), pos=args.start)", "findall"),
        ("load(name).read(self.size)", "read"),
        ("act(self.file.read)", ""),
        ("results.get(timeout=1 if is_last else self.patience(), **others)", "get"),
        ("operations.get(name)(x)", ""),
        ("self.operations.pop()(x, out=y)", ""),
        ("self.index[name](x)", ""),
    ],
)
def test_the_method_that_a_line_calls(source, method):
    assert last_call(source) == method


def test_code_that_was_looked_at_is_not_kept_alive():
    code = compile("time.sleep(1)", "generated.py", "exec")
    for each in dis.get_instructions(code):
        for look in (bytecode.is_interpreting, bytecode.global_callee, bytecode.method_called):
            look(code, each.offset)
    reference = weakref.ref(code)
    del code
    assert reference() is None


def test_a_thread_that_waits_on_a_pipe_is_outside_torch():
    def wait_for_simulator(pipe):
        pipe.readline()

    reading, writing = os.pipe()
    with open(reading, "rb") as pipe:
        thread = threading.Thread(target=wait_for_simulator, args=(pipe,))
        thread.start()
        try:
            wait_until(lambda: outside_torch.is_outside(stack_copy.of_thread(thread.ident)))
        finally:
            os.close(writing)
            thread.join()
    methods = outside_torch._methods_of(outside_torch._KINDS_THAT_WAIT + outside_torch._KINDS_THAT_COMPUTE)
    assert methods.isdisjoint({"matmul", "sum", "split", "wait", "forward", "act"})


def test_to_turn_a_tensor_into_text_is_outside_torch_though_torch_does_it():
    def is_outside_during(work):
        def note(frame, event, argument):
            if event == "call" and frame.f_globals["__name__"].startswith("torch."):
                seen.append(outside_torch.shows_tensors(stack_copy.of_thread(threading.get_ident())[1:]))

        seen = []
        sys.setprofile(note)
        try:
            work()
        finally:
            sys.setprofile(None)
        return sum(seen) > len(seen) / 2

    values = torch.ones(8)
    assert is_outside_during(lambda: f"{values}")
    assert not is_outside_during(lambda: torch.nn.functional.softmax(values, 0))


def test_a_function_is_disassembled_once_however_many_of_its_lines_are_seen(monkeypatch):
    code = compile("x = f(x)\n" * 200, "generated.py", "exec")
    calls = []
    disassemble = dis.get_instructions
    monkeypatch.setattr(dis, "get_instructions", lambda code: calls.append(code) or disassemble(code))
    for offset in range(0, len(code.co_code), 2):
        bytecode.global_callee(code, offset)
    assert len(calls) == 1


def test_a_call_that_holds_the_gil_is_seen_at_its_own_line():
    def reward():
        pattern.findall(text)

    def train():
        while not is_done.is_set():
            reward()
            torch.ones(1).sum()

    pattern = re.compile(r"(\w+)\s+\1x")
    text = "hello world foo bar " * 20_000  # Even a fast core needs longer than the switch interval.
    is_done = threading.Event()
    thread = threading.Thread(target=train)
    thread.start()
    seen = []
    bursts = Bursts(
        thread.ident,
        None,
        lambda look, _, samples: seen.extend([look.stack[0].function] * samples),
        BackgroundLoop("", None),
    )
    while len(seen) < 90:
        bursts.take_one(FASTEST_S)
    is_done.set()
    thread.join()
    assert seen.count("reward") > len(seen) / 2


def test_to_wait_for_a_model_on_another_thread_is_no_host_work():
    class Teacher(torch.nn.Module):
        def forward(self):
            threading.Event().wait(0.01)

    class Student(Model):
        def loss(self, batch):
            pool.submit(Teacher()).result()
            return super().loss(batch)

    with ThreadPoolExecutor(1) as pool:
        account = Fit(Student(), loader(80)).summary.account
    assert sum(account.share(loss.lost_s) for loss in account.losses if loss.code == "host_work") < 0.4


def test_no_other_threads_frame_is_touched_without_a_gil(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    monkeypatch.setattr(sys, "_current_frames", None)
    run = Fit(Model(forward=5), loader(70)).summary
    assert (run.call_paths, "lines of code" in run.not_measured) == ((), True)
    assert run.verdict != "no bottleneck found"


ARRAY = numpy.random.default_rng(0).random((700, 700))
"""So large that work on it is no toy's, even on a fast core."""
MATRIX = torch.from_numpy(ARRAY)
mean = numpy.zeros(3)


class Product(torch.nn.Module):
    def forward(self, matrix):
        return matrix @ matrix * ARRAY[0, 0]


class Aliased(torch.nn.Module):
    def multiply(self, matrix):
        return matrix @ matrix * ARRAY[0, 0]

    forward = multiply


def multiply(matrix):
    return matrix @ matrix


class Working(Model):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def loss(self, batch):
        self.work()
        return super().loss(batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "line"),
    [
        pytest.param(lambda: ARRAY @ ARRAY, "<lambda>", id="an operator"),
        pytest.param(lambda: ARRAY.argsort(), "<lambda>", id="a method that tensors have too"),
        pytest.param(lambda: multiply(MATRIX.numpy()), "multiply", id="in a function that is given an array"),
    ],
)
def test_work_that_may_be_numpys_is_no_evidence_of_health(work, line):
    """A line needs a dozen samples, which a run of under a second may not give."""
    summary = Fit(Working(work), loader(500), log_every_n_steps=50).summary
    assert summary.verdict.startswith("not enough to tell: operations outside any module")
    assert summary.seen_where[0].function == line


@pytest.mark.slow
def test_work_on_tensors_beside_a_call_of_numpy_gets_no_finding():
    summary = Fit(Working(lambda: multiply(MATRIX).numpy()), loader(150), log_every_n_steps=50).summary
    assert summary.findings == ()
    assert summary.verdict.startswith("not enough to tell: operations outside any module")


@pytest.mark.slow
def test_work_that_may_be_numpys_is_seen_where_ddp_calls_the_step_as_a_modules_forward():
    strategy = DDPStrategy(cluster_environment=LightningEnvironment())
    try:
        run = Fit(Working(lambda: ARRAY @ ARRAY), loader(150), log_every_n_steps=50, strategy=strategy)
    finally:
        torch.distributed.destroy_process_group()
    assert run.summary.verdict.startswith("not enough to tell: operations outside any module")


@pytest.mark.slow
@pytest.mark.parametrize(
    "work",
    [
        pytest.param(lambda: multiply(MATRIX), id="an operator, with no sign of an array"),
        pytest.param(lambda: MATRIX @ MATRIX * numpy.random.beta(1, 1), id="a number from NumPy"),
        pytest.param(lambda: (MATRIX @ MATRIX).mean(), id="a method with the name of an array"),
        pytest.param(lambda: Aliased()(MATRIX), id="a forward of another name"),
        pytest.param(lambda: Product()(MATRIX), id="an operator in a module that reads an array"),
        pytest.param(lambda: Product().forward(MATRIX), id="its forward, called by name"),
        pytest.param(lambda: torch.argsort(MATRIX) is ARRAY, id="a function of torch's beside an array"),
        pytest.param(lambda: MATRIX.mm(MATRIX) is ARRAY, id="a tensor's own method beside an array"),
    ],
)
def test_the_same_work_on_tensors_is_the_models(work):
    account = Fit(Working(work), loader(150), log_every_n_steps=50).summary.account
    assert account.share(account.useful_s) > 0.6
