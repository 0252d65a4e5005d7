"""`lightning-gpustats trace`: its text, its JSON and its page."""

import json
import sys
from pathlib import Path

from lightning_gpustats._cli import trace as command
from lightning_gpustats._cli.main import main
from lightning_gpustats._records import codec
from lightning_gpustats._records.trace import Trace
from lightning_gpustats._traces.explain import explain
from lightning_gpustats._util.units import WIDTH
from tests.helpers import ROOT, python
from tests.traces.test_findings import loading
from tests.traces.test_ranks import slow_rank_two, training
from tests.traces.writing import Program, explained, healthy


def printed(capsys, *arguments):
    assert main(["trace", *map(str, arguments)]) == 0
    out, err = capsys.readouterr()
    assert err == ""
    return out


def test_the_text(capsys):
    assert printed(capsys, loading(30, 10).save()).splitlines() == [
        "gpustats   trace.json, NVIDIA A100, 4 steps",
        "Verdict    input_bound, 60.0 ms lost. The GPU was idle for 60.0 ms of 100 ms",
        "           (60%) while the host waited for batches. The DataLoader has no",
        "           workers.",
        "  Where    100% data.py:12 in __getitem__",
        "  Try      Set the DataLoader's num_workers (now 0) to the number of free cores.",
        "           Do not, if it is a stream that is not split among workers, or calls",
        "           the model.",
        "Account    own work 40%, input_bound 60%, so it could be at most 2.5 times as",
        "           fast",
        "GPU time   100 ms, compute 40%, idle 60%",
        "Idle       the loader 60.0 ms",
        "Operators   40.0 ms      4 calls  aten::mm",
        "Kernels     40.0 ms      4 calls  sm80_xmma_gemm_bf16bf16_bf16f32_f32_tn_n",
        "Note       The total leaves out 30.0 ms of host work before the first launch.",
    ]


def test_several_ranks_in_the_text_and_the_page(capsys):
    explained(training(compute_ms=slow_rank_two))
    lines = printed(capsys, "job", "--html", "job.html").splitlines()
    assert max(map(len, lines)) <= WIDTH
    assert sum(line.endswith("40.0 ms  rank 2") for line in lines) == 3
    assert any(line.startswith("Details    of rank 2") for line in lines)
    page = Path("job.html").read_text(encoding="utf-8")
    assert "<h3>straggler" in page
    assert page.count("<details") == 4
    assert "<details open><summary>Rank 2" in page


def test_the_json_has_the_fixed_fields_and_reads_back(capsys):
    path = loading(30, 10).save()
    values = json.loads(printed(capsys, path, "--json"))
    assert list(values)[:4] == ["verdict", "findings", "hints", "ranks"]
    (rank,) = values["ranks"]
    assert (values["verdict"], rank["rank"], rank["gpu"], rank["steps"]) == (
        "input_bound",
        0,
        "NVIDIA A100",
        4,
    )
    parts_ms = [rank[f"{part}_ms"] for part in ("compute", "communication", "copy", "idle")]
    assert sum(parts_ms) == rank["total_ms"]
    assert rank["operators"] == [{"name": "aten::mm", "gpu_ms": 40, "calls": 4}]
    assert codec.from_plain(Trace, values) == explain([path])


def test_names_stay_text(capsys):
    name = "<script>\x1b[2J\u202e"
    program = Program(card={"id": 0, "name": name})
    for _ in program.steps():
        with program.frame(f"nn.Module: {name}"), program.frame(f"{name}.py(1): {name}"):
            program.kernel(1, name, name)
            with program.inside(name):
                program.work(30)
    text = printed(capsys, program.save(), "--html", "page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    as_json = printed(capsys, "trace.json", "--json")
    assert text.count("<script>\\x1b[2J\\u202e") >= 7
    assert page.count("&lt;script&gt;\\x1b[2J\\u202e") >= 7
    assert "<script" not in page
    assert {"\x1b", "\u202e"}.isdisjoint(text + page + as_json)


def test_the_page_never_replaces_a_trace(capsys):
    first = healthy().save("rank0.json.gz")
    before = first.read_bytes()
    assert main(["trace", "--html", str(first), str(healthy().save("rank1.json.gz"))]) == 2
    assert "looks like a trace" in capsys.readouterr().err
    assert first.read_bytes() == before


def test_a_long_read_shows_progress_only_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(command, "_QUIET_S", 0)
    path = healthy().save()
    text = printed(capsys, path)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["trace", str(path)]) == 0
    line = "Reading trace.json: 100%"
    assert capsys.readouterr() == (text, f"\r{line}\r{' ' * len(line)}\r")


def test_it_loads_no_torch_and_the_other_commands_load_none_of_it():
    report = ROOT / "tests" / "stored" / "gpustats-format-1.json"
    code = f"""
import sys
from lightning_gpustats._cli.main import main

assert main(["report", {str(report)!r}]) == 0
assert "lightning_gpustats._traces" not in sys.modules
assert main(["trace", {str(healthy().save())!r}, "--html", "page.html"]) == 0
print(*sys.modules)
"""
    loaded = python("-c", code).stdout.splitlines()[-1].split()
    assert "lightning_gpustats._traces" in loaded
    assert {"torch", "lightning", "numpy"}.isdisjoint(loaded)
