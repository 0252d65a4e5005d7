"""`compare` on two traces, other commands on one, and traces with flaws of the profiler's own."""

import json
from pathlib import Path

import pytest
import torch
from torch.profiler import profile, record_function

from lightning_gpustats._outputs.report_file import ReportFile
from lightning_gpustats._traces import blocks
from lightning_gpustats._traces.explain import explain
from tests.cli.jobs import command
from tests.sample_reports import STORED
from tests.traces.writing import Program, healthy

LONG_NAME = "vectorized_elementwise_kernel<4, " + "TensorIteratorBase, " * 5 + "{}Functor<float>>"


def saved(path, steps, load_ms=0, gelu_ms=0):
    program = Program()
    for _ in program.steps(steps):
        program.load(load_ms)
        program.kernel(10)
        for number in range(110):  # More than a table holds.
            program.kernel(0.1, f"small_{number}", "aten::add")
        program.kernel(1, LONG_NAME.format("Relu"), "aten::relu")
        if gelu_ms:
            program.kernel(gelu_ms, LONG_NAME.format("Gelu"), "aten::gelu")
        program.synchronize()
    return str(program.save(path))


def test_the_change_by_part_operator_and_kernel(capsys):
    paths = saved("a.json", 4), saved("b/rank0.json.gz", 8, load_ms=8, gelu_ms=5)
    result = json.loads(command(capsys, "compare", "a.json", "b", "--json")[1])
    parts = {part["name"]: part["change_ms"] for part in result["parts"]}
    assert (parts["compute"], parts["idle: the loader"]) == pytest.approx((5, 7))
    assert sum(parts.values()) == pytest.approx(result["total"]["b"] - result["total"]["a"])
    for table, name in (("operators", "aten::gelu"), ("kernels", LONG_NAME.format("Gelu"))):
        moved = [(row["name"], row["change_ms"]) for row in result[table] if abs(row["change_ms"]) > 1e-6]
        assert moved == [(name, pytest.approx(5))]
    code, text, _ = command(capsys, "compare", *paths, "--html", "page.html")
    assert (code, "GPU time, for each step" in text, max(map(len, text.splitlines()))) == (0, True, 80)
    assert "aten::gelu" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["report", "a.json"], "Use: lightning-gpustats trace a.json"),
        (["report", "b/rank0.json.gz"], "Use: lightning-gpustats trace b/rank0.json.gz"),
        (["report", "b"], "Use: lightning-gpustats trace b"),
        (["compare", "a.json"], "Use: lightning-gpustats trace a.json"),
        (["compare", "a.json", "run"], "Name two runs, or two traces"),
        (["compare", "a.json", "absent"], "no such file"),
        (["compare", "a.json", "b", "--fail-above", "5"], "--fail-above takes runs"),
        (["compare", "a.json", "b", "--html", "b/rank0.json.gz"], "looks like a trace"),
    ],
    ids=str,
)
def test_a_trace_in_the_wrong_place(capsys, arguments, words):
    healthy().save("a.json")
    healthy().save("b/rank0.json.gz")
    ReportFile("run").write(STORED)
    code, out, err = command(capsys, *arguments)
    assert (code, out, words in err, "damaged" in err) == (2, "", True, False)


def test_quotes_that_kineto_leaves_bare(capsys):
    with profile(record_shapes=True) as recorded, record_function('load "train" split'):
        recorded.add_metadata("note", 'a "b"')
        torch.ones(2) + 1
    recorded.export_chrome_trace("real.json")
    assert "aten::add" in [row.name for row in explain(["real.json"]).ranks[0].cpu_operators]
    assert "Operators' time on the CPU" in command(capsys, "compare", "real.json", "real.json")[1]


@pytest.mark.parametrize("block_bytes", [300, 2**19])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("name", ['say "x"', '"', '{"a": {"b": "c"}, "d": 1}', 'x", "y'])
def test_a_name_with_bare_quotes_is_read_whole(monkeypatch, name, indent, block_bytes):
    program = healthy()
    program.kernel(50, "NAME")["args"]["words"] = ["x", "WORD"]
    program.kernel(1)
    Path("a.json").write_text(program.text(indent=indent).replace("NAME", name).replace("WORD", 'y"'))
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    (rank,) = explain(["a.json"]).ranks
    assert (rank.kernels[0].name, rank.total_ms) == (name, pytest.approx(91))


@pytest.mark.parametrize("microseconds", [5e6, 1.8e19])
@pytest.mark.parametrize("category", ["kernel", "user_annotation", "cuda_runtime"])
def test_one_absurd_duration_gives_a_doubt(category, microseconds):
    program = healthy()
    program.last(category)["dur"] = microseconds
    trace = program.explained()
    assert (trace.verdict.startswith("not enough to tell: one event"), trace.findings) == (True, ())
    assert trace.ranks[0].total_ms <= 40.1


def test_a_long_kernel_that_the_host_waited_for_is_believed():
    program = healthy()
    program.kernel(5000)
    program.synchronize()
    assert program.explained().verdict == "no bottleneck found"
